"""Lists a graph's passes over activations, with a fused group as one, and then what each was emitted as."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusion_rules.fusing.kernels import later_pass
from fusion_rules.graph import views
from fusion_rules.graph.bodies import bodies_of
from fusion_rules.graph.equations import name_of, within
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.primitives import UNCOUNTED
from fusion_rules.graph.sources import label_of, source_of
from fusion_rules.report.picture import KERNEL, PLAIN, ReportedOp
from fusion_rules.rewriting.engine import Record
from jaxops.runtime.op import NOT_NEEDED, op_of
from layouts.jax_compat import JaxprEqn


def is_counted(node: Node) -> bool:
    """Whether the node passes over activations."""
    if node.bodies or node.name in UNCOUNTED or views.is_reshape(node):
        return False
    if node.post_ops and not node.post_ops.steps and not node.name.startswith("jaxops."):
        return False  # It changes only how JAX types or differentiates a value.
    return any(value.is_activation and value.ndim for value in (*node.inputs, *node.outputs))


@dataclass(eq=False)
class _Entry:
    op: ReportedOp
    nodes: Sequence[Node]
    inputs: list["_Entry"]
    is_shown: bool = True  # Others are shown only if they run a kernel.
    note: str = ""


class Outline:
    """Made before a graph is emitted, while its groups still stand. `ops` is for afterwards."""

    def __init__(self, graph: Graph, records: Sequence[Record]) -> None:
        self._placing = graph.placing
        self._entries: list[_Entry] = []
        self._origins: dict[Value, list[_Entry]] = {}  # the ops that each value comes from
        self._refusals: dict[Node, list[str]] = {}
        for rule, node, guard, reason in records:
            while node.replaced_by:
                node = node.replaced_by[-1]
            if guard:
                self._refusals.setdefault(node, []).append(f"{rule}: {reason}")
        for value in graph.inputs:
            if value.is_activation:
                op = ReportedOp(("input",), repr(value), "", "", (), (), False)
                self._entries.append(_Entry(op, [], []))
                self._origins[value] = self._entries[-1:]
        self._visit(graph)

    def ops(self) -> tuple[ReportedOp, ...]:
        ops: list[ReportedOp] = []
        places: dict[_Entry, int] = {}
        for entry in self._entries:
            op = replace(entry.op, inputs=tuple(sorted(places[each] for each in entry.inputs)))
            runs = [(eqn, self._placing.why_definition(eqn)) for eqn in _emitted(entry.nodes)]
            # A region's reorders are emitted along with a layer, but they are ops of their own.
            own = [run for run in runs if (name_of(run[0]) == "reorder") == (op.labels[0] == "reorder")]
            main = min(own, key=lambda run: run[1] is not None, default=None)
            if main:
                op = replace(op, runs_as=_runs_as(main[1], entry))
            if entry.is_shown or op.runs_as.startswith(KERNEL):
                places[entry] = len(ops)
                ops.append(op)
            for eqn, _ in (run for run in runs if run is not main and run[1] is None):
                result = repr(Value(eqn.outvars[0].aval))
                ops.append(ReportedOp((name_of(eqn),), result, KERNEL, op.source, op.inputs, (), False))
        return tuple(ops)

    def _origins_of(self, values: Iterable[Value]) -> list[_Entry]:
        return list(dict.fromkeys(entry for value in values for entry in self._origins.get(value, ())))

    def _visit(self, graph: Graph) -> None:
        for node in graph.live_nodes():
            if node.bodies:
                self._visit_bodies(node)
            elif not node.group:
                self._add(node, [node])
            elif node is node.group.last:
                self._add(node.group.anchor, node.group.nodes)

    def _visit_bodies(self, node: Node) -> None:
        for graph, body in zip(node.bodies, bodies_of(node.eqn), strict=True):
            for value, index in zip(graph.inputs, body.operands, strict=True):
                self._origins[value] = self._origins_of([node.inputs[index]])
            self._visit(graph)
        origins = self._origins_of(value for graph in node.bodies for value in graph.outputs)
        self._origins.update(dict.fromkeys(node.outputs, origins))

    def _add(self, anchor: Node, nodes: Sequence[Node]) -> None:
        origins = self._origins_of(value for node in nodes for value in node.inputs)
        refusals = tuple(refusal for node in nodes for refusal in self._refusals.get(node, ()))
        counts, results = any(map(is_counted, nodes)), nodes[-1].outputs
        labels = (label_of(anchor), *(anchor.group.labels if anchor.group else ()))
        op = ReportedOp(labels, ", ".join(map(repr, results)), PLAIN, source_of(anchor), (), refusals, counts)
        is_reorder = anchor.name == "reorder" and anchor.output.is_activation
        entry = _Entry(op, nodes, origins, is_shown=bool(counts or refusals or is_reorder))
        if anchor.group and (reader := later_pass(anchor.group)):
            entry.note = f"; XLA applies its post-ops in the {label_of(reader)} after it"
        self._entries.append(entry)
        self._origins.update(dict.fromkeys(results, [entry] if entry.is_shown else origins))


def _emitted(nodes: Iterable[Node]) -> Iterator[JaxprEqn]:
    """The equations of ours that these nodes have become."""
    for node in nodes:
        if node.replaced_by is None:
            yield from filter(op_of, within(node.eqn))
        else:
            yield from _emitted(node.replaced_by)


def _runs_as(reason: str | None, entry: _Entry) -> str:
    if reason is None:
        return KERNEL + entry.note
    reason = next(filter(None, (node.left_to_xla for node in entry.nodes)), reason)
    return PLAIN if reason == NOT_NEEDED else f"{PLAIN}, since {reason}"
