"""Chooses the phases, their order and the tile size, by a rough model of cycles and caches."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from jaxops.codegen.targets import Target
from jaxops.core.counts import ceil_div, power_of_two_within, round_up
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.blend import MAX_UNROLLED_TAPS, BlendRows
from jaxops.resizing.kernels.cpu.grid import grids
from jaxops.resizing.kernels.cpu.permute import PermuteRows
from jaxops.resizing.kernels.cpu.pixels import MIN_CHANNELS, BlendPixels
from jaxops.resizing.kernels.cpu.tile import Extents, Phase
from jaxops.resizing.kernels.cpu.transposed import MAX_CHANNELS, TransposedRows
from jaxops.resizing.kernels.grid import Grid
from jaxops.resizing.kernels.problem import Problem
from jaxops.runtime.cpu.schedule import processor_count

_MIN_TILE_COLUMNS = 64  # no phase has wider vectors of results than this, unless it adapts to the tile
_PIPELINES_TO_TILE = 4
_HOPELESS = 1.8  # no tiling makes up for this much more arithmetic


@dataclass(frozen=True)
class Plan:
    phases: tuple[Phase, ...]
    tile: Extents

    @property
    def grid(self) -> Grid:
        return self.phases[0].grid

    @cached_property
    def boxes(self) -> list[Extents]:
        """What each phase reads of one tile, and then the tile itself."""
        boxes = [self.tile]
        for phase in reversed(self.phases):
            box = list(boxes[0])
            for axis in phase.axes:
                box[axis] = self.grid.axes[axis].inputs_for(box[axis])
            boxes.insert(0, tuple(box))
        return boxes

    @property
    def tiles(self) -> Extents:
        return self.grid.tile_counts(self.tile)

    def row_stride(self, reader: int) -> int:
        """Of the scratch rows that phase number `reader` reads, in elements."""
        phase = self.phases[reader]
        per_line = costs.CACHE_LINE // phase.source_dtype.itemsize
        columns = max(self.boxes[reader][-1] * self.grid.channels + phase.reach, phase.lanes)
        if self.grid.row.table is None and columns <= 4 * per_line:
            return self.boxes[reader][-1]  # such rows are pixels, which are read one after another
        # An odd number of lines keeps a column of rows from crowding into one set of the cache.
        return (ceil_div(columns, per_line) | 1) * per_line

    @cached_property
    def scratch_parts(self) -> list[int]:
        """In bytes, for each phase: the rows that it reads, unless they are the input's, and its own part."""
        parts = []
        for number, phase in enumerate(self.phases):
            source, result = self.boxes[number : number + 2]
            elements = math.prod(source[:-1]) * self.row_stride(number) if number else 0
            parts.append(round_up(elements * phase.source_dtype.itemsize, costs.CACHE_LINE))
            parts.append(phase.private_bytes(source, result))
        return parts

    @property
    def arithmetic_cycles(self) -> float:
        return sum(phase.cycles(*self.boxes[number : number + 2]) for number, phase in enumerate(self.phases))

    @cached_property
    def cycles(self) -> float:
        """Of the whole job on one core."""
        scratch = sum(self.scratch_parts)
        trip = costs.share_beyond(scratch, costs.FIRST_CACHE) * costs.SECOND_CACHE_TRIP
        trip += costs.share_beyond(scratch, costs.SECOND_CACHE) * costs.THIRD_CACHE_TRIP
        tile = costs.TILE + self.arithmetic_cycles + scratch / costs.CACHE_LINE * trip
        return math.prod(self.tiles) * (tile + self._memory_cycles)

    @property
    def _memory_cycles(self) -> float:
        first, box = self.phases[0], self.boxes[0]
        inputs = [axis.input_length for axis in self.grid.axes]
        outputs = [axis.output_length for axis in self.grid.axes]
        # What a tile shares with its neighbour is still in cache.
        fresh = [min(n, length / tiles) for n, length, tiles in zip(box, inputs, self.tiles, strict=True)]
        read = math.prod(fresh) * first.source_dtype.itemsize
        written = math.prod(self.tile) * first.problem.post_ops.dtype.itemsize
        lines = (read + written) * self.grid.channels / costs.CACHE_LINE
        return lines * costs.MEMORY + (_breaks(box, inputs) + _breaks(self.tile, outputs)) * costs.RUN_START


def _breaks(box: Extents, lengths: list[int]) -> int:
    """How often a walk through `box` jumps in memory."""
    cut = max((axis for axis, length in enumerate(lengths) if box[axis] < length), default=0)
    return math.prod(box[:cut]) - 1


def best_plan(problem: Problem, target: Target) -> Plan:
    return min(candidate_plans(problem, target), key=_duration)


def candidate_plans(problem: Problem, target: Target, limit: int | None = _PIPELINES_TO_TILE) -> list[Plan]:
    """The `limit` most promising pipelines, each with its best tile."""
    untiled = [
        Plan(phases, tuple(axis.output_length for axis in grid.axes))
        for grid in grids(problem)
        for phases in _pipelines(problem, grid, target)
    ]
    untiled.sort(key=lambda plan: plan.arithmetic_cycles)
    if limit is not None:
        most_cycles = _HOPELESS * untiled[0].arithmetic_cycles
        untiled = [plan for plan in untiled[:limit] if plan.arithmetic_cycles < most_cycles]
    return [min(_ever_smaller_tiles(plan), key=_duration) for plan in untiled]


def _duration(plan: Plan) -> float:
    """Cores finish up to a tile apart."""
    return plan.cycles * (1 / processor_count() + 0.5 / math.prod(plan.tiles))


def _ever_smaller_tiles(plan: Plan) -> Iterator[Plan]:
    """Halves the tile along whichever axis is best, until that has clearly stopped paying."""
    best = math.inf
    while _duration(plan) < 1.3 * best:
        yield plan
        best = min(best, _duration(plan))
        if not (smaller := smaller_tiles(plan)):
            return
        plan = min(smaller, key=_duration)


def smaller_tiles(plan: Plan) -> list[Plan]:
    tiles = (_halved(plan, axis) for axis in range(len(plan.tile)))
    return [Plan(plan.phases, tile) for tile in tiles if tile != plan.tile]


def _halved(plan: Plan, axis: int) -> Extents:
    length, present = plan.grid.axes[axis].output_length, plan.tile[axis]
    limit = power_of_two_within(max(present - 1, 1))
    size = ceil_div(length, ceil_div(length, limit))  # evens the tiles out
    if axis == plan.grid.row_axis:
        fewest_pixels = ceil_div(_MIN_TILE_COLUMNS, plan.grid.channels)
        if limit < fewest_pixels:
            return plan.tile
        size = min(max(round_up(size, 16), fewest_pixels), present)
    return (*plan.tile[:axis], size, *plan.tile[axis + 1 :])


def _pipelines(problem: Problem, grid: Grid, target: Target) -> Iterator[tuple[Phase, ...]]:
    @cache
    def phase(kind: type[Phase], axes: tuple[int, ...], source_dtype: np.dtype) -> Phase:
        return kind(problem, grid, target, axes, source_dtype)

    for kinds in _phase_kinds(problem, grid):
        phases, dtype = [], problem.source_dtype
        for kind, axes in kinds:
            phases.append(phase(kind, axes, dtype))
            dtype = problem.stored_dtype(phases[-1].rounding)
        if phases[0].reach <= grid.row.input_length * grid.channels:
            yield tuple(phases)


def _phase_kinds(problem: Problem, grid: Grid) -> Iterator[list[tuple[type[Phase], tuple[int, ...]]]]:
    """Each pipeline, as the class and the axes of its phases."""
    copy = BlendRows, ()
    row_kinds: list[type[Phase]] = [PermuteRows]
    if grid.row.table and grid.channels <= MAX_CHANNELS and not problem.copies:
        row_kinds.append(TransposedRows)
    if grid.row.table and grid.channels >= MIN_CHANNELS:
        row_kinds.append(BlendPixels)
    for groups, row_kind in itertools.product(_orders(problem, grid), row_kinds):
        kinds = [(row_kind if axes == (grid.row_axis,) else BlendRows, axes) for axes in groups]
        if not kinds or kinds[-1][0] is TransposedRows:
            kinds.append(copy)
        yield kinds
        # A copy to scratch converts each sample just once, and gives a short row room to be overread.
        if kinds[0][0] is not BlendRows:
            yield [copy, *kinds]


def _orders(problem: Problem, grid: Grid) -> Iterator[list[tuple[int, ...]]]:
    """The ways to share the resized axes out over consecutive phases."""
    taps = {grid.number_of(each): each.table.taps for each in problem.passes}
    if problem.is_ordered:
        yield [(axis,) for axis in taps]
        return

    def shares(axes: frozenset[int]) -> Iterator[list[tuple[int, ...]]]:
        if not axes:
            yield []
        for count in range(1, len(axes) + 1):
            for first in itertools.combinations(sorted(axes), count):
                is_short = math.prod(taps[axis] for axis in first) <= MAX_UNROLLED_TAPS
                if count == 1 or (is_short and grid.row_axis not in first):
                    yield from ([first, *rest] for rest in shares(axes - set(first)))

    yield from shares(frozenset(taps))
