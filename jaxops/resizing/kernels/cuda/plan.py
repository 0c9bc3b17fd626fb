"""`Plan`: how a kernel divides a problem among blocks, phases and threads.

A block computes one tile of the result. The tile passes through phases, with shared memory between them.
A phase applies any number of passes as a product of their taps; with none, it only copies.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxops.codegen.values import I32, I64
from jaxops.core.counts import ceil_div, power_of_two_within, round_up
from jaxops.resizing.kernels.cuda.spreading import spread_tables
from jaxops.resizing.kernels.grid import Grid
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.taps import TapTable
from jaxops.runtime.cuda.device import SECTOR_BYTES, VECTOR_BYTES, Launch

Box = tuple[int, ...]  # a length for each axis of the grid; the last counts elements, not pixels

_UNROLLED_TAPS = 24
_LOOP_TAPS = 8
_UNROLLED_SAMPLES = 256  # bounds the size of the code, and so the time to compile it
_LOADS_IN_FLIGHT, _SAMPLES_AT_ONCE = 8, 64


class Phase(NamedTuple):
    """A thread takes `groups` far-apart vectors of `width` elements through `run` steps along `walk`."""

    axes: tuple[int, ...]  # in the order of their passes
    walk: int
    width: int = 1
    groups: int = 1
    run: int = 1
    slides: bool = False  # whether the last pass is along `walk`, and keeps its inputs in registers
    spreads: bool = False  # whether it keeps its sums there instead

    @property
    def lanes(self) -> int:
        return self.width * self.groups

    def steps(self, box: Box) -> int:
        """All runs have one length, so the last may overlap its neighbour."""
        return ceil_div(box[self.walk], ceil_div(box[self.walk], self.run))


@dataclass(frozen=True)
class Plan:
    problem: Problem
    grid: Grid
    phases: tuple[Phase, ...]
    tile: tuple[int, ...]  # outputs along each axis; a row of it is whole, or a multiple of every width
    threads: int
    collects: bool = False  # whether results gather in shared memory even if they need not

    @property
    def settings(self) -> tuple[object, ...]:
        """What tells this plan from others on the same grid."""
        return self.phases, self.tile, self.threads, self.collects

    @cached_property
    def input_shape(self) -> Box:
        return self._in_elements([axis.input_length for axis in self.grid.axes])

    @cached_property
    def output_shape(self) -> Box:
        return self._in_elements([axis.output_length for axis in self.grid.axes])

    @cached_property
    def tiles(self) -> tuple[int, ...]:
        return self.grid.tile_counts(self.tile)

    @property
    def realigns(self) -> bool:
        """Whether the result passes through shared memory, to leave it in aligned vectors."""
        return self.collects or self.output_shape[-1] % self.phases[-1].width != 0

    @property
    def input_alignment(self) -> int:
        """A tile's window into a resized row starts at a multiple of this many elements."""
        first = self.phases[0]
        is_aligned = self.grid.row_axis not in first.axes and self.input_shape[-1] % first.width == 0
        return first.width if is_aligned else 1

    @cached_property
    def boxes(self) -> list[Box]:
        """What a block reads, and then what each phase makes of it."""
        outputs = self._in_elements(list(self.tile))
        windows = [axis.inputs_for(size) for axis, size in zip(self.grid.axes, self.tile, strict=True)]
        box, alignment = list(self._in_elements(windows)), self.input_alignment
        if self.grid.row.table:
            slack = alignment - math.gcd(alignment, self.grid.channels)
            box[-1] = min(round_up(box[-1] + slack, alignment), self.input_shape[-1])
        boxes = [tuple(box)]
        for phase in self.phases:
            for axis in phase.axes:
                box[axis] = outputs[axis]
            boxes.append(tuple(box))
        return boxes

    @cached_property
    def dtypes(self) -> list[np.dtype]:
        """Of the input, and of each phase's results."""
        dtypes = [self.problem.source_dtype]
        for phase in self.phases[:-1]:
            if phase.axes:
                dtypes.append(self.problem.stored_dtype(self.grid.axes[phase.axes[-1]].rounding))
            else:
                dtypes.append(dtypes[-1])
        return [*dtypes, self.problem.post_ops.dtype]

    @cached_property
    def shared_shapes(self) -> list[Box]:
        """Of the phases that write shared memory. Rows are padded to whole vectors of writer and reader."""
        widths = [phase.width for phase in self.phases] + ([1] if self.realigns else [])
        return [
            (*box[:-1], round_up(box[-1], max(writer, reader)))
            for box, writer, reader in zip(self.boxes[1:], widths, widths[1:], strict=False)
        ]

    @cached_property
    def shared_halves(self) -> tuple[int, int]:
        """Phases take turns to write two regions of shared memory, of these many bytes."""
        pairs = zip(self.shared_shapes, self.dtypes[1:], strict=False)
        sizes = [round_up(math.prod(shape) * dtype.itemsize, VECTOR_BYTES) for shape, dtype in pairs]
        return max(sizes[::2], default=0), max(sizes[1::2], default=0)

    @property
    def launch(self) -> Launch:
        return Launch(math.prod(self.tiles), self.threads, sum(self.shared_halves))

    @property
    def index_dtype(self) -> np.dtype:
        elements = max(math.prod(self.input_shape), math.prod(self.output_shape))
        weights = max((each.table.weights.size for each in self.problem.passes), default=0)
        return I32 if max(elements, 2 * weights) < 2**31 - 2**16 else I64

    @cached_property
    def pieces(self) -> Box:
        """The tile of a plan that realigns, with the rows merged that are contiguous in both memories."""
        *rows, length = self.boxes[-1]
        if length == self.shared_shapes[-1][-1]:
            while rows and length == math.prod(self.output_shape[len(rows) :]):
                length *= rows.pop()
        return (*rows, length)

    @property
    def piece_width(self) -> int:
        return min(VECTOR_BYTES // self.dtypes[-1].itemsize, power_of_two_within(self.pieces[-1]))

    @property
    def has_ragged_pieces(self) -> bool:
        stride = math.prod(self.output_shape[len(self.pieces) - 1 :])
        return math.gcd(self.pieces[-1], stride) % self.piece_width != 0

    def items(self, number: int) -> Box:
        """How many shares of a phase's work there are along each axis."""
        phase, box = self.phases[number], self.boxes[number + 1]
        counts = [*box[:-1], ceil_div(box[-1], phase.lanes)]
        counts[phase.walk] = ceil_div(box[phase.walk], phase.run)
        if phase.groups > 1 and number == len(self.shared_shapes):
            counts[-1] = round_up(counts[-1], ceil_div(SECTOR_BYTES, phase.width * self.dtypes[-1].itemsize))
        return tuple(counts)

    def taps(self, axis: int) -> int:
        table = self.grid.axes[axis].table
        return table.taps if table else 1

    def spread_tables(self, axis: int) -> tuple[TapTable, ...]:
        table = self.grid.axes[axis].table
        return spread_tables(table) if table else ()

    def unrolling(self, phase: Phase) -> dict[int, int]:
        """For each pass of `phase`, how many taps are written out. A loop repeats them if there are more."""
        room, unrolling = _UNROLLED_SAMPLES // phase.lanes, {}
        for axis in phase.axes:
            taps = self.taps(axis)
            if taps > min(room, _UNROLLED_TAPS):
                taps = min(_LOOP_TAPS, power_of_two_within(max(room // 2, 1)))
            unrolling[axis], room = taps, max(room // taps, 1)
        return unrolling

    def steps_at_once(self, phase: Phase, box: Box) -> int:
        """A step with few loads would leave memory idle, so several are written out together."""
        if phase.slides or phase.spreads:
            return 1
        taps = math.prod(map(self.taps, phase.axes))
        loads = taps * (phase.lanes if self.grid.row_axis in phase.axes else phase.groups)
        most = min(_LOADS_IN_FLIGHT // loads, _SAMPLES_AT_ONCE // (taps * phase.lanes))
        return min(max(most, 1), phase.steps(box))

    def _in_elements(self, lengths: list[int]) -> Box:
        return (*lengths[:-1], lengths[-1] * self.grid.channels)
