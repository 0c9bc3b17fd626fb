"""Derivative rules for a primitive that stands for a plain JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from layouts import jax_compat
from layouts.jax_compat import Zero

Definition = Callable[..., jax.Array]


def jvp_of(definition: Definition, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    # Constants must stay constants: a zero tangent times an infinite slope would be NaN.
    varying = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, Zero)]
    function = as_function_of(varying, primals, definition)
    points, directions = ([each[index] for index in varying] for each in (primals, tangents))
    (result,), (tangent,) = sparse_jvp(lambda *args: [function(*args)], points, directions)
    return result, Zero(tangent.aval) if isinstance(tangent, SymbolicZero) else tangent


def sparse_jvp(
    function: Callable[..., list[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, except that a result with no derivative gets a `SymbolicZero`, and not an array of zeros."""
    has_derivative: set[int] = set()

    @jax.custom_jvp
    def probe(results: list[Any]) -> list[Any]:
        return results

    @functools.partial(probe.defjvp, symbolic_zeros=True)
    def observe(results: Any, moves: Any) -> Any:
        has_derivative.update(n for n, each in enumerate(moves[0]) if not isinstance(each, SymbolicZero))
        return results[0], moves[0]

    results, moves = jax.jvp(lambda *args: probe(function(*args)), primals, tangents)
    zeros = (SymbolicZero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [moves[n] if n in has_derivative else zero for n, zero in enumerate(zeros)]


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
