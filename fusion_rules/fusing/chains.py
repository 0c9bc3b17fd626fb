"""Turns a run of elementwise nodes into the loads or post-ops of a fused op."""

from collections.abc import Sequence

from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from jaxops.core.post_ops import Argument, Constant, PostOps, Step
from jaxops.runtime.fused import why_not_post_op


class Chain:
    """`nodes` lead from `start` to the result. Those that are not elementwise only move axes.

    `inner` nodes compute an operand as it is loaded. So do a few ops on a broadcast, to save storing it.
    """

    def __init__(self, start: Value, nodes: Sequence[Node], inner: Sequence[Node] = ()) -> None:
        self._start, self._inner = start, inner
        self._nodes: dict[Node, list[Value]] = {}  # with their inputs of now, since emission rewires them
        self.readers: dict[Value, Node] = {}  # for each operand, the first of `nodes` that needs it
        for node in nodes:
            self._add(node, reader=node)

    def _add(self, node: Node, reader: Node) -> None:
        for value in node.inputs:
            source = value.producer
            if value is self._start or source in self._nodes or value.is_literal:
                continue
            if source and (source in self._inner or _follows_broadcast(value)):
                self._add(source, reader)
            else:
                self.readers.setdefault(value, reader)
        self._nodes[node] = list(node.inputs)

    @property
    def has_own_derivatives(self) -> bool:
        """Whether those of `post_ops` are the nodes' own, and not a custom rule or a stopped gradient."""
        return all(node.post_ops and [node.name] == node.post_ops.names for node in self._nodes)

    def post_ops(self, first: PostOps | None = None) -> PostOps:
        """Its inputs are the start and then the operands. If `first` gives the start, it goes before."""
        first = first or PostOps((self._start.dtype,))
        dtypes, steps = (*first.input_dtypes, *(each.dtype for each in self.readers)), list[Step]()

        def append(step: Step, *operands: Argument) -> Argument:
            steps.append(step._replace(arguments=operands))
            return len(dtypes) + len(steps) - 1

        result = first.interpret(range(len(first.input_dtypes)), lambda each: each, append)
        numbered = enumerate(self.readers, len(first.input_dtypes))
        arguments: dict[Value, Argument] = {value: number for number, value in numbered}
        arguments[self._start] = result
        for node, values in self._nodes.items():
            operands = [Constant.of(x.data, x.dtype) if x.is_literal else arguments[x] for x in values]
            result = (
                node.post_ops.interpret(operands, lambda each: each, append) if node.post_ops else operands[0]
            )
            arguments[node.output] = result
        return PostOps(dtypes, tuple(steps), result)


def _follows_broadcast(value: Value) -> bool:
    for node in views.elementwise_sources(value):
        # Another reader would get XLA's rounding, and this one the kernel's.
        if not node.output.only_user or node.post_ops is None or why_not_post_op(node.post_ops):
            return False
        if any(map(views.is_broadcast, node.inputs)):
            return True
    return False
