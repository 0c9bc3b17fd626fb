"""The first step of Pillow's resize with a `reducing_gap`: the means of cells of whole pixels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import is_float
from jaxops.resizing.anchor import resize_then
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling, TapTable

_MAX_FLOAT32_CELL = 2**12  # float32 tells the mean of this many bytes from a tie
_MAX_INT32_CELL = 2**23  # and int32 holds the sum of this many
# For whole cells of these shapes, Pillow's truncated reciprocal acts as if a sum of bytes were 1 less.
_LOW_CELLS = ((1, 3), (3, 1), (3, 3), (5, 5))


class Cells(NamedTuple):
    """Cuts the pixels from `start` to `stop` of one axis into runs of `factor`. The last may be shorter."""

    start: int
    stop: int
    factor: int

    @classmethod
    def around(cls, low: float, high: float, before: int, after: int, gap: float, support: float) -> "Cells":
        """For a box from `low` to `high`, with the margin that a filter of this `support` reads."""
        step = (high - low) / after
        margin = (support - 0.5) * step
        return cls(max(0, int(low - margin)), min(before, math.ceil(high + margin)), max(int(step / gap), 1))

    @property
    def lengths(self) -> np.ndarray:
        return np.minimum(self.factor, self.stop - np.arange(self.start, self.stop, self.factor))

    def position(self, pixel_edge: float) -> float:
        """Measured in cells."""
        return (pixel_edge - self.start) / self.factor


Reduction = tuple[tuple[int, Cells], ...]  # for the height and the width, the axis and its cells


def reduced(image: jax.Array, reduction: Reduction) -> jax.Array:
    """As `Image.reduce`. Floats get at least float32, so that they are rounded only once."""
    if is_float(image.dtype):
        wide = np.dtype(np.float64 if image.dtype == np.float64 else np.float32)
        return apply_resampling(image, Resampling(_passes(image, reduction, pillow_means, 1.0), wide, wide))
    cell_size = math.prod(cells.factor for _, cells in reduction)
    if image.dtype == np.uint8 and cell_size <= _MAX_INT32_CELL:
        return _reduced_bytes(image, reduction, cell_size)
    # This lifts a tie clear of the sum's rounding errors, and is too small to lift any other mean past one.
    gain = 1 + 1 / (8 * cell_size * 256**image.dtype.itemsize)
    down, across = _passes(image, reduction, pillow_means, gain)
    passes = down, replace(across, rounding=Rounding())
    return apply_resampling(image, Resampling(passes, np.dtype(np.float64), image.dtype))


def _reduced_bytes(image: jax.Array, reduction: Reduction, cell_size: int) -> jax.Array:
    """Exact sums, which the same kernel then divides."""
    (rows, down), (columns, across) = reduction

    def means(sums: jax.Array, heights: jax.Array, widths: jax.Array) -> jax.Array:
        sizes = heights * widths
        if (down.factor, across.factor) in _LOW_CELLS:
            sums -= (sizes == cell_size).astype(np.int32)
        sums += sizes >> 1
        if cell_size > _MAX_FLOAT32_CELL:
            return jax.lax.div(sums, sizes).astype(np.uint8)
        # Vectors divide only floats. The added half keeps the quotient clear of whole numbers.
        return ((sums.astype(np.float32) + 0.5) / sizes.astype(np.float32)).astype(np.uint8)

    def lengths_along(axis: int, cells: Cells) -> jax.Array:
        other_axes = [each for each in range(image.ndim) if each != axis]
        return jnp.expand_dims(cells.lengths.astype(np.int32), other_axes)

    summing = Resampling(_passes(image, reduction, pillow_sums), np.dtype(np.int32), np.dtype(np.int32))
    operands = lengths_along(rows, down), lengths_along(columns, across)
    return resize_then(means, image, *operands, resampling=summing)


def _passes(
    image: jax.Array, reduction: Reduction, build: Callable[..., TapTable], *options: float
) -> tuple[Pass, ...]:
    return tuple(
        Pass(axis, Sampling(build, image.shape[axis], len(cells.lengths), (cells, *options)))
        for axis, cells in reduction
    )


def pillow_sums(input_length: int, output_length: int, cells: Cells) -> TapTable:
    is_inside = np.arange(cells.factor) < cells.lengths[:, None]
    return TapTable(input_length, np.arange(cells.start, cells.stop, cells.factor), is_inside.astype(float))


def pillow_means(input_length: int, output_length: int, cells: Cells, gain: float) -> TapTable:
    table = pillow_sums(input_length, output_length, cells)
    return TapTable(input_length, table.first, table.weights * gain / cells.lengths[:, None])
