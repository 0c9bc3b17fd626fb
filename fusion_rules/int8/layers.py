"""Finds a program's layers with closed-over weights, and rounds those weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fusion_rules.fusing.layers import LAYER_DTYPES, read_layer
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.primitives import PRODUCTS
from fusion_rules.rules.choose_layout import fills_vectors
from fusion_rules.rules.quantized.integer_layers import (
    along,
    has_int8_kernel,
    has_plain_weights,
    output_axes,
    sums_fit,
)
from layouts import jax_compat

_LARGEST_WEIGHT = 127


@dataclass(eq=False)
class WeightedLayer:
    """A convolution, or the last axis of an array times a matrix."""

    node: Node

    @property
    def data(self) -> Value:
        return self.node.inputs[0]

    @property
    def channel_axis(self) -> int:
        """Of the data."""
        is_matmul = self.node.name == "dot_general"
        return self.data.ndim - 1 if is_matmul else self.node.params["dimension_numbers"].lhs_spec[1]

    @property
    def result_channel_axis(self) -> int:
        return output_axes(self.node)[1]

    @property
    def channels(self) -> int:
        return self.data.shape[self.channel_axis]

    @cached_property
    def _weight_order(self) -> tuple[int, ...]:
        if self.node.name == "dot_general":
            return output_axes(self.node)[0], 1 - output_axes(self.node)[0]
        return tuple(self.node.params["dimension_numbers"].rhs_spec)

    @cached_property
    def weights(self) -> np.ndarray:
        """Indexed by output channel, input channel and tap, whatever order the model keeps them in."""
        contents: Any = self.node.inputs[1].constant
        ordered = np.ascontiguousarray(contents.transpose(self._weight_order), np.float32)
        return ordered.reshape(*ordered.shape[:2], -1)

    @property
    def geometry(self) -> tuple[int, ...]:
        """Spatial axes, output channels, input channels, groups, taps, and the product of the strides."""
        params, (features, _, taps) = self.node.params, self.weights.shape
        strides, groups = params.get("window_strides", ()), params.get("feature_group_count", 1)
        return len(strides), features, self.channels, groups, taps, math.prod(strides)

    @cached_property
    def why_float(self) -> str | None:
        """Why the layer cannot run in 8 bits, on any machine."""
        node, reading = self.node, read_layer(self.node)
        if not np.isfinite(self.weights).all():
            return "its weights are not all finite"
        reasons = (each.check(node, reading) for each in (has_int8_kernel, sums_fit, fills_vectors))
        return reading if isinstance(reading, str) else next(filter(None, reasons), None)

    def could_overflow(self, input_range: np.ndarray) -> bool:
        """Whether a sum could come near the end of the result's dtype."""
        largest = abs(self.weights).sum(axis=(1, 2), dtype=float).max() * float(abs(input_range).max())
        return bool(largest > float(jax.numpy.finfo(self.node.output.dtype).max) / 4)

    def rounded(self, input_means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights on int8's grid, and the bias that undoes the mean effect of their rounding."""
        peaks = abs(self.weights).max(axis=(1, 2), keepdims=True)
        scale = np.maximum(peaks / _LARGEST_WEIGHT, np.float32(1e-30))
        rounded = np.rint(self.weights / scale) * scale
        means = input_means.reshape(-1, self.weights.shape[1], 1)  # of each group
        errors = (self.weights - rounded).sum(axis=2).reshape(len(means), -1, means.shape[1])
        bias = along((errors @ means).astype(np.float32), self.result_channel_axis, self.node.output.ndim)
        return self.in_own_order(rounded), bias

    def in_own_order(self, weights: np.ndarray) -> np.ndarray:
        shape = [self.node.inputs[1].shape[axis] for axis in self._weight_order]
        return weights.reshape(shape).transpose(np.argsort(self._weight_order))

    def applied(self, x: jax.Array, weights: Any, bias: Any) -> jax.Array:
        """With these float32 data and weights."""
        weights = jax_compat.varying_like(weights, x)
        result = self.node.rebind(x, weights, preferred_element_type=np.dtype(np.float32)) + bias
        return result.astype(self.node.output.dtype)


def why_not_weighted(node: Node) -> str | None:
    """Which products count as layers is part of the stored format, so it depends on no kernel."""
    data, weights = node.inputs
    if not weights.is_constant or data.is_constant:
        return "it does not multiply data by closed-over weights"
    if not {data.dtype, weights.dtype, node.output.dtype}.issubset(LAYER_DTYPES) or not weights.size:
        return "it is not on float32, float16 or bfloat16 numbers"
    if node.name == "dot_general":
        (summed, _), _ = node.params["dimension_numbers"]
        if not has_plain_weights(node, weights) or summed[0] != data.ndim - 1:
            return "it is not the last axis of an array times a matrix"
    return None


def weighted_layers(graph: Graph) -> list[WeightedLayer]:
    products = (node for node in graph.live_nodes() if node.name in PRODUCTS)
    return [WeightedLayer(node) for node in products if not why_not_weighted(node)]
