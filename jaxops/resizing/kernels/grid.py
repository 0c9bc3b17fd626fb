"""The kernel's view of an array: a few leading axes, and rows that are contiguous in memory."""

import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.resampling import Rounding, TabledPass
from jaxops.resizing.taps import TapTable

_WIDE_PIXEL = 4  # with this many channels, vectors along the channel axis are well filled


@dataclass(frozen=True, eq=False)
class Axis:
    """One resized axis, or a run of neighbours that are not resized."""

    members: tuple[int, ...]
    input_length: int
    output_length: int
    table: TapTable | None = None
    rounding: Rounding | None = None
    used_inputs: np.ndarray | None = None  # if set, the table's indices count only these
    _windows: dict[int, tuple[np.ndarray, int]] = field(default_factory=dict, repr=False)

    @cached_property
    def moves_forward(self) -> bool:
        """Whether no output's window starts before that of the last."""
        return self.table is None or bool(np.all(np.diff(self.table.first) >= 0))

    def tile_starts(self, size: int) -> np.ndarray:
        """All tiles have one size, so the last may overlap its neighbour."""
        return np.minimum(np.arange(0, self.output_length, size), self.output_length - size)

    def windows(self, size: int) -> tuple[np.ndarray, int]:
        """The first input that each tile of `size` outputs reads, and how many inputs a tile reads."""
        if size not in self._windows:
            assert self.table is not None
            first, starts = self.table.first, np.arange(0, self.output_length, size)
            low, high = np.minimum.reduceat(first, starts), np.maximum.reduceat(first, starts)
            low[-1], high[-1] = first[-size:].min(), first[-size:].max()
            count = int((high - low).max()) + self.table.taps
            self._windows[size] = np.minimum(low, self.table.input_length - count), count
        return self._windows[size]

    def inputs_for(self, size: int) -> int:
        return size if self.table is None else self.windows(size)[1]


@dataclass(frozen=True)
class Grid:
    """The last axis runs along a row, in pixels of `channels` elements each."""

    axes: tuple[Axis, ...]
    channels: int = 1

    @property
    def row(self) -> Axis:
        return self.axes[-1]

    @property
    def row_axis(self) -> int:
        return len(self.axes) - 1

    def tile_counts(self, tile: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(ceil_div(axis.output_length, size) for axis, size in zip(self.axes, tile, strict=True))

    def number_of(self, each: TabledPass) -> int:
        return next(number for number, axis in enumerate(self.axes) if each.axis in axis.members)


def grid_views(problem: Problem, most_channels: int) -> list[Grid]:
    """A row is one pixel's channels, or all pixels of the last resized axis, of up to `most_channels`."""
    passes = {each.axis: each for each in problem.passes}

    def run(axis: int) -> object:
        # Neighbours merge unless a post-op's operand varies along only one of them.
        return axis if axis in passes else [shape[axis] == 1 for shape in problem.operand_shapes]

    axes = []
    outer = [axis for axis in range(problem.inner_axes.start) if axis in passes or problem.shape[axis] > 1]
    for _, group in itertools.groupby(outer, run):
        members = tuple(group)
        length = math.prod(problem.shape[axis] for axis in members)
        if each := passes.get(members[0]):
            axes.append(Axis(members, length, each.table.output_length, each.table, each.rounding))
        else:
            axes.append(Axis(members, length, length))
    channels = math.prod(problem.shape[axis] for axis in problem.inner_axes)
    grids = []
    if channels >= _WIDE_PIXEL or not passes:
        grids.append(_grid([*axes, Axis(tuple(problem.inner_axes), channels, channels)], 1))
    if channels <= most_channels and passes:
        grids.append(_grid(axes, channels))
    return grids


def _grid(axes: list[Axis], channels: int) -> Grid:
    leading = [Axis((), 1, 1)] if len(axes) == 1 else []
    return Grid((*leading, *axes), channels)
