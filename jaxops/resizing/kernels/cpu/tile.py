"""What a phase sees of the tile that it works on. All indices are those of the whole array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxops.codegen.function import Function, Index
from jaxops.codegen.targets import Target
from jaxops.codegen.values import Pointer, Value
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.grid import Grid
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.resampling import Rounding
from jaxops.resizing.taps import TapTable
from jaxops.runtime.cpu.calls import KernelWriter

# The extent of a box along each axis of the grid; the last is in pixels.
Extents = tuple[int, ...]
Row = list[Index]  # an index for each leading axis


class Span(NamedTuple):
    """The part of one axis that a tile covers."""

    start: Index
    count: Index
    planned_count: int  # the same number, for choosing what to emit
    tile: Index  # its position among this axis's tiles


class View(NamedTuple):
    """Rows in memory. `origin` is where index zero would be, even if only a tile's worth exists."""

    origin: Pointer
    strides: Sequence[Index]
    positions: Mapping[int, Pointer] = {}  # for an axis that skips rows, where each of its indices is

    def row(self, index: Sequence[Index]) -> Pointer:
        pointer = self.origin
        for axis, (at, stride) in enumerate(zip(index, self.strides, strict=True)):
            pointer += (self.positions[axis][at] if axis in self.positions else at) * stride
        return pointer


# store(row index, column, vector) finishes the vector and writes it.
Store = Callable[[Sequence[Index], Index, Value], None]


class PhaseJob(NamedTuple):
    writer: KernelWriter
    source: View
    source_box: Sequence[Span]
    reads_input: bool  # as opposed to scratch
    box: Sequence[Span]
    store: Store
    private: Pointer

    @property
    def extents(self) -> Extents:
        return tuple(span.planned_count for span in self.box)


@dataclass(frozen=True, eq=False)
class Phase(ABC):
    """Reads one box of rows and writes another, which is resized along `axes`."""

    problem: Problem
    grid: Grid
    target: Target
    axes: tuple[int, ...]
    source_dtype: np.dtype

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.problem.work_dtype)

    @property
    def rounding(self) -> Rounding | None:
        """A pass that rounds has a phase to itself."""
        return self.grid.axes[self.axes[0]].rounding if self.axes else None

    @property
    def row_table(self) -> TapTable:
        """For a phase that resizes along rows."""
        assert self.grid.row.table is not None
        return self.grid.row.table

    @property
    def widening_cycles(self) -> float:
        return 0 if self.problem.copies or self.source_dtype == self.problem.work_dtype else costs.WIDENING

    @property
    def reach(self) -> int:
        """How long a source row must be. In scratch, the phase may read this far past a row's end."""
        return 0

    def blending_cycles(self, taps: int) -> float:
        """For one register of results, whose lanes share their weights."""
        return taps * (costs.BLEND_TAP + self.widening_cycles) + costs.STORE

    def private_bytes(self, source: Extents, result: Extents) -> int:
        """The scratch memory that the phase needs for itself."""
        return 0

    @abstractmethod
    def cycles(self, source: Extents, result: Extents) -> float:
        """A rough time for one tile, apart from getting its boxes in and out of the first cache."""

    @abstractmethod
    def emit(self, job: PhaseJob) -> None: ...


def row_blocks(code: Function, box: Sequence[Span], block_axis: int, block_size: int) -> Iterator[list[Row]]:
    """Loops over the rows of `box`, and yields `block_size` neighbours along `block_axis` at a time."""

    def loops(index: Row) -> Iterator[list[Row]]:
        axis = len(index)
        if axis == len(box) - 1:
            before, first, after = index[:block_axis], index[block_axis], index[block_axis + 1 :]
            yield [[*before, first + offset, *after] for offset in range(block_size)]
            return
        span, size = box[axis], block_size if axis == block_axis else 1
        is_one_step = span.planned_count == size
        for position in [span.start] if is_one_step else code.blocks(span.start, span.count, size):
            yield from loops([*index, position])

    return loops([])


def longest_leading_axis(extents: Extents) -> int:
    return max(reversed(range(len(extents) - 1)), key=extents.__getitem__)
