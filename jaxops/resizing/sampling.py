"""The tap tables of `jaxops.resize`: jax.image's filters and borders, at exact coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxops.core.arguments import Length
from jaxops.resizing.filters import Filter
from jaxops.resizing.pieces import by_pieces
from jaxops.resizing.taps import TableArray, TapTable, array_module
from layouts.jax_compat import max_dim, min_dim


class _Grid(NamedTuple):
    """Output positions as whole numbers of ticks, so that no coordinate is ever rounded."""

    centres: TableArray
    input_pitch: Length  # ticks between inputs; input 0 is at tick 0
    output_pitch: Length

    def table(
        self, input_length: Length, reach: Length, weigh: Callable[[TableArray], TableArray]
    ) -> TapTable:
        """Weighs the inputs closer than `reach` ticks to each output by their offsets, to a sum of one."""
        xp, pitch = self.centres.__array_namespace__(), self.input_pitch
        taps = min_dim(max_dim(-(-2 * reach // pitch), 1), input_length)
        first = ((self.centres - reach) // pitch + 1).clip(0, input_length - taps)

        def rows(phases: TableArray) -> TableArray:
            weights = weigh(phases[:, None] + xp.arange(taps) * pitch)
            return weights / weights.sum(axis=1, keepdims=True)

        def each_once(phases: np.ndarray) -> np.ndarray:
            distinct, which = np.unique(phases, return_inverse=True)  # On a long axis most phases recur.
            return rows(distinct)[which]

        phases = first * pitch - self.centres
        return TapTable(input_length, first, by_pieces(each_once if xp is np else rows, phases))


def _grid(input_length: Length, output_length: Length, align_corners: bool) -> _Grid:
    outputs = array_module(input_length, output_length).arange(output_length)
    if not align_corners:
        centres = (2 * outputs + 1) * input_length - output_length
        # JAX divides by a symbolic length only if it can prove that it is not zero.
        return _Grid(centres, 2 * max_dim(output_length, 1), 2 * input_length)
    gaps = max_dim(output_length - 1, 1)
    # A single output sits on the first input and covers nothing else.
    output_pitch = max_dim(2 * (input_length - 1) * ((output_length - 1) // gaps), 2)
    return _Grid(2 * outputs * (input_length - 1), 2 * gaps, output_pitch)


def nearest(input_length: Length, output_length: Length, align_corners: bool) -> TapTable:
    grid = _grid(input_length, output_length, align_corners)
    return TapTable.picking(input_length, (grid.centres + grid.input_pitch // 2) // grid.input_pitch)


def filtered(
    input_length: Length, output_length: Length, align_corners: bool, filter: Filter, antialias: bool
) -> TapTable:
    grid = _grid(input_length, output_length, align_corners)
    width = max_dim(grid.input_pitch, grid.output_pitch) if antialias else grid.input_pitch
    return grid.table(input_length, filter.radius * width, lambda offsets: filter(offsets / width))


def area(input_length: Length, output_length: Length, align_corners: bool) -> TapTable:
    """Each input weighs as much as its cell overlaps the output's."""
    grid = _grid(input_length, output_length, align_corners)
    reach = (grid.input_pitch + grid.output_pitch) // 2
    most = min_dim(grid.input_pitch, grid.output_pitch)
    return grid.table(input_length, reach, lambda offsets: (reach - abs(offsets)).clip(0, most))
