"""The program that rules look at: a jaxpr's equations as nodes, linked to their operands and consumers."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fusion_rules.graph import constants, equations, nan_check, primitives
from jaxops.core.post_ops import PostOps
from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, JaxprEqn, SourceInfo, source_info_util

if TYPE_CHECKING:
    from fusion_rules.graph.placing import Placing
    from fusion_rules.graph.storage import Storage
    from jaxops.resizing.resampling import Resampling
    from layouts import Layout

Result = TypeVar("Result")


class Value:
    """An array in the program, as patterns and guards see it. It has contents only if it is constant.

    Attributes:
      producer: the `Node` that computes it, or None for an input or a closed-over array.
      users: the nodes that read it.
      is_output: whether the function or loop body that it is in returns it.
    """

    def __init__(self, aval: Any, producer: Node | None = None, data: Any = None) -> None:
        self.aval = aval
        self.producer = producer
        self.data = data  # the contents, where they are at hand
        # An earlier constant that is derived in the same way, or that this input of a body always receives
        self.twin: Value | None = None
        self.derivation: tuple[Value, int] | None = None  # of a derived constant: `source` and `source_size`
        self.users: dict[Node, None] = {}
        self.is_output = False
        self.is_constant = data is not None and constants.is_readable(data)
        self.is_literal = False  # a number in the program's text, as opposed to an array that it closes over
        self.is_activation = False
        self.replaced_by: Value | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its lengths, which may be symbolic under `jax.export`."""
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def constant(self) -> np.ndarray | None:
        """The contents, if they follow from literals and closed-over arrays alone, or else None."""
        return constants.contents(self) if self.is_constant else None

    @property
    def identity(self) -> Hashable:
        """Equal for constants that are sure to be."""
        if self.twin:
            return self.twin.identity
        return self if self.producer else constants.identity_of(self.data)

    @property
    def source(self) -> Value:
        """The largest closed-over array that a constant derives from."""
        return self.derivation[0] if self.derivation else self

    @property
    def source_size(self) -> int:
        """Its size, with those of any arrays that are joined to it."""
        return self.derivation[1] if self.derivation else self.size

    @property
    def current(self) -> Value:
        """This value, or the one that a rule has put in its place."""
        value = self
        while value.replaced_by:
            value = value.replaced_by
        return value

    @property
    def only_user(self) -> Node | None:
        """The one node that reads this value, or None. Being an output counts as being read."""
        return next(iter(self.users)) if len(self.users) == 1 and not self.is_output else None

    def __repr__(self) -> str:
        return f"{getattr(self.aval, 'dtype', 'token')}[{','.join(map(str, self.shape))}]"


class Node:
    """One op in the program, as patterns and guards see it. Nested jits have been spliced in.

    Attributes:
      name: as `op` takes it.
      inputs: a `Value` for each operand.
      outputs: a `Value` for each result.
      eqn: the jaxpr's equation.
    """

    def __init__(self, graph: Graph, eqn: JaxprEqn, inputs: list[Value], source_info: SourceInfo) -> None:
        self.graph, self.eqn, self.inputs, self.source_info = graph, eqn, inputs, source_info
        self.name = equations.name_of(eqn)
        self.is_pure = equations.is_pure(eqn)
        self.outputs = [Value(var.aval, self) for var in eqn.outvars]
        self.bodies: list[Graph] = []
        self.group: Group | None = None
        # What rules have decided, for emission to carry out
        self.layer: Any = None  # the `Reading` of a node that will run as a layer
        self.layout: Layout | None = None  # of the region that starts here
        self.left_to_xla = ""  # why an op of ours must do without its own kernel
        self.position: tuple[int, ...] = ()  # sorts in program order
        self.replaced_by: list[Node] | None = None  # empty once the node is removed
        graph.root.created.append(self)
        for value in inputs:
            value.users[self] = None
        is_constant = all(value.is_constant for value in inputs) and constants.can_compute(self)
        for value in self.outputs:
            value.is_constant = is_constant
        if is_constant:
            constants.note_derivation(self)

    @property
    def params(self) -> dict[str, Any]:
        """The equation's parameters, as `jax.make_jaxpr` prints them."""
        return self.eqn.params

    @property
    def output(self) -> Value:
        """The first result."""
        return self.outputs[0]

    @property
    def is_call(self) -> bool:
        """Whether the node holds a jaxpr, which was traced for its operands' types."""
        return "jaxpr" in self.params or "call_jaxpr" in self.params

    @property
    def resampling(self) -> Resampling:
        """Of a resize, with or without post-ops."""
        return self.params["op"].anchor.resampling if "op" in self.params else self.params["resampling"]

    @cached_property
    def post_ops(self) -> PostOps | None:
        """This node as elementwise steps, or None if it is not elementwise."""
        if not self.name.startswith("jaxops."):
            return equations.as_post_ops(self.eqn) if self.is_pure else None
        key = self.params["op"], *(value.aval for value in self.inputs)
        if key not in self.graph.flattened_ops:
            self.graph.flattened_ops[key] = equations.as_post_ops(self.eqn)
        return self.graph.flattened_ops[key]

    def rebind(self, *operands: Any, **changed_params: Any) -> Any:
        """In a replacement, applies this op to other arrays. Keywords replace entries of `params`."""
        params = self.eqn.primitive.get_bind_params({**self.params, **changed_params})
        results = self.eqn.primitive.bind(*operands, **params)
        if not self.eqn.primitive.multiple_results:
            return results
        return next(iter(results)) if len(self.outputs) == 1 else list(results)

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class Group:
    """An anchor and the nodes fused into it. Only the last node's result is read from outside."""

    anchor: Node
    post_ops: list[Node] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    operands: set[Value] = field(default_factory=set)
    step_count: int = 0
    loads: list[Node] = field(default_factory=list)  # that lead from `loaded` to the anchor's data
    loaded: Value | None = None
    operand_loads: list[Node] = field(default_factory=list)
    is_kernel: bool = False  # although its anchor is elementwise

    @property
    def last(self) -> Node:
        return self.post_ops[-1] if self.post_ops else self.anchor

    @property
    def nodes(self) -> list[Node]:
        return [*self.loads, *self.operand_loads, self.anchor, *self.post_ops]

    def claim(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.group = self


class Graph:
    """A jaxpr with its nested jits spliced in. Loops and the like keep their bodies as further graphs."""

    original: ClosedJaxpr  # that the graph was read from
    # Of the whole program, and set on the root only.
    placing: Placing
    layout: Layout | None = None  # that the user asked for
    storage: Storage | None = None

    def __init__(self, parent: Graph | None = None, *, keeps_jits: bool = False) -> None:
        self.keeps_jits = keeps_jits  # whether jits become bodies too
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.is_changed = False
        self.has_layers = False
        self.checked: list[Value] = []  # a NaN in one of these makes `original` run instead
        self.remembered: dict[Callable[..., Any], Any] = {}  # for `once_per_sweep`
        self.root: Graph = parent.root if parent else self
        self.network_flags: set[str] = parent.network_flags if parent else set()
        self.flattened_ops: dict[Any, PostOps | None] = {}  # Flattening an op of jaxops takes a trace.
        self.created: list[Node] = []  # on the root, every node that the program has had
        self.derivations: dict[Hashable, Node] = {}  # on the root, the first node to derive each constant
        self._outputs: list[Value] = []

    @property
    def outputs(self) -> list[Value]:
        self._outputs[:] = [value.current for value in self._outputs]
        return self._outputs

    @outputs.setter
    def outputs(self, values: list[Value]) -> None:
        self._outputs = values
        for value in values:
            value.is_output = True

    def sweep(self) -> Iterator[Node]:
        """Each node in program order, the nodes that replace one meanwhile included."""
        pending = self.live_nodes()[::-1]
        self.remembered.clear()
        for position, node in enumerate(self.nodes):
            node.position = (position,)
        while pending:
            node = pending.pop()
            if node.replaced_by is None:
                yield node
            pending.extend(reversed(node.replaced_by or ()))

    def live_nodes(self) -> list[Node]:
        pending, self.nodes = self.nodes[::-1], []
        while pending:
            node = pending.pop()
            if node.replaced_by is None:
                self.nodes.append(node)
            else:
                pending.extend(reversed(node.replaced_by))
        return list(self.nodes)

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph and of every body in it."""
        for node in self.live_nodes():
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def replace(self, old: Node, nodes: list[Node], results: Sequence[Value]) -> None:
        """Puts `nodes` in the place of `old`, whose consumers then read `results`."""
        for before, after in zip(old.outputs, results, strict=True):
            for user in before.users:
                user.inputs = [after if value is before else value for value in user.inputs]
            after.users.update(before.users)
            after.is_output |= before.is_output
            before.users, before.is_output, before.replaced_by = {}, False, after
        for index, node in enumerate(nodes):
            node.position = (*old.position, index)
            inherit_activation(node)
        old.replaced_by = nodes
        self.prune([*nodes, *_detach(old)])
        self.is_changed = True

    def prune(self, nodes: Iterable[Node]) -> None:
        """Removes those of `nodes` that nothing needs, and whatever only they needed."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            is_read = any(value.users or value.is_output for value in node.outputs)
            if node.replaced_by is None and node.is_pure and not is_read:
                node.replaced_by = []
                pending.extend(_detach(node))

    def evaluate(self, *args: Any) -> list[Any]:
        count, wanted = len(self.outputs), [*self.outputs, *(value.current for value in self.checked)]
        arrays = run_nodes(self.live_nodes(), dict(zip(self.inputs, args, strict=True)), wanted)
        if not self.checked:
            return arrays
        return nan_check.unless_nan(arrays[:count], arrays[count:], self.original, args)

    def discard(self) -> None:
        """Frees the folded weights now. Links run both ways, so they would wait for the garbage collector."""
        nodes, self.created = self.created, []
        values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
        for each in (*{node.graph for node in nodes}, *nodes, *values):
            vars(each).clear()


def once_per_sweep(function: Callable[[Graph], Result]) -> Callable[[Graph], Result]:
    """For a fact about a whole graph that patterns ask for at every node."""

    def remembering(graph: Graph) -> Result:
        if function not in graph.remembered:
            graph.remembered[function] = function(graph)
        return graph.remembered[function]

    return remembering


def inherit_activation(node: Node) -> None:
    """What an anchor computes, or anything computes from an activation, is one too."""
    derived = node.name in primitives.ANCHORS or any(value.is_activation for value in node.inputs)
    for value in node.outputs:
        value.is_activation = derived and not value.is_constant


def _run(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    """Binds the equation under the source line, name scope and settings that it was traced with."""
    names = source_info_util.current_name_stack() + node.source_info.name_stack
    with (
        source_info_util.user_context(node.source_info.traceback, name_stack=names),
        jax_compat.settings_of(node.eqn),
    ):
        results = node.rebind(*operands)
    return [results] if len(node.outputs) == 1 else results


def _detach(node: Node) -> list[Node]:
    """Stops `node` from counting as a consumer, and returns the producers that it read."""
    for value in node.inputs:
        value.users.pop(node, None)
    return [value.producer for value in node.inputs if value.producer]


def nodes_between(inputs: Iterable[Value], result: Value) -> list[Node]:
    """Those that compute `result` from `inputs`, in an order that they can run in."""
    known, nodes, pending = set(inputs), [], [result]
    while pending:
        node = None if pending[-1] in known else pending[-1].producer
        missing = [value for value in node.inputs if value not in known] if node else []
        pending += missing
        if not missing:
            known.update([pending.pop(), *(node.outputs if node else ())])
            nodes += [node] if node else []
    return nodes


def run_nodes(nodes: Sequence[Node], arrays: dict[Value, Any], results: Sequence[Value]) -> list[Any]:
    """Binds `nodes` in order. `arrays` holds the values that they read from elsewhere, and is consumed."""
    last_reader = {value: node for node in nodes for value in node.inputs} | dict.fromkeys(results)

    def read(value: Value) -> Any:
        return arrays.get(value, value.data)

    for node in nodes:
        arrays.update(zip(node.outputs, _run(node, list(map(read, node.inputs))), strict=True))
        for value in node.inputs:
            if last_reader[value] is node:
                arrays.pop(value, None)  # frees the memory in an eager run
    return list(map(read, results))
