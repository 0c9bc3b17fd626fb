"""The last steps before a graph is bound: kernels for its groups, new bodies, and work on weights."""

import functools

import numpy as np

from fusion_rules.fusing.emission import emit_kernels, replace_node
from fusion_rules.graph import views
from fusion_rules.graph.bodies import inside, rebind_with_bodies
from fusion_rules.graph.graph import Graph, Value
from fusion_rules.graph.storage import storage_of


def emit(graph: Graph) -> None:
    """Carries out what the rules have decided, here and in every body."""
    emit_kernels(graph)
    for node in graph.live_nodes():
        for body in node.bodies:
            inside(node, functools.partial(emit, body))
    _precompute(graph)


def rebind_bodies(graph: Graph, is_eager: bool) -> None:
    for node in graph.live_nodes():
        for body in node.bodies:
            inside(node, functools.partial(rebind_bodies, body, is_eager))
        if any(body.is_changed for body in node.bodies):
            replace_node(node, functools.partial(rebind_with_bodies, node, is_eager), node.inputs)


def _precompute(graph: Graph) -> None:
    """Does the work on closed-over weights now, unless its results would take more memory than they do."""
    is_work: set[Value] = set()
    nodes, storage = graph.live_nodes(), storage_of(graph)
    for node in nodes:
        is_constant = node.outputs and node.output.is_constant
        if is_constant and (not views.is_reshape(node) or not is_work.isdisjoint(node.inputs)):
            is_work.update(node.outputs)

    def is_worth_storing(value: Value) -> bool:
        is_small = value.source_size > 1 and value.size <= value.source_size
        return is_small and storage.holds(value) and _is_unsharded(value)

    for node in reversed(nodes):
        is_wanted = node.replaced_by is None and not is_work.isdisjoint(node.outputs)
        if is_wanted and all(map(is_worth_storing, node.outputs)):
            stored = [Value(x.aval, data=storage.made_once(x, None, np.asarray)) for x in node.outputs]
            graph.replace(node, [], stored)


def _is_unsharded(value: Value) -> bool:
    """Whether a NumPy array can stand for this value without changing any type."""
    aval = value.aval
    return not (aval.weak_type or aval.manual_axis_type.varying or any(aval.sharding.spec))
