"""Derivative rules for a primitive that stands for a plain JAX function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from layouts import jax_compat
from layouts.jax_compat import Zero

Definition = Callable[..., jax.Array]


def jvp_of(definition: Definition, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    # Constants must stay constants: a zero tangent times an infinite slope would be NaN.
    varying = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, Zero)]
    function = as_function_of(varying, primals, definition)
    return jax.jvp(function, [primals[index] for index in varying], [tangents[index] for index in varying])


def transpose_of(definition: Definition, cotangent: Any, args: Sequence[Any]) -> list[Any]:
    linear = [index for index, arg in enumerate(args) if jax_compat.is_undefined_primal(arg)]
    function = as_function_of(linear, args, definition)
    transposed = jax.linear_transpose(function, *(args[index].aval for index in linear))
    cotangents = dict(zip(linear, transposed(jax_compat.instantiate_zeros(cotangent)), strict=True))
    return [cotangents.get(index) for index in range(len(args))]


def as_function_of(indices: Sequence[int], args: Sequence[Any], definition: Definition) -> Definition:
    def function(*chosen: jax.Array) -> jax.Array:
        replaced = dict(zip(indices, chosen, strict=True))
        return definition(*(jax.numpy.asarray(replaced.get(index, arg)) for index, arg in enumerate(args)))

    return function
