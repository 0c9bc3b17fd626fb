"""Resizes along rows a pixel at a time, with its channels as the lanes. Blocked layouts suit this."""

import math
from dataclasses import dataclass

from jaxops.codegen.function import Index
from jaxops.codegen.values import Pointer, Value
from jaxops.core.counts import ceil_div, power_of_two_within
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.tile import Extents, Phase, PhaseJob, longest_leading_axis, row_blocks
from jaxops.resizing.kernels.scalar_taps import ScalarTaps

MIN_CHANNELS = 4
_ROWS_PER_STEP = 4  # they share each load from the tables
_MAX_UNROLLED_TAPS = 4


@dataclass(frozen=True, eq=False)
class BlendPixels(Phase):
    @property
    def _channels_per_step(self) -> int:
        return power_of_two_within(min(self.grid.channels, 2 * self.lanes))

    def cycles(self, source: Extents, result: Extents) -> float:
        lanes = self._channels_per_step
        registers = ceil_div(self.grid.channels, lanes) * ceil_div(lanes, self.lanes)
        taps, height = self.row_table.taps, min(_ROWS_PER_STEP, max(result[:-1]))
        return math.prod(result) * (registers * self.blending_cycles(taps) + taps * costs.TABLE_LOAD / height)

    def emit(self, job: PhaseJob) -> None:
        code, channels, table, span = job.writer.code, self.grid.channels, self.row_table, job.box[-1]
        axis, lanes = longest_leading_axis(job.extents), self._channels_per_step
        height = min(_ROWS_PER_STEP, job.extents[axis])
        taps = ScalarTaps(job.writer.constants, table, self.problem, table.taps <= _MAX_UNROLLED_TAPS)
        for block in row_blocks(code, job.box, axis, height):
            for pixel in code.range(span.start, span.start + span.count):
                for channel in code.blocks(0, channels, lanes):
                    sources = [job.source.row(row) + channel for row in block]
                    for row, total in zip(block, self._filter(job, sources, taps, pixel, lanes), strict=True):
                        job.store(row, pixel * channels + channel, total)

    def _filter(
        self, job: PhaseJob, sources: list[Pointer], taps: ScalarTaps, pixel: Index, lanes: int
    ) -> list[Value]:
        def samples(index: Value) -> list[Value]:
            loaded = ((source + index * self.grid.channels).load(lanes) for source in sources)
            return [self.problem.widened(vector, job.reads_input) for vector in loaded]

        return taps.weighted_sums(pixel, samples)
