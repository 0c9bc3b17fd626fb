"""Groups units into connected regions, and picks each region's layout."""

import math
from typing import NamedTuple

from fusion_rules.fusing.connected import components
from fusion_rules.fusing.finding import Units
from fusion_rules.fusing.frames import CHANNELS_LAST, Frame
from fusion_rules.fusing.units import Read, Unit, View
from fusion_rules.graph.graph import Graph, Value, once_per_sweep
from jaxops.codegen.targets import host_target
from jaxops.codegen.values import F32
from layouts import Layout

# In passes over an array. Vectors of channels-last data straddle cache lines, and crowd into few cache sets.
_CHANNELS_LAST_COST = 1.3
_REORDER_COST = 2


class Reorder(NamedTuple):
    value: Value
    source: Layout
    target: Layout


def blocked_layout() -> Layout:
    target = host_target()
    return Layout("b_fs_yx_fsv16" if target and target.lanes(F32) >= 16 else "b_fs_yx_fsv8")


class Regions:
    """A unit is held if its result stays in its region's layout. Other layers write channels last."""

    def __init__(self, graph: Graph) -> None:
        self._options = [graph.root.layout] if graph.root.layout else [blocked_layout(), CHANNELS_LAST]
        self._found = Units(graph, self._options[0].blocks.get(1, 1))
        self._readers = self._readers_of_held_units()
        self.units = [unit for unit in self._found if unit in self._readers or unit.layer]
        self.nodes = {node for unit in self.units for node in unit.nodes}
        self.starting_at = {region[0].last: region for region in self._connected()}
        self._first_nodes = {unit: first for first, region in self.starting_at.items() for unit in region}

    def best_layout(self, region: list[Unit]) -> Layout:
        return min(self._options, key=lambda layout: self._cost(region, layout))

    def layout_of(self, unit: Unit) -> Layout:
        """The one that a rule gave its region."""
        first = self._first_nodes.get(unit)
        return (first and first.layout) or CHANNELS_LAST

    def held_source(self, unit: Unit, read: Read) -> Unit | None:
        """The unit whose result `unit` takes as it is held."""
        source = None if any(read is each for each in unit.load_operands) else self._found.source_of(read)
        is_layer_data = unit.layer and read is unit.data[0]
        return source if source in self._readers and (unit in self._readers or is_layer_data) else None

    def reorders(self, units: list[Unit], layout: Layout) -> list[Reorder]:
        """What it takes to get activations into and out of these units, if their results are in `layout`."""
        reorders = []
        for unit in units:
            for read in unit.reads:
                needed = unit.data_layout(None, layout) if read in unit.data else layout
                if read.value.is_activation and read.frame.has_layouts and not self.held_source(unit, read):
                    reorders.append(Reorder(read.value, _order(read.frame), needed))
            inside = {node for reader in self._readers.get(unit, ()) for node in reader.nodes}
            if unit.result.is_output or not inside.issuperset(unit.result.users):
                reorders.append(Reorder(unit.result, layout, _order(unit.frame)))
        return [each for each in reorders if each.source != each.target]

    def _readers_of_held_units(self) -> dict[Unit, list[Unit]]:
        """Walks backward: a result is worth holding if it leads to a layer, or cannot be written plainly."""
        readers: dict[Unit, list[Unit]] = {}
        for unit in reversed(list(self._found)):
            if unit.layer and unit.frame.order != CHANNELS_LAST:
                readers.setdefault(unit, [])
            if unit not in readers and not unit.layer:
                continue
            for read in unit.reads if unit in readers else unit.data:
                if source := self._found.source_of(read):
                    readers.setdefault(source, []).append(unit)
        return readers

    def _connected(self) -> list[list[Unit]]:
        held = self._readers
        links = ((unit, reader) for unit in held for reader in held[unit] if reader in held)
        return components(filter(held.__contains__, self.units), links)

    def _cost(self, region: list[Unit], layout: Layout) -> float:
        """In elements moved."""
        shapes = (unit.frame.shape for unit in region if not isinstance(unit, View))
        sizes = (math.prod(layout.physical_shape(shape)) for shape in shapes)
        passes = 2 * sum(sizes) * (1 if layout.blocks else _CHANNELS_LAST_COST)
        return passes + _REORDER_COST * sum(each.value.size for each in self.reorders(region, layout))


regions_of = once_per_sweep(Regions)


def _order(frame: Frame) -> Layout:
    return frame.order or CHANNELS_LAST
