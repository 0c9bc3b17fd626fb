"""Recognises ops by what they compute, whether they were written with jaxops or in ordinary JAX."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import ONE_SIDED_CLAMPS
from jaxops.core.casting import is_float
from jaxops.core.post_ops import Step
from jaxops.elementwise.activations import Activation
from jaxops.elementwise.op import Elementwise

_AFFINE = {
    **{name: name for name in ("add", "sub", "mul", "div")},
    **{"jaxops.add": "add", "jaxops.subtract": "sub", "jaxops.multiply": "mul", "jaxops.divide": "div"},
}
_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
AFFINE_NAMES = frozenset(_AFFINE)


def jaxops_op(node: Node) -> Elementwise | None:
    op = node.params.get("op")
    return op if isinstance(op, Elementwise) else None


def is_plain(node: Node) -> bool:
    """Whether the node knows nothing of quantization or layouts."""
    op = jaxops_op(node)
    return op is None or not (any(op.input_params) or op.output_params or op.layout)


def data_inputs(node: Node) -> list[Value]:
    """The operands as the user gave them, without quantization parameters and lane masks."""
    op = jaxops_op(node)
    return node.inputs[: len(op.input_params)] if op else node.inputs


class Affine(NamedTuple):
    """`data + operand`, `data - operand`, `data * operand` or `data / operand`, all of one float dtype."""

    kind: str
    operand: views.Operand

    @property
    def scales(self) -> bool:
        return self.kind in ("mul", "div")

    @property
    def constant(self) -> np.ndarray | None:
        """The factor of a product or quotient, or what a sum or difference subtracts."""
        constant = self.operand.constant
        if constant is None or self.kind in ("mul", "sub"):
            return constant
        with np.errstate(divide="ignore"):
            return 1 / constant.astype(np.float64) if self.kind == "div" else -constant

    def __call__(self, data: Any, operand: Any) -> Any:
        return _OPERATORS[self.kind](data, operand)


def as_affine(node: Node, data: Value) -> Affine | None:
    kind, op = _AFFINE.get(node.name), jaxops_op(node)
    if kind is None or not is_plain(node) or (op and getattr(op.function, "scale", 1) != 1):
        return None
    first, second = node.inputs
    if first is second or (data is not first and kind in ("sub", "div")) or data.shape != node.output.shape:
        return None
    if not is_float(data.dtype) or not first.dtype == second.dtype == node.output.dtype:
        return None
    return Affine(kind, views.unbroadcast(second if data is first else first, data.ndim))


class Scaled(NamedTuple):
    """`affine` applied to `data`."""

    nodes: list[Node]
    data: Value
    affine: Affine


def as_scaled(value: Value) -> Scaled | None:
    """How `value` scales or shifts other data, if it does so by something smaller or constant."""
    if not (node := value.producer):
        return None
    for data in node.inputs:
        affine = as_affine(node, data)
        if affine and (affine.operand.source.size != data.size or affine.operand.source.is_constant):
            return Scaled([node], views.before_retyping(data), affine)
    return None


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def clamped(self, low: float, high: float) -> "Bounds":
        return Bounds(*(min(max(bound, low), high) for bound in self))


RELU, RELU6 = Bounds(0), Bounds(0, 6)


def clamp_bounds(nodes: Sequence[Node], data: Value) -> Bounds | None:
    """The constant range that a chain of nodes clamps `data` to, if that is all it does."""
    bounds: Any = Bounds()
    for node in nodes:
        if not node.post_ops or data not in node.inputs or node.output.shape != data.shape:
            return None
        if op := jaxops_op(node):
            bounds = _clamp_by_jaxops(node, op, data, bounds)
        elif len(node.post_ops.steps) <= 4 and node.output.dtype == data.dtype:
            inputs = [bounds if value is data else _scalar(value) for value in node.inputs]
            bounds = node.post_ops.interpret(inputs, lambda constant: constant.value.item(), _clamp_step)
        else:
            return None
        if not isinstance(bounds, Bounds) or bounds == Bounds():
            return None
        data = node.output
    return bounds


def with_other_bound(node: Node, data: Value) -> list[Node]:
    """`node`, and the one after it too if they are a maximum and a minimum that together make relu6."""
    following = node.output.only_user
    if not following or following.group or not {node.name, following.name}.issubset(ONE_SIDED_CLAMPS):
        return [node]
    return [node, following] if clamp_bounds([node, following], data) == RELU6 else [node]


def _scalar(value: Value) -> Any:
    is_scalar = value.is_constant and views.unbroadcast(value, value.ndim).source.size == 1
    return views.uniform_value(value) if is_scalar else None


def _clamp_step(step: Step, *arguments: Any) -> Any:
    """Runs one step on numbers and at most one `Bounds`. None stands for anything else."""
    if step.primitive.name == "convert_element_type" and isinstance(arguments[0], int | float):
        return np.asarray(arguments[0]).astype(step.dtype).item()
    return _clamp_primitive(step.primitive.name, arguments)


def _clamp_primitive(name: str, arguments: Sequence[Any]) -> Bounds | None:
    ranges = [each for each in arguments if isinstance(each, Bounds)]
    numbers = [each for each in arguments if isinstance(each, int | float) and not math.isnan(each)]
    if len(ranges) != 1 or len(numbers) != len(arguments) - 1:
        return None
    if name == "clamp" and arguments[1] is ranges[0]:
        return ranges[0].clamped(*numbers)
    if name in ("max", "jaxops.maximum"):
        return ranges[0].clamped(numbers[0], math.inf)
    return ranges[0].clamped(-math.inf, numbers[0]) if name in ("min", "jaxops.minimum") else None


def _clamp_by_jaxops(node: Node, op: Elementwise, data: Value, bounds: Bounds) -> Bounds | None:
    if node.name != "jaxops.activation":
        return _clamp_primitive(node.name, [bounds if x is data else _scalar(x) for x in data_inputs(node)])
    limits = op.function.bounds if isinstance(op.function, Activation) and len(op.input_params) == 1 else None
    return bounds.clamped(*limits) if limits else None
