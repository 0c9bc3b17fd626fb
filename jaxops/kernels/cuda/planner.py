"""Searches for the plan with the lowest predicted time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxops.kernels.cuda.device import MAX_BLOCKS, MAX_SHARED_BYTES, VECTOR_BYTES
from jaxops.kernels.cuda.plan import Plan, Stage, ceil_div, round_up
from jaxops.kernels.grid import Grid, grid_views
from jaxops.kernels.problem import Problem

Cost = Callable[[Plan], float]

_THREADS = (64, 128, 256)
_MAX_LANES = 16
_MAX_RUN = 64
_MAX_SLIDING_TAPS = 12
_MAX_SLIDING_SAMPLES = 200  # in the code that fills a window
_MAX_POST_OP_STEPS = 512  # in the code for all lanes together
_MAX_TILE = 2**16
_FIRST_TILE_BYTES = 16 * 1024
_WIDE_PIXEL, _NARROW_PIXEL = 4, 256
_PRUNING = (2.5, 1.5, 1.25, 1.1, 1.05)  # how far behind a pipeline may be, after each round of improvements
_UNUSABLE = 1e30


def best_plan(problem: Problem, cost: Cost) -> Plan:
    """Improves a first plan for each pipeline, step by step, and drops those that fall behind."""
    searches = [_Search(plan, cost) for plan in first_plans(problem)]
    for margin in _PRUNING:
        for search in searches:
            search.improve()
        best = min(search.cost for search in searches)
        searches = [search for search in searches if search.cost <= best * margin]
        searches = sorted(searches, key=lambda search: search.cost)[:6]
    return searches[0].plan


class _Search:
    def __init__(self, plan: Plan, cost: Cost) -> None:
        self._price, self._seen = cost, {(plan.stages, plan.tile, plan.threads)}
        self.plan, self.cost = plan, self._cost(plan)

    def improve(self) -> None:
        for move in moves(self.plan):
            while (plan := move(self.plan)) and (
                key := (plan.stages, plan.tile, plan.threads)
            ) not in self._seen:
                self._seen.add(key)
                if (cost := self._cost(plan)) >= self.cost:
                    break
                self.plan, self.cost = plan, cost

    def _cost(self, plan: Plan) -> float:
        return self._price(plan) if is_usable(plan) else _UNUSABLE


def first_plans(problem: Problem) -> Iterator[Plan]:
    """One plan for each view of the data and each way to group the passes. One stage always fits."""
    passes = tuple(each._replace(table=each.table.moving_forward()) for each in problem.passes)
    problem = replace(problem, passes=passes)
    by_channel, by_pixel = grid_views(problem)
    channels = by_channel.row.output_length
    for grid in (by_channel, by_pixel):
        if grid is None or (
            by_pixel and (channels > _NARROW_PIXEL if grid is by_pixel else channels < _WIDE_PIXEL)
        ):
            continue
        for groups in _groupings(problem, grid):
            if plan := _first_plan(problem, grid, groups):
                yield plan


def is_usable(plan: Plan) -> bool:
    first, last = plan.stages[0], plan.stages[-1]
    return (
        all(_is_usable(plan, stage) for stage in plan.stages)
        and (plan.grid.row_axis in first.axes or first.width * plan.dtypes[0].itemsize <= VECTOR_BYTES)
        and last.width * plan.dtypes[-1].itemsize <= VECTOR_BYTES * (1 if plan.realigns else 2)
        and last.width <= plan.boxes[-1][-1]
        and (last.lanes == 1 or last.lanes * len(plan.problem.post_ops.steps) <= _MAX_POST_OP_STEPS)
        and plan.launch.shared_bytes <= MAX_SHARED_BYTES
        and plan.launch.blocks <= MAX_BLOCKS
    )


def moves(plan: Plan) -> list[Callable[[Plan], Plan | None]]:
    """Small changes to a plan. Each gives None where it would leave the range of a setting."""

    def move(tile: dict[int, int], stages: range = range(0), threads: int = 0, **factors: int) -> Callable:
        return lambda plan: _changed(plan, tile, stages, threads, factors)

    axes = [number for number, axis in enumerate(plan.grid.axes) if axis.output_length > 1]
    every, row, changes = range(len(plan.stages)), plan.grid.row_axis, []
    for sign in (1, -1):
        for one in (range(number, number + 1) for number in every):
            changes += [move({}, one, **{setting: sign}) for setting in ("slides", "run", "width", "groups")]
            changes += [move({}, one, width=sign, groups=-sign), move({}, one, width=sign, run=-sign)]
            changes += [move({}, one, groups=sign, run=-sign)]
        changes += [move({axis: sign}) for axis in axes]
        changes += [move({axis: sign}, every, run=sign) for axis in axes if axis != row]
        changes += [move({row: sign}, every, groups=sign), move({row: sign}, every, width=sign)]
        changes += [move({}, threads=sign), move({}, every, threads=sign, run=-sign)]
        changes += [move({axis: sign}, threads=sign) for axis in axes]
    return changes + [move({grown: 1, shrunk: -1}) for grown, shrunk in itertools.permutations(axes, 2)]


def _groupings(problem: Problem, grid: Grid) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Each way to deal the passes to stages, with and without a stage that first copies the input."""
    numbers = {axis.members[0]: number for number, axis in enumerate(grid.axes) if axis.table}
    axes = [numbers[each.axis] for each in problem.passes]
    if not axes:
        yield ((),)
        return
    found = {}
    for order in [axes] if problem.is_ordered else itertools.permutations(axes):
        for cuts in itertools.product((False, True), repeat=len(axes) - 1):
            bounds = [0, *(place for place, cut in enumerate(cuts, 1) if cut), len(axes)]
            groups = [order[start:stop] for start, stop in itertools.pairwise(bounds)]
            found[tuple(tuple(g if problem.is_ordered else sorted(g, reverse=True)) for g in groups)] = None
    for grouping in found:
        yield grouping
        if len(grouping) < 3 and (grid.row_axis in grouping[0] or len(grouping) == 1):
            yield ((), *grouping)


def _first_plan(problem: Problem, grid: Grid, groups: tuple[tuple[int, ...], ...]) -> Plan | None:
    leading = range(grid.row_axis)
    longest = max(
        leading, key=lambda axis: (grid.axes[axis].table is not None, grid.axes[axis].output_length)
    )
    walks = [next((axis for axis in reversed(axes) if axis in leading), longest) for axes in groups]
    stages = tuple(Stage(axes, walk) for axes, walk in zip(groups, walks, strict=True))
    plan = Plan(
        problem, grid, stages, tuple(_tile_size(grid, axis, 1) for axis in range(len(grid.axes))), 128
    )

    def changed(tile: dict[int, int], stages: range = range(0), **factors: int) -> Plan:
        other = _changed(plan, tile, stages, 0, factors)
        return other if other and is_usable(other) else plan

    def size(plan: Plan) -> int:
        return sum(math.prod(plan.boxes[end]) * plan.dtypes[end].itemsize for end in (0, -1))

    # Rows first, then the resized axes in turn, and then the others.
    resized = [axis for axis in reversed(leading) if grid.axes[axis].table]
    turns = [grid.row_axis] * 2 + [*resized, grid.row_axis] * 4 + resized * 12
    for axis in [*turns, *(axis for axis in reversed(range(len(grid.axes))) for _ in range(14))]:
        if size(plan) < _FIRST_TILE_BYTES or plan.launch.blocks > MAX_BLOCKS:
            plan = (
                changed({axis: 1}) if is_usable(plan) else _changed(plan, {axis: 1}, range(0), 0, {}) or plan
            )
    for number in range(len(stages)):
        for setting in ("width", "width", "run", "run", "run", "slides"):
            plan = changed({}, range(number, number + 1), **{setting: 1})
    return plan if is_usable(plan) else None


def _is_usable(plan: Plan, stage: Stage) -> bool:
    if not (stage.width and stage.groups and stage.lanes <= _MAX_LANES and 1 <= stage.run <= _MAX_RUN):
        return False
    if not stage.slides:
        return True
    return (
        stage.axes[-1:] == (stage.walk,)
        and plan.taps(stage.walk) <= _MAX_SLIDING_TAPS
        and stage.lanes * math.prod(map(plan.taps, stage.axes)) <= _MAX_SLIDING_SAMPLES
        and plan.grid.axes[stage.walk].moves_forward
    )


def _changed(
    plan: Plan, tile: dict[int, int], stages: range, threads: int, signs: dict[str, int]
) -> Plan | None:
    """Doubles what has the sign 1, and halves what has -1."""

    def scaled(number: int, sign: int) -> int:
        return number * 2 if sign > 0 else number // 2 if sign < 0 else number

    sizes = list(plan.tile)
    for axis, sign in tile.items():
        sizes[axis] = _tile_size(plan.grid, axis, scaled(1 << (sizes[axis] - 1).bit_length(), sign))
    changed = list(plan.stages)
    for number in stages:
        stage = changed[number]
        changed[number] = stage._replace(
            **{name: scaled(getattr(stage, name), sign) for name, sign in signs.items() if name != "slides"},
            slides=signs["slides"] > 0 if "slides" in signs else stage.slides,
        )
    if scaled(plan.threads, threads) not in _THREADS:
        return None
    return Plan(plan.problem, plan.grid, tuple(changed), tuple(sizes), scaled(plan.threads, threads))


def _tile_size(grid: Grid, axis: int, most: int) -> int:
    """Splits an axis evenly. Along a row, tiles hold whole vectors of any width."""
    length = grid.axes[axis].output_length
    size = ceil_div(length, ceil_div(length, min(max(most, 1), _MAX_TILE)))
    if axis == grid.row_axis:
        elements = 2 * _MAX_LANES if size * grid.channels >= 128 else _MAX_LANES
        size = round_up(size, elements // math.gcd(elements, grid.channels))
    return min(size, length)
