"""Makes the `quantize` between two int8 layers cheap, since it runs on every value that they store."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules import views
from fusion_rules.definitions import Stage, rule
from fusion_rules.graph import Node, Value
from fusion_rules.patterns import Match, pattern
from fusion_rules.rules import recognition
from fusion_rules.rules.choose_layout import has_integer_layers
from fusion_rules.rules.dequantization import affine_before, as_dequantization
from fusion_rules.sources import mention
from jaxops.casting import saturating_cast
from jaxops.quantization.params import QParams

_MAX_LOOKBACK = 24
# Above this, in steps, a bias and a product that cancel would lose a visible part of a step to rounding.
_MAX_BIAS = 2**13


def _per_tensor_bytes(node: Node) -> tuple[np.float32, np.float32] | None:
    """The scale and zero point, if `node` quantizes plain real data to 8 bits with one constant pair."""
    op: Any = recognition.jaxops_op(node)
    params = op.output_params
    if op.input_params[0] or op.layout or not isinstance(params, QParams) or params.axis is not None:
        return None
    return (np.float32(params.scale), np.float32(params.zero_point)) if op.dtype.itemsize == 1 else None


@pattern("jaxops.quantize")
def _round_trip(node: Node) -> Iterator[Match]:
    params, found = _per_tensor_bytes(node), as_dequantization(node.inputs[0])
    if not params or not found or found.is_fake or found.integer_dtype != node.output.dtype:
        return
    is_same = all(np.all(a == b) for a, b in zip(found.constants, params, strict=True))
    if is_same and abs(params[1]) < 2**16 and 1e-30 < params[0] < 1e30:
        yield Match([*found.nodes, node], {"integers": found.source})


@rule("cancel-requantize", _round_trip, stage=Stage.QUANTIZE, keeps_derivatives=True, duplicates=True)
def cancel_requantize(integers: jax.Array) -> jax.Array:
    """quantizing with the same parameters gives back the integers"""
    return integers


def _follows_a_kernel(value: Value) -> bool:
    """XLA is faster on `quantize` as it stands."""
    pending = [value]
    for each in pending:
        node = each.producer
        if node and (node.layer or node.name == "resize"):
            return True
        if node and node.post_ops and each.only_user and len(pending) < _MAX_LOOKBACK:
            pending += [x for x in node.inputs if x.shape == value.shape and x.dtype.itemsize > 1]
    return False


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
    if not params or value.dtype != np.float32 or not has_integer_layers(node.graph):
        return
    if not _follows_a_kernel(value):
        return
    gain: Any = 1 / np.float64(params[0])
    bias: Any = np.float64(params[1])
    while value.only_user and (clamp := value.producer):
        if not (data := _without_clamp(clamp, gain, bias, node.output.dtype)):
            break
        value, nodes = data, [clamp, *nodes]
    while value.only_user and (found := affine_before(value)) and found[1].constant is not None:
        constant = found[1].constant.astype(np.float64)
        with np.errstate(all="ignore"):
            folded = (gain * constant, bias) if found[1].scales else (gain, bias - gain * constant)
        if not (np.all(abs(folded[0]) < 1e30) and np.all(abs(folded[1]) < _MAX_BIAS)):
            break
        assert value.producer is not None
        nodes.insert(0, value.producer)
        value, (gain, bias) = found[0], folded
    if np.all(abs(gain) < 1e30):
        yield Match(nodes, {"node": node, "x": value, "gain": np.float32(gain), "bias": np.float32(bias)})


@rule(
    "fold-requantize",
    _requantization,
    describe=lambda node: f"{mention(node)} and the scales and clamps before it became one multiply-add",
    stage=Stage.KERNELS,
    duplicates=True,
)
def fold_requantize(node: Node, x: jax.Array, gain: np.ndarray, bias: np.ndarray) -> jax.Array:
    steps = jnp.multiply(x, gain)
    return saturating_cast(steps + bias if np.any(bias) else steps, node.output.dtype)


RULES = (cancel_requantize, fold_requantize)
