"""Proves that a value is finite, by following intervals from integers and constants."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusion_rules.graph.graph import Graph, Node, Value, once_per_sweep
from fusion_rules.graph.primitives import KEEPS_RANGE
from jaxops.core.casting import is_float, is_integer
from jaxops.core.post_ops import Step

# The least and the greatest element. None stands for a value that may be infinite or NaN.
Interval = tuple[float, float] | None

_MAX_DEPTH = 48
_SUMS = ("reduce_sum", "reduce_window_sum")
# Each takes its extremes at the ends of its operands' intervals.
_MONOTONE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "convert_element_type": np.positive,
}
_BOUNDED = ("erf", "logistic", "tanh")


def interval_of(value: Value, depth: int = _MAX_DEPTH) -> Interval:
    if not is_float(value.dtype):
        return _of_dtype(value.dtype)
    if (contents := value.constant) is not None:
        return _of_numbers(contents, value.dtype)
    node = value.producer
    if node is None or not depth:
        return None
    known = _known_intervals(node.graph)
    if node not in known:
        known[node] = _of_node(node, lambda operand: interval_of(operand, depth - 1))
    return known[node]


@once_per_sweep
def _known_intervals(graph: Graph) -> dict[Node, Interval]:
    return {}


def _of_node(node: Node, of: Callable[[Value], Interval]) -> Interval:
    if node.name == "jaxops.fake_quantize":
        data, *ranges = node.inputs[:5]
        has_no_nan = data in node.graph.checked or of(data)
        return _hull(map(of, ranges)) if has_no_nan else None
    if node.post_ops:
        inputs = list(map(of, node.inputs))
        return node.post_ops.interpret(inputs, lambda each: _of_numbers(each.value, each.dtype), _of_step)
    if node.name in KEEPS_RANGE:
        return _hull(map(of, node.inputs))
    if node.name in _SUMS and isinstance(count := node.inputs[0].size, int) and (terms := of(node.inputs[0])):
        return _of_numbers([0, *np.multiply(terms, count)], node.output.dtype)
    return None


def _of_step(step: Step, *operands: Any) -> Interval:
    name = step.primitive.name
    if not is_float(step.dtype):
        return _of_dtype(step.dtype)
    if None in operands or (name == "div" and operands[1][0] <= 0 <= operands[1][1]):
        return None
    if name in ("select_n", "clamp"):
        return _hull(operands)
    if name in _BOUNDED:
        return -1, 1
    with np.errstate(over="ignore"):
        if name == "integer_pow" and (power := dict(step.params)["y"]) > 0:
            return _of_numbers([0, *np.power(operands[0], power)], step.dtype)
        return _of_numbers(_MONOTONE[name](*np.ix_(*operands)), step.dtype) if name in _MONOTONE else None


def _of_dtype(dtype: np.dtype) -> Interval:
    if is_integer(dtype):
        return float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max)
    return (0, 1) if dtype == np.bool_ else None


def _of_numbers(numbers: Any, dtype: np.dtype) -> Interval:
    """With room for the roundings that exact arithmetic leaves out."""
    if not is_float(dtype):
        return _of_dtype(dtype)
    wide = np.asarray(numbers, np.float64)
    fits = wide.size and abs(wide).max() < float(jnp.finfo(dtype).max) / 2
    return (float(wide.min()), float(wide.max())) if fits else None


def _hull(intervals: Iterable[Any]) -> Interval:
    listed = list(intervals)
    return None if None in listed else (min(low for low, _ in listed), max(high for _, high in listed))
