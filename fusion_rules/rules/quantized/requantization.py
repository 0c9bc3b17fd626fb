"""Makes the `quantize` between two int8 layers cheap, since it runs on every value that they store."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.analysis import recognition
from fusion_rules.analysis.dequantization import Dequantization, as_dequantization
from fusion_rules.analysis.search import reachable
from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import INTEGER_LAYERS
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import Match, op, pattern, recognised
from fusion_rules.rewriting.rules import Stage, rule
from fusion_rules.rules.choose_layout import has_integer_layers
from jaxops.core.casting import saturating_cast
from jaxops.elementwise.op import survives_requantizing
from jaxops.quantization.params import QParams

_MAX_LOOKBACK = 24
# Above this, in steps, a bias and a product that cancel would lose a visible part of a step to rounding.
_MAX_BIAS = 2**13
_MAX_GAIN = 1e30  # well within float32


def _per_tensor_bytes(node: Node) -> QParams | None:
    """The parameters, if `node` quantizes plain real data to 8 bits with one constant pair."""
    quantize = node.params["op"]
    params = quantize.output_params
    is_per_tensor = isinstance(params, QParams) and params.axis is None
    is_plain = not quantize.input_params[0] and not quantize.layout
    return params if is_per_tensor and is_plain and quantize.dtype.itemsize == 1 else None


def _is_round_trip(node: Node, found: Dequantization) -> bool:
    params = _per_tensor_bytes(node)
    if not params or found.is_fake or found.integer_dtype != node.output.dtype:
        return False
    scale, zero_point = np.float32(params.scale), np.float32(params.zero_point)
    is_same = np.all(found.scale == scale) and np.all(found.zero_point == zero_point)
    return bool(is_same) and survives_requantizing(params)


@rule(
    "cancel-requantize",
    op("jaxops.quantize", recognised("found", as_dequantization), "*others", node="node").where(
        _is_round_trip
    ),
    describe=lambda: "quantizing with the same parameters gives back the integers",
    stage=Stage.QUANTIZE,
    keeps_derivatives=True,
    duplicates=True,
)
def cancel_requantize(found: Dequantization) -> jax.Array:
    """A `quantize` of a dequantization with the same constant, per-tensor parameters cancels it."""
    return found.source


def _follows_a_kernel(value: Value) -> bool:
    """XLA is faster on `quantize` as it stands."""

    def operands(each: Value) -> list[Value]:
        inputs = each.producer.inputs if each.producer and each.producer.post_ops and each.only_user else []
        return [x for x in inputs if x.shape == value.shape and x.dtype.itemsize > 1]

    nodes = (each.producer for each in reachable(value, operands, _MAX_LOOKBACK))
    return any(node and (node.layer or node.name in ("resize", *INTEGER_LAYERS)) for node in nodes)


def _without_clamp(node: Node, gain: float, bias: float, dtype: np.dtype) -> Value | None:
    """The operand of a clamp whose bounds round to the ends of `dtype`, so that saturation does its work."""
    if views.is_retyping(node):
        return views.before_retyping(node.output)
    limits = np.iinfo(dtype)
    for data in node.inputs if recognition.is_plain(node) else ():
        if data.dtype == node.output.dtype and (bounds := recognition.clamp_bounds([node], data)):
            low, high = (bound * gain + bias for bound in bounds)
            if low < limits.min + 0.5 and high > limits.max - 0.5:
                return data
    return None


@pattern("jaxops.quantize")
def _requantization(node: Node) -> Iterator[Match]:
    params, value, nodes = _per_tensor_bytes(node), node.inputs[0], [node]
    is_in_int8_network = params and value.dtype == np.float32 and has_integer_layers(node.graph)
    if not (params and is_in_int8_network and _follows_a_kernel(value)):
        return
    gain: Any = 1 / np.float64(np.float32(params.scale))
    bias: Any = np.float64(np.float32(params.zero_point))
    dtype = node.output.dtype
    while (
        value.only_user and (clamp := value.producer) and (data := _without_clamp(clamp, gain, bias, dtype))
    ):
        value, nodes = data, [clamp, *nodes]
    while value.only_user and (step := recognition.as_scaled(value)) and step.affine.constant is not None:
        constant = step.affine.constant.astype(np.float64)
        with np.errstate(all="ignore"):
            new_gain, new_bias = (
                (gain * constant, bias) if step.affine.scales else (gain, bias - gain * constant)
            )
        if not (np.all(abs(new_gain) < _MAX_GAIN) and np.all(abs(new_bias) < _MAX_BIAS)):
            break
        value, nodes, gain, bias = step.data, [*step.nodes, *nodes], new_gain, new_bias
    if np.all(abs(gain) < _MAX_GAIN):
        yield Match(nodes, {"node": node, "x": value, "gain": np.float32(gain), "bias": np.float32(bias)})


@rule(
    "fold-requantize",
    _requantization,
    describe=lambda node: f"{mention(node)} and the scales and clamps before it became one multiply-add",
    stage=Stage.KERNELS,
    duplicates=True,
)
def fold_requantize(node: Node, x: jax.Array, gain: np.ndarray, bias: np.ndarray) -> jax.Array:
    """In a program with int8 layers, a `quantize` after a kernel merges with the scales, shifts and clamps
    before it. Its parameters must be constant and per tensor.
    """
    steps = jnp.multiply(x, gain)
    return saturating_cast(steps + bias if np.any(bias) else steps, node.output.dtype)


RULES = (cancel_requantize, fold_requantize)
