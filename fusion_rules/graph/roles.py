"""Tells a program's activations from its weights, which may be arguments too.

An input is an activation if it reaches an output other than as a kernel, a matrix or a broadcast operand.
This decides what a report counts, and which side of a matmul takes a scale. No result depends on it.
"""

from fusion_rules.graph.bodies import bodies_of
from fusion_rules.graph.graph import Graph, Node, Value, inherit_activation
from fusion_rules.graph.primitives import ANCHORS
from fusion_rules.graph.shapes import long_axes
from fusion_rules.graph.views import is_broadcast


def mark_activations(graph: Graph) -> None:
    nodes = graph.live_nodes()
    computed: set[Value] = set()  # values that an anchor has had a part in
    for node in nodes:
        if node.name in ANCHORS or node.bodies or not computed.isdisjoint(node.inputs):
            computed.update(node.outputs)
    data = set(graph.outputs)
    for node in reversed(nodes):
        if not node.is_pure or not data.isdisjoint(node.outputs):
            data.update(_data_operands(node, computed))
    for value in graph.inputs:
        value.is_activation = value in data and not value.is_constant
    for node in nodes:
        inherit_activation(node)


def _data_operands(node: Node, computed: set[Value]) -> list[Value]:
    if node.bodies:
        return [
            node.inputs[index]
            for graph, body in zip(node.bodies, bodies_of(node.eqn), strict=True)
            for value, index in zip(graph.inputs, body.operands, strict=True)
            if value.is_activation
        ]
    if node.name == "conv_general_dilated":
        return node.inputs[:1]
    if node.name == "dot_general":
        # Of two inputs, the matrix is the weights: on the right in `x @ w`, and on the left in `w @ x`.
        left, right = node.inputs
        is_left_weights = left.is_constant or (left.ndim == 2 and right.ndim != 2 and not right.is_constant)
        return [value for value in node.inputs if value in computed] or [right if is_left_weights else left]
    if node.post_ops:
        full = [value for value in node.inputs if value.shape == node.output.shape]
        if not computed.isdisjoint(full):
            # With a batch of 1, a bias is as large as the data.
            full = [value for value in full if value in computed or len(long_axes(value.shape)) > 1]
        return [value for value in full if not is_broadcast(value)] or full or node.inputs
    return node.inputs
