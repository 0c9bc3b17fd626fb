"""Merges adjacent reorders, and drops those that change nothing."""

from collections.abc import Iterator
from typing import Any

import jax

from fusion_rules.analysis.recognition import jaxops_op
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import Match, op, pattern
from fusion_rules.rewriting.rules import guard, rule

_MAX_BETWEEN = 64


@guard
def same_data(first: Node, second: Node) -> str | None:
    """The second reads the layout and the shape that the first wrote."""
    written = first.params["target"], first.params["shape"]
    read = second.params["source"], second.params["shape"]
    if written != read:
        return f"one reorder writes {written[1]} in {written[0]}, and the next reads {read[1]} in {read[0]}"
    return None


@rule(
    "merge-reorders",
    op("reorder", op("reorder", "x", node="first"), node="second"),
    requires=[same_data],
    describe=lambda first, second: (
        f"{first.params['source']} to {first.params['target']} to {second.params['target']} is one reorder"
    ),
    keeps_derivatives=True,
    duplicates=True,
    follows="clDNN",
)
def merge_reorders(x: jax.Array, first: Node, second: Node) -> jax.Array:
    """Two of `pack`, `unpack` and `reorder` in a row become one."""
    return second.rebind(x, source=first.params["source"])


@guard
def clean_spare_lanes(x: Value, reorder: Node) -> str | None:
    """There are no spare lanes, or an elementwise op of jaxops has just zeroed them, in its cotangent too."""
    layout, shape = reorder.params["source"], reorder.params["shape"]
    op = jaxops_op(x.producer) if x.producer else None
    if layout.ragged_axes(shape) and not (op and (op.layout, op.shape) == (layout, shape)):
        return f"shape {shape} leaves spare lanes in {layout}, which this reorder sets to zero"
    return None


@rule(
    "cancel-reorders",
    op("reorder", "x", node="reorder").where(
        lambda reorder: reorder.params["source"] == reorder.params["target"]
    ),
    requires=[clean_spare_lanes],
    describe=lambda reorder: f"the data is already in {reorder.params['source']}",
    keeps_derivatives=True,
    follows="clDNN",
)
def cancel_reorder(x: jax.Array) -> jax.Array:
    """A reorder to the layout that the data already has is dropped."""
    return x


@pattern("transpose")
def transposes_of_resize(second: Node) -> Iterator[Match]:
    """Under vmap, `jax.image.resize` leaves its result transposed until an op needs it otherwise."""
    between: set[Node] = set()
    firsts, pending = set(), list(second.inputs)
    while pending and len(between) < _MAX_BETWEEN:
        value = pending.pop()
        node = value.producer
        if not value.ndim or node in between:
            continue
        if node and node.name == "transpose":
            firsts.add(node)
        elif node and node.post_ops and value.shape == second.inputs[0].shape:
            between.add(node)
            pending += node.inputs
        else:
            return
    if len(firsts) != 1 or pending:
        return
    (first,), nodes = firsts, sorted(between, key=lambda each: each.position)
    source = first.inputs[0].producer
    if source and (source.name == "resize" or (source.post_ops and not nodes)):
        scalars = [value for node in nodes for value in node.inputs if not value.ndim]
        captures = {"x": first.inputs[0], "first": first, "second": second, "between": nodes}
        yield Match([first, *nodes, second], captures | {"scalars": scalars})


@rule(
    "merge-reorders",
    transposes_of_resize,
    describe=lambda first: f"merged with {mention(first)}",
    # A call was traced for its shape, so only its steps can be redone, without any custom derivative.
    keeps_derivatives=lambda between: not any(node.is_call for node in between),
)
def merge_transposes(x: jax.Array, first: Node, second: Node, between: list[Node], scalars: list[Any]) -> Any:
    """Two transposes after a resize or an elementwise op become one."""
    arrays, supply = {first.output: x}, iter(scalars)
    for node in between:
        operands = [arrays[value] if value.ndim else next(supply) for value in node.inputs]
        if node.post_ops and node.is_call:
            arrays[node.output] = node.post_ops.applied_like(x, operands)
        else:
            arrays[node.output] = node.rebind(*operands)
    order = [first.params["permutation"][axis] for axis in second.params["permutation"]]
    return jax.lax.transpose(arrays[second.inputs[0]], order)


RULES = (merge_reorders, cancel_reorder, merge_transposes)
