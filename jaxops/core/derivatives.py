"""Derivative rules for a primitive that stands for a plain JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from layouts import jax_compat
from layouts.jax_compat import Zero

Definition = Callable[..., Any]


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
        arrays = (replaced.get(index, arg) for index, arg in enumerate(args))
        return definition(*(x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in arrays))

    return function


def with_derivatives_of(exact: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., list[Any]]:
    """`fast`, except that under `jvp` and `grad` it is `exact`. Both give a sequence of arrays."""

    @jax.custom_jvp
    def optimized(*arrays: Any) -> list[Any]:
        return list(fast(*arrays))

    @functools.partial(optimized.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> Any:
        moving = {n: each for n, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}
        function = as_function_of(list(moving), primals, lambda *arrays: list(exact(*arrays)))
        return sparse_jvp(function, [primals[n] for n in moving], list(moving.values()))

    return optimized


def with_gradients_of(exact: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., list[Any]]:
    """The same for an `exact` that has a `custom_vjp`, which JAX cannot batch inside a `custom_jvp` rule."""
    optimized = jax.custom_vjp(lambda *arrays: list(fast(*arrays)))
    optimized.defvjp(
        functools.partial(jax.vjp, lambda *arrays: list(exact(*arrays))),
        lambda pull_back, cotangents: pull_back(cotangents),
    )
    return optimized
