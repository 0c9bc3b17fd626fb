"""An elementwise equation as an op. It gets a CPU kernel where XLA is slow, as on wide blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxops.core.casting import is_float
from jaxops.core.post_ops import NotElementwise, PostOps
from jaxops.elementwise.anchor import Identity
from jaxops.elementwise.op import Elementwise
from jaxops.elementwise.reals import opaque
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.fused import Fused
from jaxops.runtime.op import MIN_ELEMENTS, NOT_NEEDED, Call, Op


@dataclass(frozen=True)
class Lone(Op):
    op: Elementwise
    can_join_xla = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "backend", self.op.backend)

    def definition(self, platform: str = "") -> Callable[..., jax.Array]:
        if platform == "cuda":
            return self._dividing_exactly
        return self._on_fast_path if platform == "cpu" and not self._is_slow_in_xla else self.op.definition()

    def why_no_kernel(self, call: Call) -> str | None:
        if not self._is_slow_in_xla or Identity().why_no_kernel(call) == NOT_NEEDED:
            return NOT_NEEDED
        try:
            return self._fused(call.types).why_no_kernel(call)
        except NotElementwise as error:
            return str(error)

    def kernel(self, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        return self._fused(list(map(jax.typeof, arrays))).kernel(keep, platform, *arrays)

    @property
    def _is_slow_in_xla(self) -> bool:
        return self.op.has_wide_blocks or self.op.function.is_slow_in_xla(self.op)

    def _fused(self, types: Sequence[Any]) -> Fused:
        return Fused(Identity(), PostOps.from_jaxpr(self.op.jaxpr(*types)))

    def _on_fast_path(self, *operands: jax.Array) -> jax.Array:
        """XLA has a slower code path for fusions of only simple float ops. A bitcast keeps them off it."""
        size = jax.eval_shape(self.op.definition(), *operands).size
        is_large = isinstance(size, int) and size >= MIN_ELEMENTS and self.backend != "xla"
        first = next((x for x in operands if is_large and x.size == size and is_float(x.dtype)), None)
        return self.op.definition()(*(opaque(x, like=x) if x is first else x for x in operands))

    def _dividing_exactly(self, *operands: jax.Array) -> jax.Array:
        result = self.op.definition()(*operands)
        try:
            steps = self._fused(list(map(jax.typeof, operands))).post_ops
        except NotElementwise:  # A derivative may use any primitive, and has no ties to get right.
            return result
        with jax.enable_x64(True):
            return steps.applied_like(result, operands, on_gpu=True) if steps.divides else result
