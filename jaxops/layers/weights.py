"""The formats of packed weights. All hold blocks of 16 output channels, with one vector for each step."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxops.layers.geometry import LANES, WORD, Geometry, Shape, WeightFormat
from layouts import Layout
from layouts.definition import reordered
from layouts.primitive import apply_reorder

_PACKED = Layout("b_fs_yx_fsv16")
# Interpolation points. These keep the rounding error of the larger tile within a few times a plain sum's.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclass(frozen=True)
class FloatBlocks(WeightFormat):
    """The terms keep the order that they had, so that packing is one reorder."""

    arrays: ClassVar[tuple[str, ...]] = ("blocks",)

    def pack(self, layer: Geometry, weights: Any) -> list[Any]:
        order, shape = self._as_data(layer)
        flat = weights.reshape(order.physical_shape(shape))
        if isinstance(weights, np.ndarray):
            return [np.ascontiguousarray(reordered(flat, order, _PACKED, shape))]
        return [apply_reorder(flat, order, _PACKED, shape)]

    def unpack(self, layer: Geometry, packed: Any) -> Any:
        filters = reordered(packed, _PACKED, Layout("bfyx"), self._as_data(layer)[1])
        if self.outputs_last:
            return jnp.moveaxis(filters.reshape(layer.features, *layer.window, -1), -1, 1)
        return filters.reshape(layer.features, -1, *layer.window)

    def _as_data(self, layer: Geometry) -> tuple[Layout, Shape]:
        return Layout("byxf" if self.outputs_last else "bfyx"), (1, layer.features, 1, layer.terms)


@dataclass(frozen=True)
class WinogradBlocks(FloatBlocks):
    """For 3x3 filters that are known now. Transforms go by block, position in the tile, input and lane."""

    tile: int = 4  # the side of a tile of outputs
    arrays = ("blocks", "transforms")

    def pack(self, layer: Geometry, weights: Any) -> list[Any]:
        (packed,) = super().pack(layer, np.asarray(weights))
        blocks, channels = packed.shape[1], layer.shape[1]
        by_tap = packed if self.outputs_last else packed.reshape(blocks, channels, 9, LANES).swapaxes(1, 2)
        matrix = winograd_matrices(self.tile)[1]
        transforms = np.kron(matrix, matrix).astype(np.float32) @ by_tap.reshape(blocks, 9, -1)
        return [packed, transforms.reshape(blocks, -1, channels, LANES)]


@dataclass(frozen=True)
class ByteWords(WeightFormat):
    """int8, four to a lane. By each channel's total, kernels take the data's zero point out of the sums."""

    arrays = ("words", "totals")

    def pack(self, layer: Geometry, weights: Any) -> list[Any]:
        numpy: Any = np if isinstance(weights, np.ndarray) else jnp
        if not self.outputs_last:
            weights = weights.reshape(layer.features, -1, layer.taps).transpose(2, 1, 0)
        weights = weights.reshape(layer.taps // layer.window[-1], layer.window[-1], -1, layer.features)
        spare = [(0, 0), (0, 0), (0, -weights.shape[2] % WORD), (0, -layer.features % LANES)]
        weights = numpy.pad(weights, spare)
        totals = weights.sum((0, 1, 2), dtype=np.int32)
        if layer.is_lanewise:
            taps = _taps_of_bytes(layer)
            weights = weights[:, taps, 0] * (taps >= 0).astype(np.int8)[..., None]
        words = weights.reshape(layer.steps, WORD, -1, LANES).transpose(2, 0, 3, 1)
        return [np.ascontiguousarray(words) if numpy is np else words, totals]

    def unpack(self, layer: Geometry, packed: Any) -> Any:
        rows, columns = layer.taps // layer.window[-1], layer.window[-1]
        weights = packed.transpose(1, 3, 0, 2).reshape(rows, -1, len(packed) * LANES)[..., : layer.features]
        if layer.is_lanewise:
            weights = weights[:, np.argsort(_taps_of_bytes(layer), axis=None)[-columns:]]
        weights = weights.reshape(layer.taps, -1, layer.features)[:, : layer.terms // layer.taps]
        return weights.transpose(2, 1, 0).reshape(layer.features, -1, *layer.window)


def _taps_of_bytes(layer: Geometry) -> np.ndarray:
    """For each word of a depthwise row, the tap of each byte, or -1. A word starts with its last tap."""
    firsts = np.arange(0, layer.window[-1], layer.taps_per_step)[:, None]
    taps = np.minimum(firsts + layer.taps_per_step, layer.window[-1]) - 1 - np.arange(WORD)
    return np.where(taps >= firsts, taps, -1)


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
