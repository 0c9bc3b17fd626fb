"""Traces a function of `Value`s, as a function of the arrays that they stand for."""

from collections.abc import Callable
from typing import Any

import jax

from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.reading import splice, trace_replacement
from layouts.jax_compat import ClosedJaxpr


def trace_over(old: Node, function: Callable[..., Any], *trees: Any) -> tuple[ClosedJaxpr, list[Value]]:
    """`function(*trees)` with an array for each `Value` in them, and the values that this program takes."""
    structure: Any
    leaves, structure = jax.tree.flatten(trees)
    inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Value)))

    def on_arrays(*arrays: jax.Array) -> Any:
        traced = dict(zip(inputs, arrays, strict=True))
        return function(*structure.unflatten(traced[x] if isinstance(x, Value) else x for x in leaves))

    return trace_replacement(old, on_arrays, inputs), inputs


def replace_node(old: Node, function: Callable[..., Any], *trees: Any) -> list[Value]:
    """Puts `function(*trees)` in the place of `old`. Returns all its results, even beyond `old`'s."""
    return splice(old, *trace_over(old, function, *trees), [old])
