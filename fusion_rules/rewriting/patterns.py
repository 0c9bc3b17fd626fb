"""Patterns, which decide where a rule is considered."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import COMMUTATIVE, REDUCTIONS
from fusion_rules.graph.views import uniform_value
from fusion_rules.rewriting.places import Place, Placed
from jaxops.core import arguments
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


# Yields the matches that compute a value. The place is None outside `through_views`.
Fit = Callable[[Value, Place | None], Iterator[Match]]


@dataclass(frozen=True)
class Pattern:
    """Where a rule is considered. Make one with `op` or `pattern`.

    Attributes:
      names: those of the nodes to try, or empty for every node.
      find: takes such a node and yields the matches that include it, best first.
    """

    names: frozenset[str]
    find: Callable[[Node], Iterable[Match]]
    _fit: Fit | None = field(default=None, repr=False)

    def where(self, test: Callable[..., Any]) -> Pattern:
        """Only the matches that pass `test`, which takes captures by name. Reports leave the others out."""
        return self._refined(test, lambda passes: {} if passes else None)

    def deriving(self, derive: Callable[..., dict[str, Any] | None]) -> Pattern:
        """With more captures. `derive` takes captures by name, and returns a dict, or None for no match."""
        return self._refined(derive, lambda more: more)

    def _refined(self, function: Callable[..., Any], as_captures: Callable[[Any], Any]) -> Pattern:
        if not callable(function):
            raise TypeError(f"{function!r} is not callable; pass a function that takes captures by name")
        signature = inspect.signature(function)

        def refine(matches: Iterable[Match]) -> Iterator[Match]:
            for nodes, captures in matches:
                more = as_captures(function(**wanted_captures(signature, _unplaced(captures), "a condition")))
                if not isinstance(more, dict | None):
                    raise TypeError(f"the function of deriving returned {more!r}; return a dict or None")
                if more is not None:
                    yield Match(nodes, captures | more)

        return Pattern(
            self.names,
            lambda node: refine(self.find(node)),
            lambda value, place: refine(_fit_here(self, value, place)),
        )


Part = Pattern | str | float  # what may stand for an operand


def pattern(*names: str) -> Callable[[Callable[[Node], Iterable[Match]]], Pattern]:
    """A decorator that makes a `Pattern`, for a search that `op` cannot describe.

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


def op(
    name: str | Iterable[str],
    /,
    *operands: Part,
    node: str | None = None,
    params: Mapping[str, Any] | None = None,
) -> Pattern:
    """The pattern of one op, such as `op("log", op("exp", "x"))`.

    Args:
      name: what `jax.make_jaxpr` prints: a primitive, such as "mul", or the `name=` of an elementwise
        function of JAX, such as "relu". An elementwise op of jaxops is "jaxops.add" and so on.
        A tuple of names matches any of them.
      operands: for each, another pattern, a name under which to capture it, or a number that must fill it.
        A name that is used twice must be the same value. Operands of commutative ops match in either order.
        A last name such as "*others" captures the remaining operands as a list.
      node: a name under which to capture the op itself, for its `params` and `rebind`.
      params: parameters that the op must have, such as `{"y": 2}` for "integer_pow".
    """
    names = [name] if isinstance(name, str) or not isinstance(name, Iterable) else list(name)
    if not names or not all(isinstance(each, str) for each in names):
        raise TypeError(f"name={name!r} must be a string or several; pass the op's name as a jaxpr prints it")
    if not isinstance(params, Mapping | None):
        raise TypeError(f"params={params!r} must be a dict; put any other condition in .where()")
    _check_operands(name, operands)
    last = operands[-1] if operands else None
    rest = last[1:] if isinstance(last, str) and last.startswith("*") else None
    fixed = operands[:-1] if rest else operands

    def find(root: Node, place: Place | None = None) -> Iterator[Match]:
        has_operands = len(root.inputs) >= len(fixed) if rest else len(root.inputs) == len(fixed)
        if root.name not in names or not has_operands or (place and not place.admits(root)):
            return
        if params and any(root.params.get(key) != wanted for key, wanted in params.items()):
            return
        for inputs in [root.inputs, root.inputs[::-1]] if root.name in COMMUTATIVE else [root.inputs]:
            captures: dict[str, Any] = {node: root} if node else {}
            places = [place and place.of_operand(root, value) for value in inputs]
            if rest:
                captures[rest] = list(map(_capture, inputs, places))[len(fixed) :]
            yield from _fit_all(list(zip(fixed, inputs, places, strict=False)), Match([root], captures))

    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        if value.producer and len(value.producer.outputs) == 1:
            yield from find(value.producer, place)

    return Pattern(frozenset(names), find, fit)


def either(*choices: Part) -> Pattern:
    """Any of these patterns, names or numbers, the first preferred."""
    if not choices:
        raise TypeError("either got no choices; pass the patterns to choose from")
    _check_operands("either", choices)

    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        for choice in choices:
            yield from _fit_here(choice, value, place)

    names = [each.names for each in choices if isinstance(each, Pattern)]
    return _from_fit(frozenset().union(*names) if all(names) else (), fit)


def maybe(name: str | Iterable[str], operand: Part, /, *others: Part) -> Pattern:
    """`op(name, operand, *others)`, or else `operand` alone. Give defaults to what only `others` capture."""
    return either(op(name, operand, *others), operand)


def constant(name: str) -> Pattern:
    """An operand whose contents are known at trace time, captured as a NumPy array."""
    _check_name("constant", name)

    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        if value.is_constant:
            yield Match([], {name: place.capture(value).operand.constant if place else value.constant})

    return _from_fit((), fit)


def recognised(name: str, recognise: Callable[[Value], Any]) -> Pattern:
    """A value for which `recognise` gives something other than None, which is captured under `name`.

    If that has an attribute `nodes`, they are part of the match.
    """
    _check_name("recognised", name)
    if not callable(recognise):
        raise TypeError(f"recognise={recognise!r} is not callable; pass a function of a Value")

    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        if (not place or place.is_as_written(value)) and (found := recognise(value)) is not None:
            yield Match(getattr(found, "nodes", []), {name: found})

    return _from_fit((), fit)


def through_views(inner: Pattern) -> Pattern:
    """`inner`, with any views between its ops: broadcasts, changes of unit axes, and casts to wider floats.

    The replacement gets each array in the rank of the elementwise expression that reads it, so that it
    broadcasts as it did there. A name that is used twice must be the same data along the same axes.
    """
    if not isinstance(inner, Pattern):
        raise TypeError(f"inner={inner!r} is not a pattern; make one with op()")

    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        for nodes, captures in _fit(inner, value, place or Place.of_result(value)):
            yield Match(nodes, captures if place else _unplaced(captures))

    return _from_fit(inner.names, fit)


def reduced(kind: str, operand: Part, /, *, axes: str = "axes") -> Pattern:
    """Inside `through_views`, a reduction that broadcasts back along the axes it reduced, as with `keepdims`.

    Args:
      kind: "sum", "mean", "max" or "min".
      operand: what is reduced.
      axes: a name under which to capture the axes. Reductions that share it must reduce the same axes.
    """
    kind = arguments.choice("kind", kind, ("mean", *REDUCTIONS.values()))
    _check_operands("reduced", [operand])
    _check_name("reduced", axes)

    if kind == "mean":
        return _mean(reduced("sum", operand, axes=axes), axes)

    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        node, inside = value.producer, _inside_views(place)
        if node and REDUCTIONS.get(node.name) == kind and (whole := inside.of_reduced(node)):
            gone = tuple(axis for axis in whole.axes.values() if axis not in inside.axes.values())
            yield from _fit_all([(operand, node.inputs[0], whole)], Match([node], {axes: gone}))

    return _from_fit((), fit)


def _mean(total: Pattern, axes: str) -> Pattern:
    def fit(value: Value, place: Place | None) -> Iterator[Match]:
        node, inside = value.producer, _inside_views(place)
        if node and node.name == "div" and is_float(value.dtype):
            dividend, divisor = node.inputs
            for nodes, captures in _fit(total, dividend, inside.of_operand(node, dividend)):
                if uniform_value(divisor) == math.prod(inside.frame[axis] for axis in captures[axes]):
                    yield Match([*nodes, node], captures)

    return _from_fit((), fit)


def _inside_views(place: Place | None) -> Place:
    if place is None:
        raise TypeError("reduced(...) is outside through_views(...); put that around the whole pattern")
    return place


def wanted_captures(signature: inspect.Signature, captures: Mapping[str, Any], who: str) -> dict[str, Any]:
    """The captures that a function has parameters for."""
    for name, parameter in signature.parameters.items():
        if name not in captures and parameter.default is parameter.empty:
            raise TypeError(
                f"{who} takes {name!r}, but its pattern captures only {sorted(captures)}; "
                "name each parameter after a capture"
            )
    return {name: captures[name] for name in signature.parameters if name in captures}


def _check_operands(owner: Any, operands: Sequence[Any]) -> None:
    for operand in operands:
        if not isinstance(operand, Pattern | str | int | float):
            raise TypeError(f"the operand {operand!r} of {owner!r} must be a pattern, a name or a number")


def _check_name(owner: str, name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{owner} got {name!r} as the name of a capture; pass a string")


def _from_fit(names: Iterable[str], fit: Fit) -> Pattern:
    def find(root: Node) -> Iterator[Match]:
        # A bare name or a number matches any value, but leaves no op to replace.
        return (match for match in fit(root.output, None) if match.nodes)

    return Pattern(frozenset(names), find, fit)


def _fit_all(operands: Sequence[tuple[Part, Value, Place | None]], found: Match) -> Iterator[Match]:
    if not operands:
        yield found
        return
    for nodes, captures in _fit(*operands[-1]):
        if all(_is_same(found.captures.get(name, each), each) for name, each in captures.items()):
            joined = Match(list(dict.fromkeys([*nodes, *found.nodes])), captures | found.captures)
            yield from _fit_all(operands[:-1], joined)


def _fit(operand: Part, value: Value, place: Place | None) -> Iterator[Match]:
    """The matches at `value`, or behind the views that lead to it."""
    if place is None:
        yield from _fit_here(operand, value, None)
        return
    for views, source, inner in place.behind(value):
        for nodes, captures in _fit_here(operand, source, inner):
            if nodes or not views:  # An array is captured as its reader has it.
                yield Match([*nodes, *views], captures)


def _fit_here(operand: Part, value: Value, place: Place | None) -> Iterator[Match]:
    if isinstance(operand, str):
        yield Match([], {operand: _capture(value, place)})
    elif not isinstance(operand, Pattern):
        if (number := uniform_value(value)) is not None and number == _rounded(operand, value.dtype):
            yield Match([], {})
    elif operand._fit:
        yield from operand._fit(value, place)
    elif (node := value.producer) and len(node.outputs) == 1:
        is_named = not operand.names or node.name in operand.names
        if is_named and (not place or place.is_as_written(value)):
            yield from operand.find(node)


def _capture(value: Value, place: Place | None) -> Value | Placed:
    return place.capture(value) if place else value


def _unplaced(captures: dict[str, Any]) -> dict[str, Any]:
    def plain(each: Any) -> Any:
        if type(each) is list:
            return list(map(plain, each))
        return each.operand if isinstance(each, Placed) else each

    return {name: plain(each) for name, each in captures.items()}


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return first is second or (type(first) in (Placed, tuple) and first == second)


def _rounded(number: float, dtype: np.dtype) -> float:
    """A program's 0.1 is the nearest number of its own dtype."""
    with np.errstate(over="ignore"):
        return float(np.asarray(number, dtype)) if is_float(dtype) else number
