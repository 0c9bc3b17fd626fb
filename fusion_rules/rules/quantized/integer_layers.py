"""Turns a convolution or matmul of 8-bit numbers, dequantized or widened, into one with exact int32 sums."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fusion_rules.analysis.dequantization import Dequantization, as_dequantization
from fusion_rules.analysis.exactness import as_ratio
from fusion_rules.fusing.layers import Reading, read_layer
from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import PRODUCTS
from fusion_rules.graph.shapes import long_axes, shape_with
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.graph.storage import storage_of
from fusion_rules.rewriting.patterns import op, recognised
from fusion_rules.rewriting.rules import Stage, guard, rule
from fusion_rules.rules.choose_layout import fills_vectors, has_cpu_kernels, repays_a_kernel, why_no_layer
from fusion_rules.rules.quantized.keep_nan import nan_can_be_kept
from fusion_rules.rules.quantized.move_dequantize import FOLLOWS, describe_move, of_dequantized
from fusion_rules.rules.quantized.move_guards import constant_parameters
from jaxops.elementwise.reals import exact_quotient
from jaxops.layers.geometry import WORD
from jaxops.layers.integer_products import INTEGER_PRODUCTS

_MAX_TERMS = 2**31 // (255 * 128)
_ROUNDING = 1e-6  # relative to the largest weight, from a few multiplications in float32
_PROBED_WEIGHTS = 16


class Weights(NamedTuple):
    integers: Any
    scale: np.ndarray  # for each output channel, or for all


def output_axes(node: Node) -> tuple[int, int]:
    """The axis of the output channels in the weights and in the result."""
    numbers = node.params["dimension_numbers"]
    if node.name == "conv_general_dilated":
        return numbers.rhs_spec[0], numbers.out_spec[1]
    return 1 - numbers[0][1][0], node.output.ndim - 1


def along(values: Any, axis: int, rank: int) -> Any:
    return values.reshape(shape_with({axis: -1}, rank))


def integer_product(node: Node, x: jax.Array, weights: Any, zero_point: int) -> jax.Array:
    params = {**node.params, "precision": None, "preferred_element_type": np.dtype(np.int32)}
    return INTEGER_PRODUCTS[node.name].bind(x, weights, zero_point=zero_point, **params)


@guard
def has_int8_kernel(node: Node, reading: Reading | str) -> str | None:
    """A kernel covers its geometry, and each group has one channel or a multiple of four input channels."""
    if reason := why_no_layer(node, reading):
        return reason
    assert isinstance(reading, Reading)
    layer = reading.layer
    if layer.groups > 1 and not layer.is_lanewise and layer.shape[1] % (WORD * layer.groups):
        return f"the groups of {mention(node)} do not have a multiple of {WORD} input channels"
    return None


@guard
def sums_fit(node: Node, reading: Reading) -> str | None:
    """A sum has at most 65,793 terms, so it fits in int32."""
    return f"the sums of {mention(node)} could overflow int32" if reading.layer.terms > _MAX_TERMS else None


def _as_layer(node: Node, dequantization: Dequantization) -> dict[str, Any] | None:
    if dequantization.integer_dtype.itemsize != 1:
        return None
    reading = read_layer(node)
    is_layer = isinstance(reading, Reading) or (is_symbolic(node) and has_plain_weights(node, node.inputs[1]))
    return {"reading": reading, "weights": _as_weights(node) if is_layer else None}


def is_symbolic(node: Node) -> bool:
    return any(map(jax.export.is_symbolic_dim, node.inputs[0].shape))


def has_plain_weights(node: Node, weights: Value) -> bool:
    """Whether they are filters, or a matrix with one axis summed."""
    if node.name != "dot_general":
        return True
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    return weights.ndim == 2 and len(summed) == 1 and not batch


def _as_weights(node: Node) -> Weights | None:
    value, axis = node.inputs[1], output_axes(node)[0]
    if (contents := value.constant) is not None:
        grid = _on_a_grid(contents, axis)
        return grid and grid._replace(integers=storage_of(node.graph).interned(grid.integers))
    found = as_dequantization(value)
    if not found or found.is_fake or found.integer_dtype != np.int8 or found.has_zero_point:
        return None
    if found.scale is None or found.mask is not None or set(long_axes(found.scale.shape)) - {axis}:
        return None
    return Weights(found.source, found.scale.reshape(-1))


def _on_a_grid(weights: np.ndarray, axis: int) -> Weights | None:
    """Reads int8 steps off the values, so it does not matter how they were dequantized, moved or scaled."""
    moved = np.moveaxis(weights, axis, 0)
    if not weights.size or not np.isfinite(weights).all():
        return None
    rows = moved.reshape(len(moved), -1).astype(np.float32, copy=False)
    lows, highs = rows.min(axis=1), rows.max(axis=1)
    peaks = np.maximum(highs, -lows)
    scale, integers, pending = np.ones_like(peaks), np.zeros(rows.shape, np.int8), np.flatnonzero(peaks)
    for sizes, tolerance in _step_sizes(peaks, highs > -lows):
        chosen = pending
        for columns in (_PROBED_WEIGHTS, None):
            steps = rows[chosen, :columns] / sizes[chosen, None]
            whole = np.rint(steps)
            fits = (abs(steps - whole).max(axis=1) <= tolerance) & (whole.max(axis=1) < 128)
            chosen = chosen[fits]
        scale[chosen], integers[chosen] = sizes[chosen], whole[fits]
        if not (pending := np.setdiff1d(pending, chosen)).size:
            return Weights(np.moveaxis(integers.reshape(moved.shape), 0, axis), scale)
    return None


def _step_sizes(peaks: np.ndarray, is_positive: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """A guess at each channel's step, and how far off its grid a weight may be. The likeliest come first."""
    yield np.ldexp(np.float32(1), np.frexp(peaks)[1] - 7), 0  # A power of two keeps whole sums exact.
    yield peaks / 127, _ROUNDING * 127
    yield np.where(is_positive, -peaks, peaks) / 128, _ROUNDING * 128  # Only one side of int8 reaches 128.
    for largest in range(126, 0, -1):
        yield peaks / largest, _ROUNDING * largest


@guard
def one_whole_zero_point(dequantization: Dequantization) -> str | None:
    """The data has one scale, and one zero point that its dtype holds."""
    if any(each.size > 1 for each in dequantization.constants):
        return "the data's scale or zero point varies, so it cannot be taken out of the sums"
    zero_point, limits = dequantization.zero_point.item(), np.iinfo(dequantization.integer_dtype)
    if zero_point != round(zero_point) or not limits.min <= zero_point <= limits.max:
        return f"the data's zero point is {zero_point:g}, which {limits.dtype} cannot hold"
    return None


@guard
def int8_weights(node: Node, weights: Weights | None, dequantization: Dequantization) -> str | None:
    """Each output channel's weights are int8 multiples of one step, and float32 can scale the sums."""
    if weights is None:
        return f"the weights of {mention(node)} are not int8 steps of one constant scale per output channel"
    factors = abs(weights.scale.astype(float) * float(dequantization.scale.flat[0]))
    limits = np.finfo(np.float32)
    if np.any((factors > limits.max) | ((factors < limits.tiny) & (factors > 0))):
        return "the product of the data's and the weights' scales would leave the range of float32"
    if node.output.dtype.itemsize > 4:
        return f"the sums are {node.output.dtype}, and kernels scale them in float32"
    return None


@rule(
    "move-dequantize",
    of_dequantized(PRODUCTS).deriving(_as_layer),
    requires=[
        constant_parameters,
        has_cpu_kernels,
        has_int8_kernel,
        int8_weights,
        one_whole_zero_point,
        sums_fit,
        repays_a_kernel,
        fills_vectors,
        nan_can_be_kept,
    ],
    describe=lambda node, dequantization: f"{describe_move(node, dequantization)} and int8 weights",
    stage=Stage.QUANTIZE,
    duplicates=True,
    follows=FOLLOWS,
)
def past_product(node: Node, dequantization: Dequantization, weights: Weights) -> jax.Array:
    """A dequantization of 8-bit data moves past a convolution or matmul, which then has exact int32 sums."""
    scale, zero_point = (each.item() for each in dequantization.constants)
    sums = integer_product(node, dequantization.integers(), weights.integers, int(zero_point))
    result, place = sums.astype(np.float32), (output_axes(node)[1], sums.ndim)
    numerator, denominator = scale, 1.0
    if np.all(np.frexp(weights.scale)[0] == 0.5):  # so that the sums may have been exact
        numerator, denominator = map(float, as_ratio(np.asarray(scale, np.float32), 255))
    result *= along((weights.scale * numerator).astype(np.float32), *place)
    if denominator != 1:
        # The levels of a fake_quantize are not whole numbers, and the plain form stays provably finite.
        result = result / denominator if dequantization.is_fake else exact_quotient(result, denominator)
    if np.any(weights.scale * scale < 0):
        result = jax.numpy.where(sums == 0, 0, result)  # A sum of zeros is +0.
    return result.astype(node.output.dtype)


@guard
def symbolic_sums_fit(node: Node) -> str | None:
    weights = node.inputs[1]
    if not is_symbolic(node) or not weights.is_constant:
        return f"{mention(node)} has known lengths, or weights that are not closed over"
    terms = weights.size // weights.shape[output_axes(node)[0]]
    return f"the sums of {mention(node)} could overflow int32" if terms > _MAX_TERMS else None


# No kernel takes a symbolic shape. `to_int8` adds this rule, so that an export has the kernels' exact sums.
past_symbolic_product = replace(
    past_product,
    guards=(constant_parameters, int8_weights, symbolic_sums_fit, one_whole_zero_point, nan_can_be_kept),
)


def _before_widening(value: Value) -> tuple[Value, int] | None:
    """The 8-bit array and the zero point of `q`, `q.astype(wider)` or `q.astype(wider) - zero_point`."""
    value, zero_point = views.before_retyping(value), 0
    is_wide = value.dtype in (np.int16, np.int32)
    if is_wide and (node := value.producer) and node.name == "sub":
        value, zero_point = node.inputs[0], views.uniform_value(node.inputs[1])
        if value.shape != node.output.shape:
            return None
    if is_wide and (node := value.producer) and node.name == "convert_element_type":
        value = node.inputs[0]
    if value.dtype not in (np.int8, np.uint8) or zero_point is None:
        return None
    limits = np.iinfo(value.dtype)
    return (value, zero_point) if limits.min <= zero_point <= limits.max else None


def _as_integer_layer(node: Node, data: tuple[Value, int], weights: Value) -> dict[str, Any] | None:
    if node.output.dtype != np.int32 or weights.dtype.kind not in "iu":
        return None
    integers: Any
    if (contents := weights.constant) is not None:
        integers = contents.astype(np.int8)
        fits = np.array_equal(integers, contents)
    else:
        integers, offset = _before_widening(weights) or (weights, 0)
        fits = integers.dtype == np.int8 and not offset
    captures = {"x": data[0], "zero_point": data[1], "weights": integers, "reading": read_layer(node)}
    return captures if fits else None


_OF_BYTES = op(PRODUCTS, recognised("data", _before_widening), "weights", node="node")


@rule(
    "narrow-integers",
    _OF_BYTES.deriving(_as_integer_layer),
    requires=[has_cpu_kernels, has_int8_kernel, repays_a_kernel],
    describe=lambda node, x: f"{label_of(node)} multiplies {x.dtype} by int8, with exact int32 sums",
    stage=Stage.QUANTIZE,
)
def narrow_integers(node: Node, x: jax.Array, weights: Any, zero_point: int) -> jax.Array:
    """A convolution or matmul of 8-bit data and int8 weights with an int32 result gets a kernel. Both may be
    widened first, and the data less a zero point.
    """
    return integer_product(node, x, weights, zero_point)


def _is_beyond_cudnn(node: Node) -> bool:
    """It gives no int32 results, and wants channels in fours in each group."""
    if node.graph.root.placing.platform != "gpu" or node.name != "conv_general_dilated":
        return False
    groups = node.params["feature_group_count"]
    features, channels, *_ = node.params["dimension_numbers"].rhs_spec
    shape = node.inputs[1].shape
    is_ragged = groups > 1 and (shape[features] % (WORD * groups) != 0 or shape[channels] % WORD != 0)
    return node.output.is_output or is_ragged


@rule(
    "narrow-integers",
    _OF_BYTES.where(_is_beyond_cudnn).deriving(_as_integer_layer),
    describe=lambda node: f"{label_of(node)} sums exactly in float64, as cuDNN has no integer form of it",
    stage=Stage.QUANTIZE,
)
def exact_on_gpu(node: Node, x: jax.Array, weights: Any, zero_point: int) -> jax.Array:
    """On a GPU, an integer convolution that cuDNN cannot run sums exactly in float64."""
    return integer_product(node, x, weights, zero_point)


RULES = (past_product, exact_on_gpu, narrow_integers)
