"""The `elementwise` equation. Its type, its code and its derivatives all come from the op's definition."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops.core.casting import is_float
from jaxops.elementwise.derivatives import derivative_op, pull_back, push_forward
from jaxops.elementwise.lone import Lone
from jaxops.elementwise.op import Elementwise
from jaxops.runtime.op import register
from layouts import jax_compat
from layouts.jax_compat import ShapedArray, Zero


@jax_compat.cached(1024)
def _jitted(op: Elementwise) -> Callable[..., jax.Array]:
    def elementwise(*operands: jax.Array) -> jax.Array:
        return elementwise_p.bind(*operands, op=op)

    return jax.jit(elementwise)


def _batch(args: Any, axes: Any, *, op: Elementwise) -> tuple[jax.Array, int]:
    return elementwise_p.bind(*jax_compat.aligned(args, axes), op=op), 0


def _jvp(primals: Any, tangents: Any, *, op: Elementwise) -> tuple[jax.Array, Any]:
    result = elementwise_p.bind(*primals, op=op)
    varying = [
        index
        for index, each in enumerate(tangents)
        if not isinstance(each, Zero) and is_float(jax.typeof(each).dtype)
    ]
    if not varying or not is_float(op.dtype):
        return result, Zero(jax.typeof(result).to_tangent_aval())
    chosen = [tangents[index] for index in varying]
    if not op.has_wide_blocks:
        return result, push_forward(op, primals, varying, chosen)
    tangent = derivative_op("tangent", op, varying, op.dtype, len(chosen) + len(primals))
    return result, elementwise_p.bind(*chosen, *primals, op=tangent)


def _transpose(cotangent: Any, *args: Any, op: Elementwise) -> list[Any]:
    cotangent = jax_compat.instantiate_zeros(cotangent)
    linear = {index: arg.aval for index, arg in enumerate(args) if jax_compat.is_undefined_primal(arg)}

    def transposed(index: int, aval: ShapedArray) -> jax.Array:
        # An operand that broadcasts, over axes or over devices, needs a sum, which is not elementwise.
        if not op.has_wide_blocks or aval != jax.typeof(cotangent).update(dtype=aval.dtype):
            known = [
                jax_compat.instantiate_zeros(Zero(linear[i])) if i in linear else x
                for i, x in enumerate(args)
            ]
            return pull_back(op, known, index, aval, cotangent)
        derivative = derivative_op("cotangent", op, [index], aval.dtype, len(args))
        others = [
            np.zeros((), linear[i].dtype) if i in linear else x for i, x in enumerate(args) if i != index
        ]
        return elementwise_p.bind(cotangent, *others, op=derivative)

    return [transposed(index, linear[index]) if index in linear else None for index in range(len(args))]


elementwise_p = jax_compat.define_primitive(
    "elementwise",
    abstract_eval=lambda *operands, op: op.jaxpr(*operands).out_avals[0],
    impl=lambda *operands, op: _jitted(op)(*operands),
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
register(elementwise_p, Lone, can_join_xla=True)
