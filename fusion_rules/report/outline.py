"""Lists a graph's passes over activations, with a fused group as one."""

from collections.abc import Iterable, Sequence

from fusion_rules.fusing.target import Target
from fusion_rules.graph import views
from fusion_rules.graph.bodies import bodies_of
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.sources import label_of, source_of
from fusion_rules.report.picture import Op
from fusion_rules.rewriting.engine import Record

_UNCOUNTED = frozenset({"reorder", "broadcast_in_dim", "device_put", "sharding_constraint", "reshard"})


def is_counted(node: Node) -> bool:
    """Whether the node passes over activations."""
    if node.bodies or node.name in _UNCOUNTED or views.is_reshape(node):
        return False
    if node.post_ops and not node.post_ops.steps and not node.name.startswith("jaxops."):
        return False  # It changes only how JAX types or differentiates a value.
    return any(value.is_activation and value.ndim for value in (*node.inputs, *node.outputs))


class Outline:
    def __init__(self, graph: Graph, records: Sequence[Record], target: Target) -> None:
        self.ops: list[Op] = []
        self._target = target
        self._origins: dict[Value, tuple[int, ...]] = {}  # the ops that each value comes from
        self._refusals: dict[Node, list[str]] = {}
        for rule, node, guard, reason in records:
            while node.replaced_by:
                node = node.replaced_by[-1]
            if guard:
                self._refusals.setdefault(node, []).append(f"{rule}: {reason}")
        for value in graph.inputs:
            if value.is_activation:
                self._origins[value] = (len(self.ops),)
                self.ops.append(Op(("input",), repr(value), "", "", (), (), is_counted=False))
        self._visit(graph)

    def _origins_of(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(sorted({index for value in values for index in self._origins.get(value, ())}))

    def _visit(self, graph: Graph) -> None:
        for node in graph.live_nodes():
            if node.bodies:
                self._visit_bodies(node)
            elif not node.group:
                self._add([node])
            elif node is node.group.last:
                self._add([node.group.anchor, *node.group.post_ops])

    def _visit_bodies(self, node: Node) -> None:
        for graph, body in zip(node.bodies, bodies_of(node.eqn), strict=True):
            for value, index in zip(graph.inputs, body.operands, strict=True):
                self._origins[value] = self._origins_of([node.inputs[index]])
            self._visit(graph)
        origins = self._origins_of(value for graph in node.bodies for value in graph.outputs)
        self._origins.update(dict.fromkeys(node.outputs, origins))

    def _add(self, nodes: Sequence[Node]) -> None:
        first, last = nodes[0], nodes[-1]
        origins = self._origins_of(value for node in nodes for value in node.inputs)
        refusals = tuple(refusal for node in nodes for refusal in self._refusals.get(node, ()))
        counts = any(map(is_counted, nodes))
        if counts or refusals or (first.name == "reorder" and first.output.is_activation):
            labels = (label_of(first), *(first.group.labels if first.group else ()))
            result, runs_as = ", ".join(map(repr, last.outputs)), self._target.runs_as(first)
            self.ops.append(Op(labels, result, runs_as, source_of(first), origins, refusals, counts))
            origins = (len(self.ops) - 1,)
        self._origins.update(dict.fromkeys(last.outputs, origins))
