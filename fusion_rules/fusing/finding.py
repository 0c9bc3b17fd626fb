"""Walks a graph forward from its layers, and lists what could run in their layout."""

from collections.abc import Iterator
from typing import NamedTuple

from fusion_rules.fusing.frames import Frame
from fusion_rules.fusing.layers import REDUCTIONS, Anchor, global_pool
from fusion_rules.fusing.units import Chain, Concatenation, Elementwise, LayerUnit, Read, Resize, Unit, View
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.primitives import RESIZES
from jaxops.codegen.values import BF16, DTYPES, F16, F32

LAYER_DTYPES = (F32, F16, BF16)


class Units:
    """In program order. `block` is the number of channels in a block of the layout that they may get."""

    def __init__(self, graph: Graph, block: int) -> None:
        self._block = block
        self._by_result: dict[Value, Unit] = {}
        for node in graph.live_nodes():
            anchor = node.group.anchor if node.group else node
            if anchor.layer or anchor.name in RESIZES:
                nodes = [anchor, *(node.group.post_ops if node.group else ())]
                unit = self._anchored(nodes) if node is nodes[-1] else None
            else:
                unit = self._carrier(node) if node.is_pure and len(node.outputs) == 1 else None
            if unit:
                self._by_result[unit.result] = unit

    def __iter__(self) -> Iterator[Unit]:
        return iter(self._by_result.values())

    def source_of(self, read: Read) -> Unit | None:
        """The unit whose result can serve `read` without leaving its layout."""
        unit = self._by_result.get(read.value)
        return unit if unit and has_layouts(unit.frame) and unit.frame.matches(read.frame) else None

    def _frame_of(self, value: Value) -> Frame | None:
        unit = self._by_result.get(value)
        return unit.frame if unit and has_layouts(unit.frame) else None

    def _anchored(self, nodes: list[Node]) -> Unit | None:
        first = nodes[0]
        if first.layer:
            return _layer(nodes, first.layer)
        source = self._frame_of(first.inputs[0])
        if first.name != "resize" or source is None:
            return None
        if any(source.axes[each.axis] not in (2, 3) for each in first.params["resampling"].passes):
            return None
        chain = Chain(first.output, source.with_lengths(first.output.shape), nodes[1:])
        if not first.output.size or not has_layouts(chain.frame):
            return None
        return Resize(
            nodes, chain.frame, [Read(first.inputs[0], source)], [*chain.reads.values()], chain=chain
        )

    def _carrier(self, node: Node) -> Unit | None:
        sources = [(value, frame) for value in node.inputs if (frame := self._frame_of(value))]
        is_static = all(type(length) is int for length in node.output.shape)
        if not sources or node.output.dtype not in DTYPES or not is_static:
            return None
        value, frame = sources[0]
        if node.post_ops:
            whole = next((frame for value, frame in sources if value.shape == node.output.shape), None)
            return whole and Elementwise([node], whole, [], [Read.of(each, whole) for each in node.inputs])
        if node.name == "concatenate":
            return self._concatenation(node, frame)
        if node.name in REDUCTIONS and value.dtype in LAYER_DTYPES and (pool := global_pool(node, frame)):
            return _layer([node], pool)
        moved = frame.after(node)
        return View([node], moved, [Read(value, frame)]) if moved and moved.order else None

    def _concatenation(self, node: Node, frame: Frame) -> Unit | None:
        reads = [Read(value, frame.with_lengths(value.shape)) for value in node.inputs]
        axis, result = frame.axes[node.params["dimension"]], frame.with_lengths(node.output.shape)
        has_gaps = axis == 1 and any(read.frame.shape[1] % self._block for read in reads[:-1])
        if axis is None or has_gaps or not result.order or not all(read.value.size for read in reads):
            return None
        return Concatenation([node], result, reads)


def has_layouts(frame: Frame) -> bool:
    """With one channel or one pixel, blocks would only add spare lanes."""
    return frame.order is not None and frame.shape[1] > 1 and frame.shape[2:] != (1, 1)


def _layer(nodes: list[Node], anchor: Anchor) -> LayerUnit:
    first, *following = nodes
    chain = Chain(first.output, anchor.result, following)
    weights = first.inputs[1] if anchor.layer.kind == "convolution" else None
    data = Read(first.inputs[0], anchor.source)
    load = (weights and _scaled_load(data, first, anchor)) or _Load([], data)
    return LayerUnit(
        [*load.nodes, first, *chain.conversions, *following],
        chain.frame,
        [load.data],
        [*chain.reads.values()],
        anchor=anchor,
        chain=chain,
        weights=weights,
        scale=load.scale,
        step=load.step,
    )


class _Load(NamedTuple):
    """The nodes before a layer whose work it does as it loads `data`."""

    nodes: list[Node]
    data: Read
    scale: Read | None = None
    step: float | None = None


def _scaled_load(read: Read, reader: Node, anchor: Anchor) -> _Load | None:
    if not anchor.layer.is_integer:
        return _before_scaling(read, reader)
    quantize = _quantize_before(read, reader, anchor)
    if not quantize or not (load := _before_scaling(Read(quantize.inputs[0], read.frame), quantize)):
        return None
    step = float(quantize.params["op"].output_params.scale)
    return load._replace(nodes=[*load.nodes, quantize], step=step)


def _quantize_before(read: Read, reader: Node, anchor: Anchor) -> Node | None:
    """The `quantize` that only this layer reads, if its staging could do that work."""
    node = read.value.producer
    if not node or node.name != "jaxops.quantize" or read.value.only_user is not reader:
        return None
    if len(node.inputs) > 1 or node.inputs[0].dtype != F32:
        return None
    return node if node.params["op"].output_params.zero_point == anchor.layer.zero_point else None


def _before_scaling(read: Read, reader: Node) -> _Load | None:
    """Squeeze-and-excite multiplies by a factor per image and channel, which a layer can do as it loads."""
    value, node = read.value, read.value.producer
    if not node or node.name != "mul" or (node.group and node.group.anchor is not node):
        return None
    if value.only_user is not reader or reader.inputs.count(value) > 1:
        return None
    if any(each.dtype != value.dtype for each in node.inputs) or read.frame.shape[2:] == (1, 1):
        return None
    for data, factor in (node.inputs, node.inputs[::-1]):
        scale = Read.of(factor, read.frame)
        if data.shape == value.shape and scale.frame.shape[2:] == (1, 1):
            return _Load([node], Read(data, read.frame), scale)
    return None
