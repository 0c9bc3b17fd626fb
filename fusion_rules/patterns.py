"""Patterns, which decide where a rule is considered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusion_rules.graph import Node, Value
from fusion_rules.views import uniform_value

_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne"})


class Match(NamedTuple):
    """Nodes, of which the last gives the result, and what guards and the replacement may ask for."""

    nodes: Sequence[Node]
    captures: dict[str, Any]


@dataclass(frozen=True)
class Pattern:
    """`find(node)` yields the matches that include `node`, best first. No `names` stands for every node."""

    names: frozenset[str]
    find: Callable[[Node], Iterable[Match]]


def pattern(*names: str) -> Callable[[Callable[[Node], Iterable[Match]]], Pattern]:
    """Makes a pattern from a generator of matches, which is run on each node with one of these names."""
    return lambda find: Pattern(frozenset(names), find)


def op(name: str, /, *operands: Pattern | str | float, node: str | None = None) -> Pattern:
    """The pattern of one op, such as `op("log", op("exp", "x"))`.

    Args:
      name: a primitive's name as a jaxpr prints it, or that of an elementwise function of JAX, like "relu".
      operands: for each, another pattern, a name under which to capture it, or a number that must fill it.
        A name that is used twice must be the same value. Operands of commutative ops match in either order.
      node: a name under which to capture the op itself, for its `params` and `rebind`.
    """
    if not isinstance(name, str):
        raise TypeError(f"name={name!r} must be a string; pass the op's name as a jaxpr prints it")
    for operand in operands:
        if not isinstance(operand, Pattern | str | int | float):
            raise TypeError(f"the operand {operand!r} of {name!r} must be a pattern, a name or a number")

    def find(root: Node) -> Iterator[Match]:
        if root.name == name and len(root.inputs) == len(operands):
            for inputs in [root.inputs, root.inputs[::-1]] if name in _COMMUTATIVE else [root.inputs]:
                yield from _match_all(operands, inputs, Match([root], {node: root} if node else {}))

    return Pattern(frozenset({name}), find)


def _match_all(operands: Sequence[Any], values: Sequence[Value], found: Match) -> Iterator[Match]:
    if not operands:
        yield found
        return
    for nodes, captures in _match_one(operands[-1], values[-1]):
        if all(found.captures.get(key, value) is value for key, value in captures.items()):
            joined = Match([*nodes, *found.nodes], found.captures | captures)
            yield from _match_all(operands[:-1], values[:-1], joined)


def _match_one(operand: Any, value: Value) -> Iterator[Match]:
    if isinstance(operand, str):
        yield Match([], {operand: value})
    elif isinstance(operand, Pattern):
        node = value.producer
        if node and len(node.outputs) == 1 and (not operand.names or node.name in operand.names):
            yield from operand.find(node)
    elif uniform_value(value) == operand:
        yield Match([], {})
