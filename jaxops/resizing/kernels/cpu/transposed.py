"""Resizes along rows with one row in each lane, so that any table costs one multiply-add per tap.

It pays for two transposes, and wins when a row shrinks a lot.
"""

import math
from dataclasses import dataclass

from jaxops.codegen.function import Index
from jaxops.codegen.shuffles import transpose
from jaxops.codegen.values import Pointer, Value, minimum
from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.tile import Extents, Phase, PhaseJob, longest_leading_axis, row_blocks
from jaxops.resizing.kernels.scalar_taps import ScalarTaps

MAX_CHANNELS = 8  # each has an accumulator in a register
_MAX_UNROLLED_TAPS = 24


@dataclass(frozen=True, eq=False)
class TransposedRows(Phase):
    """Writes whole vectors past the end of a narrow row, so its result must go to scratch."""

    @property
    def reach(self) -> int:
        return self.lanes

    def private_bytes(self, source: Extents, result: Extents) -> int:
        return (self._columns(source[-1]) + self._columns(result[-1])) * self.target.vector_bytes

    def cycles(self, source: Extents, result: Extents) -> float:
        height, channels = max(result[:-1]), self.grid.channels
        blocks = math.prod(result[:-1]) // height * ceil_div(height, self.lanes)
        turning = costs.STORE + costs.TRANSPOSE_ROUND * math.log2(self.lanes)
        filtering = result[-1] * channels * (self.row_table.taps * costs.TRANSPOSED_TAP + costs.STORE)
        loading = self._columns(source[-1]) * (turning + self.widening_cycles)
        return blocks * (loading + filtering + self._columns(result[-1]) * turning)

    def emit(self, job: PhaseJob) -> None:
        code, lanes, channels, table = job.writer.code, self.lanes, self.grid.channels, self.row_table
        constants, axis = job.writer.constants, longest_leading_axis(job.extents)
        height = min(job.extents[axis], lanes)
        taps = ScalarTaps(constants, table, self.problem, table.taps * channels <= _MAX_UNROLLED_TAPS)
        inputs, outputs = job.source_box[-1], job.box[-1]
        start = inputs.start * channels
        if job.reads_input and inputs.planned_count * channels < lanes:  # The vector must end within the row.
            start = minimum(start, constants.integer(table.input_length * channels - lanes))
        # Each holds one vector per column of the tile.
        private = job.private.to(self.problem.work_dtype)
        turned = private + start * -lanes
        filtered = private + constants.integer(self._columns(inputs.planned_count) * lanes)
        filtered += outputs.start * (-channels * lanes)
        input_width = constants.integer(self._columns(inputs.planned_count))
        output_width = constants.integer(self._columns(outputs.planned_count))

        for block in row_blocks(code, job.box, axis, height):
            for column in code.blocks(start, input_width, lanes):
                loaded = ((job.source.row(row) + column).load(lanes) for row in block)
                square = [self.problem.widened(vector, job.reads_input) for vector in loaded]
                for offset, vector in enumerate(transpose(square + square[:1] * (lanes - height))):
                    (turned + (column + offset) * lanes).store(vector)
            for pixel in code.blocks(outputs.start, code.value(outputs.count), 1):
                for channel, total in enumerate(self._filter(turned, taps, pixel)):
                    (filtered + (pixel * channels + channel) * lanes).store(total)
            for column in code.blocks(outputs.start * channels, output_width, lanes):
                square = [(filtered + (column + offset) * lanes).load(lanes) for offset in range(lanes)]
                for row, vector in zip(block, transpose(square), strict=False):
                    job.store(row, column, vector)

    def _filter(self, turned: Pointer, taps: ScalarTaps, pixel: Index) -> list[Value]:
        lanes, channels = self.lanes, self.grid.channels

        def samples(index: Value) -> list[Value]:
            return [
                (turned + (index * channels + channel) * lanes).load(lanes) for channel in range(channels)
            ]

        return taps.weighted_sums(pixel, samples)

    def _columns(self, pixels: int) -> int:
        return max(pixels * self.grid.channels, self.lanes)
