"""Weights as kernels read them: blocks of 16 output channels, each with one vector per term of the sum."""

import functools
from typing import Any

import jax
import numpy as np

from jaxops.layers.byte_weights import pack_bytes, unpack_bytes
from jaxops.layers.layer import LANES, Layer, Shape
from layouts import Layout
from layouts.definition import reordered
from layouts.primitive import apply_reorder

_PACKED = Layout("b_fs_yx_fsv16")
# Interpolation points. These keep the rounding error of the larger tile within a few times a plain sum's.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def _as_tensor(layer: Layer) -> tuple[Layout, Shape]:
    return Layout("bfyx" if layer.weights_order == "OIHW" else "byxf"), (1, layer.features, 1, layer.terms)


def pack_weights(layer: Layer, weights: Any) -> list[Any]:
    """The layer's weight operands, from an array in its `weights_order`. NumPy input gives NumPy results."""
    if layer.is_integer:
        return pack_bytes(layer, weights)
    order, shape = _as_tensor(layer)
    flat = weights.reshape(order.physical_shape(shape))
    if not isinstance(weights, np.ndarray):
        assert not layer.winograd, "transforming weights in every call would cost more than it saves"
        return [apply_reorder(flat, order, _PACKED, shape)]
    packed = [np.ascontiguousarray(reordered(flat, order, _PACKED, shape))]
    return [*packed, _transformed(layer, packed[0])] if layer.winograd else packed


def unpack_weights(layer: Layer, packed: jax.Array) -> jax.Array:
    if layer.is_integer:
        return unpack_bytes(layer, packed)
    order, shape = _as_tensor(layer)
    rows, columns = (each.size for each in layer.slides)
    lengths = {"O": layer.features, "I": layer.terms // layer.taps, "H": rows, "W": columns}
    return reordered(packed, _PACKED, order, shape).reshape([lengths[each] for each in layer.weights_order])


@functools.cache
def winograd_matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`(A, G, B)` with `correlate(d, g) = A @ ((G @ g) * (B @ d))` for three taps, by Toom and Cook."""

    def evaluation(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1:]
        return np.vstack([np.vander(np.array(_POINTS[tile], float), terms, increasing=True), at_infinity])

    inputs = np.linalg.inv(evaluation(tile + 2)).T
    inputs[abs(inputs) < 1e-12] = 0
    # Moving each row's last factor to the weights makes it 1, which saves kernels a multiplication.
    factors = np.array([row[row != 0][-1] for row in inputs])[:, None]
    return evaluation(tile).T, evaluation(3) * factors, inputs / factors


def _transformed(layer: Layer, packed: np.ndarray) -> np.ndarray:
    """Indexed by block, position in the tile, input channel and lane."""
    blocks, channels = packed.shape[1], layer.shape[1]
    if layer.weights_order == "OIHW":
        by_tap = packed.reshape(blocks, channels, 9, LANES).swapaxes(1, 2)
    else:
        by_tap = packed.reshape(blocks, 9, channels, LANES)
    matrix = winograd_matrices(layer.winograd)[1]
    both_axes = np.kron(matrix, matrix).astype(np.float32)
    return (both_axes @ by_tap.reshape(blocks, 9, -1)).reshape(blocks, -1, channels, LANES)
