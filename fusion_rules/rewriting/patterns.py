"""Patterns, which decide where a rule is considered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import COMMUTATIVE
from fusion_rules.graph.views import uniform_value
from jaxops.core.casting import is_float


class Match(NamedTuple):
    """One place where a pattern fits.

    Attributes:
      nodes: the ops to replace, in program order. The replacement gives the results of the last.
      captures: what guards and the replacement may ask for by name. In the replacement each `Value` is an
        array, also inside a list, tuple or dict.
    """

    nodes: Sequence[Node]
    captures: dict[str, Any]


@dataclass(frozen=True)
class Pattern:
    """Where a rule is considered. Make one with `op` or `pattern`.

    Attributes:
      names: those of the nodes to try, or empty for every node.
      find: takes such a node and yields the matches that include it, best first.
    """

    names: frozenset[str]
    find: Callable[[Node], Iterable[Match]]


def pattern(*names: str) -> Callable[[Callable[[Node], Iterable[Match]]], Pattern]:
    """A decorator that makes a `Pattern`, for what `op` cannot say.

    >>> @pattern("transpose")
    ... def of_a_matrix(node):
    ...     if node.output.ndim == 2:
    ...         yield Match([node], {"x": node.inputs[0]})

    Args:
      names: the generator gets each `Node` with one of these names, or every node if there are none.
        It yields each `Match` that includes the node, best first.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'pattern takes the names of ops, got {names!r}; write @pattern("mul") or @pattern()')
    return lambda find: Pattern(frozenset(names), find)


def op(name: str, /, *operands: Pattern | str | float, node: str | None = None) -> Pattern:
    """The pattern of one op, such as `op("log", op("exp", "x"))`.

    Args:
      name: what `jax.make_jaxpr` prints: a primitive, such as "mul", or the `name=` of an elementwise
        function of JAX, such as "relu". An elementwise op of jaxops is "jaxops.add" and so on.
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
            for inputs in [root.inputs, root.inputs[::-1]] if name in COMMUTATIVE else [root.inputs]:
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
    elif (number := uniform_value(value)) is not None and number == _rounded(operand, value.dtype):
        yield Match([], {})


def _rounded(number: float, dtype: np.dtype) -> float:
    """A program's 0.1 is the nearest number of its own dtype."""
    with np.errstate(over="ignore"):
        return float(np.asarray(number, dtype)) if is_float(dtype) else number
