"""Finds the next step of a fusion: the fewest elementwise nodes that consume a value and leave one result.

Most steps are one node. Some, such as gelu or `where(y > 0, y, a * y)`, read the value several times.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fusion_rules.analysis import recognition
from fusion_rules.fusing.kernels import has_kernel
from fusion_rules.graph import views
from fusion_rules.graph.graph import Graph, Group, Node, Value, once_per_sweep
from fusion_rules.graph.primitives import ANCHORS, HOSTS_POST_OPS
from fusion_rules.graph.sources import label_of
from jaxops.core.casting import is_float

_MAX_STEP_NODES = 64
_CONVERSIONS = {
    "jaxops.quantize": "quantize",
    "jaxops.fake_quantize": "quantize",
    "jaxops.dequantize": "dequantize",
}


@dataclass
class FusionStep:
    """`nodes` read `data`, which `producer` gives by way of `reshapes`."""

    producer: Node
    reshapes: list[Node]
    data: Value
    nodes: list[Node]

    @property
    def anchor(self) -> Node:
        return self.producer.group.anchor if self.producer.group else self.producer

    @cached_property
    def arrays(self) -> set[Value]:
        """What a kernel would have to load for this step."""
        inner = {self.data, *(node.output for node in self.nodes)}
        return {value for node in self.nodes for value in node.inputs if not value.is_literal} - inner

    @cached_property
    def step_count(self) -> int:
        """At most how many post-ops a kernel needs for this step, with those that it applies to operands."""
        sources = [source for value in self.arrays for source in views.elementwise_sources(value)]
        return sum(len(node.post_ops.steps) for node in (*self.nodes, *sources) if node.post_ops)

    @cached_property
    def operands(self) -> list[views.Operand]:
        """What the step reads besides `data` and scalars."""
        inputs = (value for node in self.nodes for value in recognition.data_inputs(node))
        values = [value for value in inputs if value in self.arrays and value.ndim]
        operands = [views.unbroadcast(value, self.nodes[-1].output.ndim) for value in values]
        return [operand for operand in operands if operand.axes]

    @cached_property
    def kind(self) -> str:
        """Which of the fusion rules this step falls under."""
        node, *others = self.nodes
        if not others and node.name in _CONVERSIONS:
            return _CONVERSIONS[node.name]
        if not others and node.name == "convert_element_type":
            floats = is_float(self.data.dtype), is_float(node.output.dtype)
            return {(True, False): "quantize", (False, True): "dequantize"}.get(floats, "cast")
        full = [each for each in self.operands if each.source.size == node.output.size]
        if any(each.source.is_activation or len(each.axes) > 1 for each in full):
            return "eltwise"
        is_affine = not others and node.name in recognition.AFFINE_NAMES
        return "scale" if is_affine and node.inputs.count(self.data) == 1 else "activation"

    @cached_property
    def label(self) -> str:
        if self.kind == "activation" and recognition.clamp_bounds(self.nodes, self.data) == recognition.RELU6:
            return "relu6"
        labels = list(dict.fromkeys(map(label_of, self.nodes)))
        return labels[0] if len(self.nodes) == 1 else f"({', '.join(labels)})"

    def fuse(self) -> None:
        group = self.producer.group or Group(self.producer)
        group.post_ops += self.reshapes + self.nodes
        group.step_count += self.step_count
        group.operands.update(self.arrays)
        group.labels.append(self.label)
        group.claim([self.producer, *self.reshapes, *self.nodes])


def steps_at(node: Node) -> list[FusionStep]:
    """A step for each producer that `node` could fuse into: kernels first, then the one that runs last."""
    if node.group or not node.post_ops or views.is_retyping(node):
        return []
    if not node.output.is_activation or not node.output.ndim:
        return []
    known = _known_steps(node.graph)
    if node not in known:
        known.clear()
        known[node] = sorted(_steps_at(node), key=_host_priority, reverse=True)
    return known[node]


@once_per_sweep
def _known_steps(graph: Graph) -> dict[Node, list[FusionStep]]:
    """For the node that the sweep is at, since each fusion rule asks."""
    return {}


def _host_priority(step: FusionStep) -> tuple[bool, tuple[int, ...]]:
    return has_kernel(step.anchor), step.producer.position


def _steps_at(node: Node) -> Iterator[FusionStep]:
    for data in dict.fromkeys(recognition.data_inputs(node)):
        producer = data.producer
        reshapes: list[Node] = []
        while producer and not producer.group and views.is_reshape(producer):
            reshapes.insert(0, producer)
            producer = producer.inputs[0].producer
        if not (producer and data.is_activation and (producer.post_ops or producer.name in HOSTS_POST_OPS)):
            continue
        nodes = _closure(node, data) or [node]
        if len(nodes) == 1:
            nodes = recognition.with_other_bound(node, data)
        step = FusionStep(producer, reshapes, data, nodes)
        if data.shape == node.output.shape or step.anchor.name in ANCHORS:
            yield step


def _closure(first: Node, data: Value) -> list[Node] | None:
    """The nodes from `first` to the one where all paths from `data` meet, if they are all elementwise."""
    nodes: list[Node] = []
    waiting: list[tuple[tuple[int, ...], Node]] = []
    value = data
    while len(nodes) < _MAX_STEP_NODES:
        if value.is_output or len(value.users) > _MAX_STEP_NODES:
            return None
        for entry in {(user.position, user) for user in value.users}.difference(waiting):
            heapq.heappush(waiting, entry)
        node = heapq.heappop(waiting)[1]
        if not nodes and node is not first:
            return None
        if node.group or not node.post_ops or node.output.shape != data.shape:
            return None
        nodes.append(node)
        if not waiting:
            return nodes
        value = node.output
    return None
