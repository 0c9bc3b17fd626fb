"""The `elementwise` equation. Its type, its code and its derivatives all come from the op's definition.

On blocked data the derivatives are elementwise equations too, so the backward pass gets the same kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import is_float
from jaxops.core.derivatives import as_function_of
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


@jax_compat.cached(1024)
def _differentiable(op: Elementwise) -> Callable[..., jax.Array]:
    return jax.jit(op.definition(for_derivatives=True))


def _push_forward(op: Elementwise, primals: Any, varying: Sequence[int], tangents: Any) -> jax.Array:
    pairs = (
        jnp.broadcast_arrays(primals[index], each) for index, each in zip(varying, tangents, strict=True)
    )
    points, directions = zip(*pairs, strict=True)
    return jax.jvp(as_function_of(varying, primals, _differentiable(op)), points, directions)[1]


def _pull_back(op: Elementwise, args: Any, linear: int, like: Any, cotangent: jax.Array) -> jax.Array:
    """The cotangent of operand `linear`, whose type is that of `like`."""
    function = as_function_of([linear], args, op.definition(for_derivatives=True))
    return jax.linear_transpose(function, like)(cotangent)[0]


@dataclass(frozen=True, repr=False)
class _Derivative:
    name: str
    of: Elementwise
    indices: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.name} of {self.of.function}"


@dataclass(frozen=True, repr=False)
class _DerivativeOp(Elementwise):
    """Its operands are tangents or a cotangent, and then the operands of the op that it derives from."""

    function: Any

    def _masked(self, operands: tuple[jax.Array, ...], for_derivatives: bool) -> jax.Array:
        op, indices = self.function.of, self.function.indices
        if self.name == "tangent":
            return _push_forward(op, operands[len(indices) :], indices, operands[: len(indices)])
        # vmap may have batched another operand and not the cotangent.
        cotangent = jnp.broadcast_arrays(*operands)[0]
        args = [*operands[1 : 1 + indices[0]], None, *operands[1 + indices[0] :]]
        return _pull_back(op, args, indices[0], jax.typeof(cotangent).update(dtype=self.dtype), cotangent)


def _derivative_op(
    name: str, op: Elementwise, indices: Sequence[int], dtype: np.dtype, operand_count: int
) -> Elementwise:
    """The "tangent" of `op` in the operands at `indices`, or the "cotangent" of the one operand there."""
    inputs = (None,) * (operand_count - op.is_masked)
    function = _Derivative(name, op, tuple(indices))
    return _DerivativeOp(function, dtype, inputs, layout=op.layout, shape=op.shape, backend=op.backend)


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
        return result, _push_forward(op, primals, varying, chosen)
    tangent = _derivative_op("tangent", op, varying, op.dtype, len(chosen) + len(primals))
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
            return _pull_back(op, known, index, aval, cotangent)
        derivative = _derivative_op("cotangent", op, [index], aval.dtype, len(args))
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
