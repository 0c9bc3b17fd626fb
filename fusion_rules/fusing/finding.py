"""Walks a graph forward from its layers, and lists what could run in their layout."""

from collections.abc import Iterator

from fusion_rules.fusing.frames import Frame
from fusion_rules.fusing.kernels import has_kernel
from fusion_rules.fusing.layers import LAYER_DTYPES, read_global_pool
from fusion_rules.fusing.units import Concatenation, Fusion, LoneStep, Read, Unit, View
from fusion_rules.graph.graph import Graph, Group, Node, Value
from fusion_rules.graph.primitives import REDUCTIONS
from jaxops.codegen.values import DTYPES


class Units:
    """In program order. `block` is the number of channels in a block of the layout that they may get."""

    def __init__(self, graph: Graph, block: int) -> None:
        self._block = block
        self._by_result: dict[Value, Unit] = {}
        for node in graph.live_nodes() if graph.has_layers else ():
            group = node.group or Group(node)
            if has_kernel(group.anchor):
                unit = self._fusion(group) if node is group.last else None
            else:
                unit = self._carrier(node) if node.is_pure and len(node.outputs) == 1 else None
            if unit:
                self._by_result[unit.result] = unit

    def __iter__(self) -> Iterator[Unit]:
        return iter(self._by_result.values())

    def source_of(self, read: Read) -> Unit | None:
        """The unit whose result can serve `read` without leaving its layout."""
        frame = self._frame_of(read.value)
        return self._by_result[read.value] if frame and frame.matches(read.frame) else None

    def _frame_of(self, value: Value) -> Frame | None:
        unit = self._by_result.get(value)
        return unit.frame if unit and unit.frame.has_layouts else None

    def _fusion(self, group: Group) -> Unit | None:
        anchor = group.anchor
        if anchor.layer:
            return Fusion(group, layer=anchor.layer)
        source = self._frame_of(anchor.inputs[0])
        if anchor.name != "resize" or source is None or not anchor.output.size:
            return None
        if any(source.axes[each.axis] not in (2, 3) for each in anchor.resampling.passes):
            return None
        unit = Fusion(group, source)
        return unit if unit.frame.has_layouts else None

    def _carrier(self, node: Node) -> Unit | None:
        sources = [(value, frame) for value in node.inputs if (frame := self._frame_of(value))]
        is_static = all(type(length) is int for length in node.output.shape)
        if not sources or node.output.dtype not in DTYPES or not is_static:
            return None
        value, frame = sources[0]
        if node.post_ops:
            whole = next((frame for value, frame in sources if value.shape == node.output.shape), None)
            return whole and LoneStep([node], whole, [], [Read.of(each, whole) for each in node.inputs])
        if node.name == "concatenate":
            return self._concatenation(node, frame)
        is_reduction = node.name in REDUCTIONS and value.dtype in LAYER_DTYPES
        if is_reduction and (pool := read_global_pool(node, frame)):
            return Fusion(Group(node), layer=pool)
        moved = frame.after(node)
        return View([node], moved, [Read(value, frame)]) if moved and moved.order else None

    def _concatenation(self, node: Node, frame: Frame) -> Unit | None:
        reads = [Read(value, frame.with_lengths(value.shape)) for value in node.inputs]
        axis, result = frame.axes[node.params["dimension"]], frame.with_lengths(node.output.shape)
        has_gaps = axis == 1 and any(read.frame.shape[1] % self._block for read in reads[:-1])
        if axis is None or has_gaps or not result.order or not all(read.value.size for read in reads):
            return None
        return Concatenation([node], result, reads)
