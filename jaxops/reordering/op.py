"""The `reorder` equation as an op with a CPU kernel, since XLA is slow at transposing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxops.codegen.targets import usable_target
from jaxops.codegen.values import DTYPES
from jaxops.reordering.boxes import boxes
from jaxops.reordering.kernel import reorder_kernel
from jaxops.runtime.cpu import calls
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.op import NOT_NEEDED, Call, Op, is_small, register
from layouts import Layout
from layouts.primitive import definition, reorder_p


@dataclass(frozen=True)
class Reorder(Op):
    source: Layout
    target: Layout
    shape: tuple[Any, ...]
    backend: str
    can_join_xla = True

    def definition(self, platform: str = "") -> Callable[..., jax.Array]:
        return definition(self.source, self.target, self.shape)

    def why_no_kernel(self, call: Call) -> str | None:
        (data,) = call.types
        if call.platform != "cpu" or is_small(call) or not isinstance(data.size, int):
            return NOT_NEEDED
        first, *others = boxes(self.source, self.target, self.shape, math.prod(self._stack(data)))
        is_one_run = not others and [digit.source_stride for digit in first.digits] == [1]
        if is_one_run and data.size == call.result.size:
            return NOT_NEEDED
        return None if data.dtype in DTYPES else f"kernels have no code for dtype {data.dtype}"

    def kernel(self, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        (data,) = arrays
        copies = boxes(self.source, self.target, self.shape, math.prod(self._stack(data)))
        result = jax.ShapeDtypeStruct(self._stack(data) + self.target.physical_shape(self.shape), data.dtype)
        return calls.call(keep, reorder_kernel(copies, data.dtype.itemsize, usable_target()), result, data)

    def _stack(self, data: Any) -> tuple[int, ...]:
        """The axes that vmap has put in front."""
        return data.shape[: -len(self.source.physical_axes)]


register(reorder_p, Reorder, can_join_xla=True)
