"""Traces a function of any pytrees. Arrays are traced, and every other leaf passes through."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.graph.graph import Graph, Value
from fusion_rules.graph.placing import Placing
from fusion_rules.graph.reading import read_program
from layouts import Layout, jax_compat
from layouts.arrays import as_array, is_foreign_array, pillow_modes
from layouts.jax_compat import ClosedJaxpr


class ChangesArguments(ValueError):
    """The function saw a copy of its arguments, so the caller would miss what it stored in them."""


@dataclass(frozen=True)
class Traced:
    """One call of a function. The arrays that it closed over are the first inputs of `program`."""

    program: ClosedJaxpr
    arrays: list[Any]
    is_fixed: list[bool]  # which arrays, if concrete, are the same every time that this trace runs
    rebuild: Callable[[Sequence[Any]], Any]  # the function's result, from the program's

    def read(self, network_flags: Sequence[str], layout: Layout | None = None) -> Graph:
        inputs = [
            Value(aval, data=array if is_fixed else None)
            for aval, array, is_fixed in zip(self.program.in_avals, self.arrays, self.is_fixed, strict=True)
        ]
        # Under an eager grad or vmap, equations run one at a time unless they are in a jit.
        is_transformed = any(isinstance(each, jax_compat.Tracer) for each in self.arrays)
        graph = Graph(keeps_jits=is_transformed and not jax_compat.is_staging())
        graph.network_flags.update(network_flags)
        read_program(self.program, inputs, graph)
        graph.layout, graph.placing = layout, Placing(graph, self.arrays)
        return graph


def trace(fn: Callable[..., Any], args: Any, kwargs: Any, *, accepts_shapes: bool = False) -> Traced:
    def is_input(leaf: Any) -> bool:
        return _is_array(leaf) or (accepts_shapes and isinstance(leaf, jax.ShapeDtypeStruct))

    arrays, rebuild_arguments = _partition(_with_host_arrays((args, kwargs)), is_input)
    rebuilders = []

    def on_arrays(*tracers: Any) -> list[Any]:
        traced_args, traced_kwargs = rebuild_arguments(tracers)
        results, rebuild = _partition(fn(*traced_args, **traced_kwargs), lambda x: isinstance(x, jax.Array))
        rebuilders.append(rebuild)
        left = [leaf for leaf in jax.tree.leaves((traced_args, traced_kwargs)) if isinstance(leaf, jax.Array)]
        if list(map(id, left)) != list(map(id, tracers)):
            raise ChangesArguments(
                "the function changes arrays in its arguments, which the pass cannot write back; "
                "return the new values instead, as with nnx.split and nnx.merge(..., copy=True)"
            )
        return results

    closed = jax.make_jaxpr(on_arrays)(*arrays)
    # A concrete argument beside traced ones is a weight that the enclosing jit closes over.
    is_staged = any(isinstance(each, jax_compat.Tracer) for each in arrays) and jax_compat.is_staging()
    return Traced(
        jax_compat.as_closed(jax_compat.with_constants_as_inputs(closed)),
        [*closed.consts, *arrays],
        [True] * len(closed.consts) + [is_staged] * len(arrays),
        rebuilders.pop(),
    )


def jit_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, except that leaves of the arguments and results that are not arrays pass through."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def on_arrays(structure: Any, others: Any, arrays: list[Any]) -> tuple[list[Any], Any]:
        supply = iter(arrays)
        args, kwargs = structure.unflatten(next(supply) if each is None else each[0] for each in others)
        results, rebuild = _partition(fn(*args, **kwargs), _is_array)
        return results, jax.tree_util.Partial(rebuild)  # a pytree, so jit can return it

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(_with_host_arrays((args, kwargs)))
        others = tuple(None if _is_array(leaf) else (leaf, type(leaf)) for leaf in leaves)
        results, rebuild = on_arrays(structure, others, list(filter(_is_array, leaves)))
        return rebuild(results)

    return call


def _with_host_arrays(tree: Any) -> Any:
    """Reads torch tensors and the like, which would otherwise pass through as constants."""
    if not any(map(_needs_reading, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: as_array("an argument", leaf) if _needs_reading(leaf) else leaf, tree)


def _needs_reading(leaf: Any) -> bool:
    """JAX takes a mutable array itself, and the mode of a Pillow image matters to a resize."""
    return is_foreign_array(leaf) and not hasattr(leaf, "__jax_array__") and not pillow_modes(leaf)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, np.number)
    return isinstance(leaf, jax.Array)


def _partition(
    tree: Any, is_chosen: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The chosen leaves, and a function that puts others in their place."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    others = {index: leaf for index, leaf in enumerate(leaves) if not is_chosen(leaf)}
    count = len(leaves)

    def rebuild(chosen: Sequence[Any]) -> Any:
        supply = iter(chosen)
        return structure.unflatten(others[i] if i in others else next(supply) for i in range(count))

    return [leaf for index, leaf in enumerate(leaves) if index not in others], rebuild
