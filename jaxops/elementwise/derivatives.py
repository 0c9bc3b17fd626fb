"""The derivatives of an op, from its definition.

On blocked data they are elementwise equations too, so that the backward pass gets the same kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.derivatives import as_function_of
from jaxops.elementwise.op import Elementwise
from layouts import jax_compat


@jax_compat.cached(1024)
def _differentiable(op: Elementwise) -> Callable[..., jax.Array]:
    return jax.jit(op.definition(for_derivatives=True))


def push_forward(op: Elementwise, primals: Any, varying: Sequence[int], tangents: Any) -> jax.Array:
    pairs = (
        jnp.broadcast_arrays(primals[index], each) for index, each in zip(varying, tangents, strict=True)
    )
    points, directions = zip(*pairs, strict=True)
    return jax.jvp(as_function_of(varying, primals, _differentiable(op)), points, directions)[1]


def pull_back(op: Elementwise, args: Any, linear: int, like: Any, cotangent: jax.Array) -> jax.Array:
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
            return push_forward(op, operands[len(indices) :], indices, operands[: len(indices)])
        # vmap may have batched another operand and not the cotangent.
        cotangent = jnp.broadcast_arrays(*operands)[0]
        args = [*operands[1 : 1 + indices[0]], None, *operands[1 + indices[0] :]]
        return pull_back(op, args, indices[0], jax.typeof(cotangent).update(dtype=self.dtype), cotangent)


def derivative_op(
    name: str, op: Elementwise, indices: Sequence[int], dtype: np.dtype, operand_count: int
) -> Elementwise:
    """The "tangent" of `op` in the operands at `indices`, or the "cotangent" of the one operand there."""
    inputs = (None,) * (operand_count - op.is_masked)
    function = _Derivative(name, op, tuple(indices))
    return _DerivativeOp(function, dtype, inputs, layout=op.layout, shape=op.shape, backend=op.backend)
