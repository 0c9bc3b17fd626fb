"""Replaces each unit by its form in its region's layout.

A replacement also unpacks its result. Readers in the region take the packed array instead, so that the
graph drops the unpacking unless something outside needs it.
"""

from typing import Any

import jax

from fusion_rules.fusing.planning import Regions
from fusion_rules.fusing.units import Inputs, Read, Unit
from fusion_rules.graph.graph import Graph, Value
from fusion_rules.graph.reading import splice, trace_replacement
from fusion_rules.graph.storage import storage_of


def emit_regions(graph: Graph) -> None:
    regions = Regions(graph)
    packed: dict[Unit, Value] = {}
    for unit in regions.units:
        packed[unit] = _emit(unit, regions, packed)


def _emit(unit: Unit, regions: Regions, packed: dict[Unit, Value]) -> Value:
    layout = data_layout = regions.layout_of(unit)
    if unit.data:
        source = regions.held_source(unit, unit.data[0])
        data_layout = unit.data_layout(unit.data[0], regions.layout_of(source) if source else None, layout)

    def value_for(read: Read) -> Value:
        source = regions.held_source(unit, read)
        return packed[source] if source else read.value.current

    others = [value.current for value in unit.other_inputs()]
    traced = [value_for(read) for read in unit.reads if not _is_known(read, unit)]
    inputs = list(dict.fromkeys([*traced, *others]))

    def replacement(*given: jax.Array) -> tuple[Any, Any]:
        arrays = dict(zip(inputs, given, strict=True))

        def fetch(read: Read, pack: Any, into: Any) -> Any:
            if _is_known(read, unit):
                return storage_of(unit.last.graph).made_once(
                    read.value, (read.frame, into), lambda x: pack(x, into)
                )
            array = arrays[value_for(read)]
            return array if regions.held_source(unit, read) else pack(array, into)

        data = [fetch(read, read.frame.pack, data_layout) for read in unit.data]
        operands = [fetch(read, read.frame.pack_operand, layout) for read in unit.operands]
        result = unit.compute(layout, Inputs(data, data_layout, operands, [arrays[each] for each in others]))
        return unit.frame.unpack(result, layout), result

    program = trace_replacement(unit.last, replacement, inputs)
    return splice(unit.last, program, inputs, unit.nodes[:1], whole=True)[1]


def _is_known(read: Read, unit: Unit) -> bool:
    """Constant operands are packed now, by NumPy."""
    return storage_of(unit.last.graph).holds(read.value) and not any(read is each for each in unit.data)
