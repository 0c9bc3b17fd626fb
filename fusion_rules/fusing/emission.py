"""Replaces each group that has a kernel by one fused op, and each unit of a region by its packed form.

A replacement also unpacks its result. Readers in the region take the packed array instead, so that the
graph drops the unpacking unless something outside needs it.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from fusion_rules.fusing.kernels import later_pass
from fusion_rules.fusing.planning import Regions
from fusion_rules.fusing.units import Fusion, Inputs, Read, Unit
from fusion_rules.graph.equations import has_custom_vjp
from fusion_rules.graph.graph import Graph, Node, Value, nodes_between, run_nodes
from fusion_rules.graph.primitives import RESIZES
from fusion_rules.graph.reading import splice, trace_replacement
from fusion_rules.graph.storage import storage_of
from jaxops.core.derivatives import with_derivatives_of, with_gradients_of
from jaxops.runtime.op import PLANNED, op_of
from layouts.jax_compat import jaxpr_as_fun


def emit_kernels(graph: Graph) -> None:
    regions, packed = Regions(graph), dict[Unit, Value]()
    outside = [node for node in graph.live_nodes() if node not in regions.nodes]
    # Settled first, since it depends on neighbours that are about to be replaced.
    groups = [node.group for node in outside if node.group and node is node.group.last]
    groups = [
        each for each in groups if each.is_kernel or (each.anchor.name in RESIZES and not later_pass(each))
    ]
    for unit in regions.units:
        packed[unit] = _emit_in_region(unit, regions, packed)
    for group in groups:
        _emit_as_it_is(Fusion(group))
    for node in graph.live_nodes():
        op = op_of(node.eqn)
        if op and op.can_join_xla and not graph.root.placing.why_definition(node.eqn):
            backend = "xla" if node.left_to_xla else PLANNED
            replace_node(node, functools.partial(_on_backend, node, backend), node.inputs)


def replace_node(
    node: Node, function: Callable[..., Any], inputs: list[Value], like: Node | None = None
) -> list[Value]:
    """Puts `function` of `inputs` in the place of `node`, with the source line of `like`."""
    return splice(node, trace_replacement(node, function, inputs), inputs, [like or node], whole=True)


def _on_backend(node: Node, backend: str, *operands: jax.Array) -> Any:
    if "op" in node.params:
        return node.rebind(*operands, op=replace(node.params["op"], backend=backend))
    return node.rebind(*operands, backend=backend)


def _emit_as_it_is(unit: Fusion) -> None:
    inputs = list(dict.fromkeys(read.value for read in unit.reads))

    def fused(*given: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(inputs, given, strict=True))
        data, *operands = (arrays[read.value].reshape(read.frame.lengths) for read in unit.reads)
        return [unit.compute(None, Inputs(None, [data], [], operands, []))]

    def as_written(*given: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(inputs, given, strict=True))
        return run_nodes(nodes_between(inputs, unit.result), arrays, [unit.result])

    if not unit.post_ops.has_own_derivatives:
        exact = jaxpr_as_fun(trace_replacement(unit.last, as_written, inputs))
        paired = with_gradients_of if has_custom_vjp(node.eqn for node in unit.nodes) else with_derivatives_of
        fused = paired(exact, fused)
    replace_node(unit.last, fused, inputs, unit.anchor)


def _emit_in_region(unit: Unit, regions: Regions, packed: dict[Unit, Value]) -> Value:
    """Derivatives come from the program as it was written, since it has layers."""
    layout, storage = regions.layout_of(unit), storage_of(unit.last.graph)
    held = regions.held_source(unit, unit.data[0]) if unit.data else None
    data_layout = unit.data_layout(regions.layout_of(held) if held else None, layout)

    def value_for(read: Read) -> Value:
        source = regions.held_source(unit, read)
        return packed[source] if source else read.value.current

    weights = [value.current for value in unit.traced_weights()]
    operands = [read for read in (*unit.operands, *unit.load_operands) if not storage.holds(read.value)]
    inputs = list(dict.fromkeys([*map(value_for, (*unit.data, *operands)), *weights]))

    def replacement(*given: jax.Array) -> tuple[Any, Any]:
        arrays = dict(zip(inputs, given, strict=True))

        def fetch(read: Read, pack: Callable[..., Any]) -> Any:
            array = arrays[value_for(read)]
            return array if regions.held_source(unit, read) else pack(array)

        def operand(read: Read, into: Any) -> Any:
            pack = functools.partial(read.frame.pack_operand, layout=into)
            if storage.holds(read.value):  # Constants are packed now, by NumPy.
                return storage.made_once(read.value, (read.frame, into), pack)
            return fetch(read, pack)

        data = [fetch(read, functools.partial(read.frame.pack, layout=data_layout)) for read in unit.data]
        loaded = [operand(read, data_layout) for read in unit.load_operands]
        others = [operand(read, layout) for read in unit.operands]
        matrices = [arrays[each] for each in weights]
        result = unit.compute(layout, Inputs(data_layout, data, loaded, others, matrices))
        return unit.frame.unpack(result, layout), result

    return replace_node(unit.last, replacement, inputs, unit.anchor)[1]
