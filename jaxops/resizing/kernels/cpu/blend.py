"""Resizes along leading axes: each row of the result is a weighted sum of whole rows."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from jaxops.codegen.function import Index
from jaxops.codegen.values import Value, multiply_add
from jaxops.core.counts import ceil_div, power_of_two_within
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.tile import Extents, Phase, PhaseJob, Row, row_blocks
from jaxops.resizing.kernels.scalar_taps import ScalarTaps

MAX_UNROLLED_TAPS = 16
_REGISTERS_PER_STEP = 4
_LOOP_OVERHEAD = 0.2  # beside the work on one register


@dataclass(frozen=True, eq=False)
class BlendRows(Phase):
    """With several axes, it sums over every combination of their taps. With none, it copies."""

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(table.taps for axis in self.axes if (table := self.grid.axes[axis].table))

    def cycles(self, source: Extents, result: Extents) -> float:
        width = result[-1] * self.grid.channels
        lanes, (_, height) = self._columns_per_step(width), self._row_block(result)
        registers = ceil_div(width, lanes) * ceil_div(lanes, self.lanes)
        row = registers * self.blending_cycles(self.taps) + self.taps * costs.TABLE_LOAD / height
        return math.prod(result[:-1]) * row + self._reread_lines(source, result) * costs.REREAD

    def emit(self, job: PhaseJob) -> None:
        code, channels, span = job.writer.code, self.grid.channels, job.box[-1]
        lanes = self._columns_per_step(span.planned_count * channels)
        registers = ceil_div(lanes, self.lanes)
        unrolled = len(self.axes) > 1 or self.taps * registers <= MAX_UNROLLED_TAPS
        tables = {
            axis: ScalarTaps(job.writer.constants, table, self.problem, unrolled)
            for axis in self.axes
            if (table := self.grid.axes[axis].table)
        }
        axis, height = self._row_block(job.extents)
        for block in row_blocks(code, job.box, axis, height):
            for column in code.blocks(span.start * channels, span.count * channels, lanes):
                totals = self._blend(job, tables, block, column, lanes)
                for row, total in zip(block, totals, strict=True):
                    for resized, taps in tables.items():
                        total = taps.zero_if_empty(row[resized], total)
                    job.store(row, column, total)

    def _blend(
        self, job: PhaseJob, tables: dict[int, ScalarTaps], block: list[Row], column: Index, lanes: int
    ) -> list[Value]:
        counts = [table.count for table in tables.values()]
        unrolled = all(isinstance(count, int) for count in counts)
        combinations = list(itertools.product(*map(range, counts))) if unrolled else None

        def add_tap(number: Index, row: Row, total: Value | None) -> Value:
            taps = dict(zip(tables, combinations[number] if combinations else [number], strict=True))
            source = [tables[a].index(at, taps[a]) if a in taps else at for a, at in enumerate(row)]
            sample = self.problem.widened((job.source.row(source) + column).load(lanes), job.reads_input)
            if self.problem.copies or not taps:
                return sample
            weight = functools.reduce(operator.mul, (tables[a].weight(row[a], taps[a]) for a in taps))
            return multiply_add(weight, sample, 0 if total is None else total)

        def add_taps(number: Index, totals: list[Value] | None) -> list[Value]:
            return [add_tap(number, row, totals[at] if totals else None) for at, row in enumerate(block)]

        return job.writer.code.fold(self.taps if unrolled else counts[0], add_taps)

    def _reread_lines(self, source: Extents, result: Extents) -> float:
        """The next row shares most of this one's taps, if they are still in the first cache by then."""
        row_bytes = result[-1] * self.grid.channels * self.source_dtype.itemsize
        rows_between = math.prod(result[min(self.axes, default=0) + 1 : -1])
        missed = costs.share_beyond((self.taps + 1) * row_bytes * rows_between, costs.FIRST_CACHE)
        shared_rows = max(self.taps * math.prod(result[:-1]) - math.prod(source[:-1]), 0)
        return missed * shared_rows * row_bytes / costs.CACHE_LINE

    def _row_block(self, result: Extents) -> tuple[int, int]:
        """An axis and a number of rows along it to take at a time. Short rows share their taps that way."""
        registers = ceil_div(result[-1] * self.grid.channels, self.lanes)
        others = [axis for axis in range(self.grid.row_axis) if axis not in self.axes]
        if not others:
            return 0, 1
        axis = max(reversed(others), key=lambda axis: min(result[axis], _REGISTERS_PER_STEP))
        return axis, min(max(_REGISTERS_PER_STEP // registers, 1), result[axis])

    def _columns_per_step(self, width: int) -> int:
        """Wide steps make few trips of the loop, but the last one redoes more of its neighbour's work."""

        def work(lanes: int) -> float:
            return ceil_div(width, lanes) * (ceil_div(lanes, self.lanes) + _LOOP_OVERHEAD)

        widest = power_of_two_within(min(width, _REGISTERS_PER_STEP * self.lanes))
        return min((max(widest // 4, 1), max(widest // 2, 1), widest), key=work)
