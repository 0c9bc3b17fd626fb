"""int8 weights as kernels read them: for each block of 16 output channels and each step, 16 words."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.layers.layer import LANES, WORD, Layer


def pack_bytes(layer: Layer, weights: Any) -> list[Any]:
    """The words, and each channel's total, by which kernels take the data's zero point out of the sums."""
    numpy: Any = np if isinstance(weights, np.ndarray) else jnp
    rows, columns = (each.size for each in layer.slides)
    if layer.weights_order == "OIHW":
        weights = weights.reshape(layer.features, -1, rows, columns).transpose(2, 3, 1, 0)
    weights = weights.reshape(rows, columns, -1, layer.features)
    weights = numpy.pad(
        weights, [(0, 0), (0, 0), (0, -weights.shape[2] % WORD), (0, -layer.features % LANES)]
    )
    totals = weights.sum((0, 1, 2), dtype=np.int32)
    if layer.is_lanewise:
        taps = _taps_of_bytes(layer)
        weights = weights[:, taps, 0] * (taps >= 0).astype(np.int8)[..., None]
    words = weights.reshape(layer.steps, WORD, -1, LANES).transpose(2, 0, 3, 1)
    return [np.ascontiguousarray(words) if numpy is np else words, totals]


def unpack_bytes(layer: Layer, words: Any) -> Any:
    """In the layer's `weights_order`."""
    rows, columns = (each.size for each in layer.slides)
    weights = words.transpose(1, 3, 0, 2).reshape(rows, -1, len(words) * LANES)[..., : layer.features]
    if layer.is_lanewise:
        weights = weights[:, np.argsort(_taps_of_bytes(layer), axis=None)[-columns:]]
    weights = weights.reshape(rows, columns, -1, layer.features)[:, :, : layer.terms // layer.taps]
    return weights.transpose(3, 2, 0, 1) if layer.weights_order == "OIHW" else weights


def _taps_of_bytes(layer: Layer) -> np.ndarray:
    """For each word of a depthwise row, the tap of each byte, or -1. A word starts with its last tap."""
    firsts = np.arange(0, layer.slides[1].size, layer.taps_per_step)[:, None]
    taps = np.minimum(firsts + layer.taps_per_step, layer.slides[1].size) - 1 - np.arange(WORD)
    return np.where(taps >= firsts, taps, -1)
