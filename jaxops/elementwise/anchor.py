"""The anchor of a fused op that has only elementwise steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxops.codegen.targets import usable_target
from jaxops.elementwise.kernel import elementwise_kernel, inner_length
from jaxops.runtime.cpu import calls
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.fused import Anchor, Fused
from jaxops.runtime.op import NOT_NEEDED, Call, is_small
from layouts import jax_compat
from layouts.jax_compat import ShapedArray

MAX_FAST_LANES = 8  # XLA vectorizes well across blocks up to this size


@dataclass(frozen=True)
class Identity(Anchor):
    def result_type(self, data: ShapedArray) -> ShapedArray:
        return data.update(weak_type=False)

    def apply(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        return data

    def why_no_kernel(self, call: Call) -> str | None:
        if call.platform != "cpu" or is_small(call) or not isinstance(call.result.size, int):
            return NOT_NEEDED
        if call.result.size and inner_length([each.shape for each in call.types]) <= MAX_FAST_LANES:
            return "an operand changes along a short last axis"
        return None

    def kernel(self, op: Fused, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        shapes = [each.shape for each in arrays]
        result = jax.ShapeDtypeStruct(np.broadcast_shapes(*shapes), op.post_ops.dtype)
        return calls.call(keep, elementwise_kernel(op.post_ops, shapes, usable_target()), result, *arrays)

    def mapped(self, op: Fused, arrays: Sequence[Any], axes: Sequence[int | None]) -> jax.Array:
        return op(*jax_compat.aligned(arrays, axes))
