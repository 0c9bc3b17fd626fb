"""The `elementwise` equation. Its type, its code and its derivatives all come from the op's definition."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.casting import is_float
from jaxops.elementwise.op import Op
from layouts import jax_compat
from layouts.jax_compat import Zero


@functools.lru_cache(maxsize=1024)
def _jitted(op: Op) -> Callable[..., jax.Array]:
    def elementwise(*operands: jax.Array) -> jax.Array:
        return elementwise_p.bind(*operands, op=op)

    return jax.jit(elementwise)


@functools.lru_cache(maxsize=1024)
def _differentiable(op: Op) -> Callable[..., jax.Array]:
    return jax.jit(op.definition(for_derivatives=True))


def _batch(args: Any, axes: Any, *, op: Op) -> tuple[jax.Array, int]:
    rank = 1 + max(jnp.ndim(x) - (axis is not None) for x, axis in zip(args, axes, strict=True))

    def aligned(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return x
        return jnp.expand_dims(jax_compat.batch_to_front(x, axis), range(1, 1 + rank - x.ndim))

    return elementwise_p.bind(*map(aligned, args, axes), op=op), 0


def _as_function_of(indices: list[int], args: Any, function: Callable[..., jax.Array]) -> Any:
    def partial(*chosen: jax.Array) -> jax.Array:
        replaced = dict(zip(indices, chosen, strict=True))
        return function(*(jnp.asarray(replaced.get(index, arg)) for index, arg in enumerate(args)))

    return partial


def _jvp(primals: Any, tangents: Any, *, op: Op) -> tuple[jax.Array, Any]:
    result = elementwise_p.bind(*primals, op=op)
    varying = [
        i
        for i, each in enumerate(tangents)
        if not isinstance(each, Zero) and is_float(jax.typeof(each).dtype)
    ]
    if not varying or not is_float(op.dtype):
        return result, Zero(jax.typeof(result).to_tangent_aval())
    function = _as_function_of(varying, primals, _differentiable(op))
    return result, jax.jvp(function, [primals[i] for i in varying], [tangents[i] for i in varying])[1]


def _transpose(cotangent: Any, *args: Any, op: Op) -> list[Any]:
    linear = [index for index, arg in enumerate(args) if jax_compat.is_undefined_primal(arg)]
    function = _as_function_of(linear, args, op.definition(for_derivatives=True))
    transposed = jax.linear_transpose(function, *(args[index].aval for index in linear))
    cotangents = dict(zip(linear, transposed(jax_compat.instantiate_zeros(cotangent)), strict=True))
    return [cotangents.get(index) for index in range(len(args))]


elementwise_p = jax_compat.define_primitive(
    "elementwise",
    abstract_eval=lambda *operands, op: op.jaxpr(*operands).out_avals[0],
    impl=lambda *operands, op: _jitted(op)(*operands),
    lowering=lambda ctx, *operands, op: jax_compat.lower_function(ctx, op.definition(), *operands),
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
