"""Resizes along rows by loading a window of a row into registers and permuting it once per tap.

Each lane has its own taps. Where a vector's inputs lie too far apart for a window, lanes load one by one.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxops.codegen.function import Index
from jaxops.codegen.shuffles import permute
from jaxops.codegen.values import BOOL, I64, Pointer, Value, multiply_add, select, unsigned
from jaxops.core.counts import ceil_div, power_of_two_within
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.tile import Extents, Phase, PhaseJob, longest_leading_axis, row_blocks
from jaxops.resizing.pieces import pieces

_MAX_WINDOW_REGISTERS = 4
_MAX_UNROLLED_TAPS = 12
_ROWS_PER_STEP = 4  # they share each load from the tables
_GATHERED_LANES = 8


class Window(NamedTuple):
    cycles: float  # per element of the result
    lanes: int  # results per vector
    registers: int  # 0 means that lanes load one by one
    taps: int  # how many consecutive taps one load of the window serves
    dtype: np.dtype  # of the window; a narrow one reaches further, but every tap must then widen


class _Tables(NamedTuple):
    """For each vector of a row, where its window starts and which pattern it has. Equal ones are shared."""

    starts: Pointer
    patterns: Pointer
    indices: Pointer  # for each pattern, every lane's first input within the window
    weights: Pointer  # for each pattern, a vector per tap


@dataclass(frozen=True, eq=False)
class PermuteRows(Phase):
    @property
    def reach(self) -> int:
        window = self.window
        last_load = (self.row_table.taps - window.taps) * self.grid.channels
        return last_load + window.registers * self._register_lanes if window.registers else 0

    def cycles(self, source: Extents, result: Extents) -> float:
        window, count = self.window, math.prod(result[:-1])
        vectors = ceil_div(result[-1] * self.grid.channels, window.lanes)
        table_cycles = (2 + self.row_table.taps) * costs.TABLE_LOAD / self._rows_per_step(result)
        return count * vectors * (window.cycles * window.lanes + table_cycles)

    def emit(self, job: PhaseJob) -> None:
        code, constants, span = job.writer.code, job.writer.constants, job.box[-1]
        axis, height = longest_leading_axis(job.extents), self._rows_per_step(job.extents)
        lanes = self.window.lanes
        tables = _Tables(*map(constants.array, self._tables(span.planned_count, job.reads_input)))
        unrolled = self.row_table.taps <= _MAX_UNROLLED_TAPS
        taps = self.row_table.taps if unrolled else constants.integer(self.row_table.taps)
        start, width = span.start * self.grid.channels, span.count * self.grid.channels
        vectors = constants.integer(ceil_div(span.planned_count * self.grid.channels, lanes))

        for block in row_blocks(code, job.box, axis, height):
            vector = code.variable(span.tile * vectors)
            for column in code.blocks(start, code.value(width), lanes):
                windows = [job.source.row(row) + tables.starts[vector.value] for row in block]
                totals = self._filter(job, windows, tables, tables.patterns[vector.value].resized(I64), taps)
                for row, total in zip(block, totals, strict=True):
                    job.store(row, column, total)
                vector.value += 1

    def _filter(
        self, job: PhaseJob, windows: list[Pointer], tables: _Tables, pattern: Value, taps: Index
    ) -> list[Value]:
        lanes, indices = self.window.lanes, tables.indices + pattern * self._index_lanes
        masked = not self.problem.zero_weights_suffice and not self.row_table.weights.all()
        loaded: dict[Pointer, list[Value]] = {}

        def add_tap(tap: Index, totals: list[Value] | None) -> list[Value]:
            weight = (tables.weights + (pattern * taps + tap) * lanes).load(lanes)
            samples = [self._samples(job, window, indices, tap, loaded) for window in windows]
            if masked:
                samples = [select(weight.differs(0), sample, 0) for sample in samples]
            if self.problem.copies:
                return samples
            pairs = zip(samples, totals or [weight.like(0)] * len(samples), strict=True)
            return [multiply_add(weight, *pair) for pair in pairs]

        return pattern.code.fold(taps, add_tap)

    def _samples(
        self, job: PhaseJob, start: Pointer, indices: Pointer, tap: Index, loaded: dict[Pointer, list[Value]]
    ) -> Value:
        """Each lane's input for one tap. `loaded` remembers the window that earlier taps used."""
        window, channels = self.window, self.grid.channels
        widened = functools.partial(self.problem.widened, is_input=job.reads_input)
        if not window.registers:
            return widened((start + tap * channels).gather(indices[i] for i in range(window.lanes)))
        width, widens_first = self._register_lanes, window.dtype == self.problem.work_dtype
        first_tap = tap
        if window.taps > 1:
            first_tap = min(tap - tap % window.taps, self.row_table.taps - window.taps)
        if window.taps == 1 or tap % window.taps == 0:
            parts = (start + (first_tap * channels + part * width) for part in range(window.registers))
            registers = [part.load(width) for part in parts]
            loaded[start] = list(map(widened, registers)) if widens_first else registers
        picks = indices.load(width) + ((tap - first_tap) * channels if window.taps > 1 else 0)
        samples = permute(self.target.permute(window.dtype), loaded[start], picks).head(window.lanes)
        return samples if widens_first else widened(samples)

    @property
    def _register_lanes(self) -> int:
        return self.target.permute(self.window.dtype).lanes(self.window.dtype)

    @property
    def _index_lanes(self) -> int:
        return self._register_lanes if self.window.registers else self.window.lanes

    def _rows_per_step(self, extents: Extents) -> int:
        return min(_ROWS_PER_STEP if self.window.registers else 2, max(extents[:-1]))

    def _first_inputs(self, columns: np.ndarray) -> np.ndarray:
        pixels, channel = np.divmod(columns, self.grid.channels)
        return self.row_table.first[pixels] * self.grid.channels + channel

    @functools.cached_property
    def window(self) -> Window:
        return min(self.possible_windows(), key=lambda window: window.cycles)

    def possible_windows(self) -> Iterator[Window]:
        width, taps = self.row_table.output_length * self.grid.channels, self.row_table.taps
        lanes = power_of_two_within(min(width, _GATHERED_LANES))
        cycles = taps * (costs.GATHERED_LANE * lanes + costs.PERMUTE) + costs.STORE
        yield Window(cycles / lanes, lanes, 0, 1, self.source_dtype)
        for lanes, spread in self._spreads(width).items():
            for dtype in dict.fromkeys((self.problem.work_dtype, self.source_dtype)):
                yield from self._windows_over(spread, lanes, dtype)

    def _spreads(self, width: int) -> dict[int, int]:
        """For each size of vector, how many inputs lie between the first ones of its lanes, at most."""
        spreads: dict[int, int] = {}
        for piece in pieces(width, 1):
            low = high = self._first_inputs(np.arange(max(piece.start - self.lanes, 0), piece.stop))
            lanes = 1
            while 2 * lanes <= min(width, self.lanes):
                # The least and greatest input of every run of lanes, by doubling.
                low, high = np.minimum(low[:-lanes], low[lanes:]), np.maximum(high[:-lanes], high[lanes:])
                lanes *= 2
                spreads[lanes] = max(int((high - low).max()) + 1, spreads.get(lanes, 0))
        return spreads

    def _windows_over(self, spread: int, lanes: int, dtype: np.dtype) -> Iterator[Window]:
        instruction, taps = self.target.permute(dtype), self.row_table.taps
        register_lanes, widens_first = instruction.lanes(dtype), dtype == self.problem.work_dtype
        if lanes > register_lanes or dtype == BOOL:
            return
        for registers in range(ceil_div(spread, register_lanes), _MAX_WINDOW_REGISTERS + 1):
            served = (registers * register_lanes - spread) // self.grid.channels + 1
            served = min(served, taps) if taps <= _MAX_UNROLLED_TAPS else 1
            load = costs.WINDOW_LOAD + (self.widening_cycles if widens_first else 0)
            permutes = ceil_div(registers, len(instruction.intrinsics))
            tap = permutes * costs.PERMUTE + (0 if widens_first else self.widening_cycles)
            cycles = ceil_div(taps, served) * registers * load + taps * tap + costs.STORE
            yield Window(cycles / lanes, lanes, registers, served, dtype)

    def _tables(self, tile_pixels: int, reads_input: bool) -> tuple[np.ndarray, ...]:
        lanes, channels, dtype = self.window.lanes, self.grid.channels, self.problem.work_dtype
        width = tile_pixels * channels
        within_tile = np.minimum(np.arange(0, width, lanes), width - lanes)
        firsts = (self.grid.row.tile_starts(tile_pixels)[:, None] * channels + within_tile).ravel()
        index_dtype = unsigned(self.window.dtype.itemsize) if self.window.registers else I64
        fields = [
            ("indices", index_dtype, (self._index_lanes,)),
            ("weights", dtype, (self.row_table.taps, lanes)),
        ]
        starts, patterns = np.empty_like(firsts), np.empty(len(firsts), np.int32)
        numbers: dict[bytes, int] = {}  # in order of first use, so that a row walks the tables forward
        for piece in pieces(len(firsts), lanes * self.row_table.taps):
            columns = firsts[piece, None] + np.arange(lanes)
            inputs = self._first_inputs(columns)
            starts[piece] = inputs.min(axis=1)
            if reads_input:
                starts[piece] = starts[piece].clip(max=self.row_table.input_length * channels - self.reach)
            records = np.zeros(len(columns), fields)
            records["indices"][:, :lanes] = inputs - starts[piece, None]
            records["weights"] = self.row_table.weights[columns // channels].transpose(0, 2, 1)
            keys = records.view(f"V{records.itemsize}").tolist()
            patterns[piece] = [numbers.setdefault(key, len(numbers)) for key in keys]
        distinct = np.frombuffer(b"".join(numbers), fields)
        return starts, patterns, distinct["indices"], distinct["weights"]
