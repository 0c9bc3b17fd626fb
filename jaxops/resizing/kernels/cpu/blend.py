"""Resizes along leading axes: each row of the result is a weighted sum of whole rows."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from jaxops.codegen.function import Index
from jaxops.codegen.values import Value, multiply_add
from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.tile import Extents, Phase, PhaseJob, row_block, rows
from jaxops.resizing.kernels.scalar_taps import ScalarTaps

MAX_UNROLLED_TAPS = 16
_REGISTERS_PER_STEP = 4


@dataclass(frozen=True, eq=False)
class BlendRows(Phase):
    """With several axes, it sums over every combination of their taps. With none, it copies."""

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(table.taps for axis in self.axes if (table := self.grid.axes[axis].table))

    def store_lanes(self, result: Extents) -> int:
        return self._step(result[-1] * self.grid.channels)[0]

    def cycles(self, source: Extents, result: Extents) -> float:
        width = result[-1] * self.grid.channels
        row_bytes = width * self.source_dtype.itemsize
        # The next row shares most of this one's taps, if they are still in the first cache by then.
        between = math.prod(result[min(self.axes, default=0) + 1 : -1])
        missed = costs.share_beyond((self.taps + 1) * row_bytes * between, costs.FIRST_CACHE)
        rereads = max(self.taps * math.prod(result[:-1]) - math.prod(source[:-1]), 0) * row_bytes
        row_cycles = (
            self._step(width)[1] + (costs.ROW + costs.ROW_TAP * self.taps) / self._row_block(result)[1]
        )
        return math.prod(result[:-1]) * row_cycles + rereads / costs.CACHE_LINE * missed * costs.REREAD

    def emit(self, job: PhaseJob) -> None:
        code, channels, span = job.writer.code, self.grid.channels, job.box[-1]
        lanes, _ = self._step(span.planned_count * channels)
        registers = ceil_div(lanes, self.lanes)
        unrolled = len(self.axes) > 1 or self.taps * registers <= MAX_UNROLLED_TAPS
        tables = {
            axis: ScalarTaps(job.writer.constants, table, self.problem, unrolled)
            for axis in self.axes
            if (table := self.grid.axes[axis].table)
        }
        axis, height = self._row_block(tuple(each.planned_count for each in job.box))
        for first_row in rows(code, job.box, (axis, height)):
            block = row_block(first_row, axis, height)
            for column in code.blocks(span.start * channels, span.count * channels, lanes):
                totals = self._blend(job, tables, block, column, lanes, unrolled)
                for row, total in zip(block, totals, strict=True):
                    for resized, taps in tables.items():
                        total = taps.zero_if_empty(row[resized], total)
                    job.store(row, column, total)

    def _blend(
        self,
        job: PhaseJob,
        tables: dict[int, ScalarTaps],
        block: list[list[Index]],
        column: Index,
        lanes: int,
        unrolled: bool,
    ) -> list[Value]:
        counts = [table.count for table in tables.values()]
        combinations = list(itertools.product(*map(range, counts))) if unrolled else None

        def add_tap(number: Index, row: list[Index], total: Value | None) -> Value:
            taps = dict(zip(tables, combinations[number] if combinations else [number], strict=True))
            source = [tables[a].index(at, taps[a]) if a in taps else at for a, at in enumerate(row)]
            sample = self.widening(job)((job.source.row(source) + column).load(lanes))
            if self.problem.copies or not taps:
                return sample
            weight = functools.reduce(operator.mul, (tables[a].weight(row[a], taps[a]) for a in taps))
            return multiply_add(weight, sample, 0 if total is None else total)

        def add_taps(number: Index, totals: list[Value] | None) -> list[Value]:
            return [add_tap(number, row, totals[at] if totals else None) for at, row in enumerate(block)]

        return job.writer.code.fold(self.taps if unrolled else counts[0], add_taps)

    def _row_block(self, result: Extents) -> tuple[int, int]:
        """An axis and a number of rows along it to take at a time. Short rows share their taps that way."""
        registers = ceil_div(result[-1] * self.grid.channels, self.lanes)
        others = [axis for axis in range(self.grid.row_axis) if axis not in self.axes]
        axis = max(reversed(others), key=lambda axis: min(result[axis], _REGISTERS_PER_STEP), default=None)
        return (0, 1) if axis is None else (axis, max(min(_REGISTERS_PER_STEP // registers, result[axis]), 1))

    def _step(self, width: int) -> tuple[int, float]:
        """How many columns to take at a time, and the cycles that a row then needs."""
        register_cycles = costs.STORE + self.taps * (costs.BLEND_TAP + self.widening_cycles)

        def cycles(lanes: int) -> float:
            step = ceil_div(lanes, self.lanes) * register_cycles + costs.TAP_LOOP * self.taps
            return ceil_div(width, lanes) * step

        widest = min(width, _REGISTERS_PER_STEP * self.lanes).bit_length()
        lanes = min((1 << bits for bits in range(max(widest - 3, 0), widest)), key=cycles)
        return lanes, cycles(lanes)
