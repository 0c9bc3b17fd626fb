"""Searches for the plan with the lowest predicted time."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxops.resizing.kernels.cuda.moves import Move, is_usable, moves, tile_size
from jaxops.resizing.kernels.cuda.plan import Phase, Plan
from jaxops.resizing.kernels.grid import Grid, grid_views
from jaxops.resizing.kernels.problem import Problem
from jaxops.runtime.cuda.device import MAX_BLOCKS

Cost = Callable[[Plan], float]
Grouping = tuple[tuple[int, ...], ...]  # the axes of each phase

_FIRST_TILE_BYTES = 16 * 1024
_NARROW_PIXEL = 256
# After each round of improvements: how many searches go on, and how far behind the best they may be.
_PRUNING = ((8, 2.0), (5, 1.3), (3, 1.15), (2, 1.1), (1, 1.0))


def best_plan(problem: Problem, cost: Cost) -> Plan:
    """Improves a first plan for each pipeline, step by step, and drops those that fall behind."""
    searches = [Search(plan, cost) for plan in first_plans(problem)]
    for count, margin in _PRUNING:
        for search in searches:
            search.improve()
        searches.sort(key=lambda search: search.cost)
        searches = [search for search in searches[:count] if search.cost <= searches[0].cost * margin]
    return searches[0].plan


class Search:
    def __init__(self, plan: Plan, cost: Cost) -> None:
        self.plan, self.cost = plan, cost(plan)
        self._predict, self._seen = cost, {plan.settings}

    def improve(self) -> None:
        """Repeats each move for as long as it helps."""
        for move in moves(self.plan):
            while (plan := move.apply(self.plan)).settings not in self._seen:
                self._seen.add(plan.settings)
                if not is_usable(plan) or (cost := self._predict(plan)) >= self.cost:
                    break
                self.plan, self.cost = plan, cost


def first_plans(problem: Problem) -> list[Plan]:
    """One for each view of the data and each way to group the passes, if it fits. One phase always does."""
    problem, grids = views(problem)
    plans = [_first_plan(problem, grid, groups) for grid in grids for groups in _groupings(problem, grid)]
    spreading = (Move([0], {"slides": -1, "spreads": 1}).apply(plan) for plan in plans)
    return list(filter(is_usable, [*plans, *spreading]))


def views(problem: Problem) -> tuple[Problem, list[Grid]]:
    """The problem with windows that move forward where they can, and the grids that suit it."""
    passes = tuple(each._replace(table=each.table.moving_forward()) for each in problem.passes)
    problem = replace(problem, passes=passes)
    return problem, grid_views(problem, _NARROW_PIXEL)


def _groupings(problem: Problem, grid: Grid) -> Iterator[Grouping]:
    """Each way to deal the passes to phases, with and without a phase that first copies the input."""
    axes = list(map(grid.number_of, problem.passes))
    if not axes:
        yield ((),)
        return
    found: dict[Grouping, None] = {}
    for order in [axes] if problem.is_ordered else itertools.permutations(axes):
        for cuts in itertools.product((False, True), repeat=len(axes) - 1):
            places = itertools.compress(range(1, len(axes)), cuts)
            groups = [order[start:stop] for start, stop in itertools.pairwise([0, *places, len(axes)])]
            if not problem.is_ordered:
                groups = [sorted(group, reverse=True) for group in groups]
            found[tuple(map(tuple, groups))] = None
    for grouping in found:
        yield grouping
        if len(grouping) < 3 and (grid.row_axis in grouping[0] or len(grouping) == 1):
            yield ((), *grouping)


def _first_plan(problem: Problem, grid: Grid, groups: Grouping) -> Plan:
    row, leading = grid.row_axis, range(grid.row_axis)
    resized = [axis for axis in reversed(leading) if grid.axes[axis].table]
    longest = max(resized or leading, key=lambda axis: grid.axes[axis].output_length)
    phases = [Phase(axes, next((a for a in reversed(axes) if a != row), longest)) for axes in groups]
    plan = Plan(problem, grid, tuple(phases), tuple(tile_size(grid, axis, 1) for axis in range(row + 1)), 256)

    # The tile grows along rows first, then along the resized axes in turn, and then along the others.
    turns = [row] * 2 + [*resized, row] * 4 + resized * 12
    turns += sorted([*leading, row] * 14, reverse=True)
    for axis in turns:
        size = sum(math.prod(plan.boxes[end]) * plan.dtypes[end].itemsize for end in (0, -1))
        has_too_many_blocks = plan.launch.blocks > MAX_BLOCKS
        if size >= _FIRST_TILE_BYTES and not has_too_many_blocks:
            break
        if is_usable(grown := Move(tile={axis: 1}).apply(plan)) or has_too_many_blocks:
            plan = grown
    for number, phase in enumerate(phases):
        lanes = "groups" if row in phase.axes else "width"
        for setting in (lanes, lanes, "run", "run", "run", "slides"):
            if is_usable(grown := Move([number], {setting: 1}).apply(plan)):
                plan = grown
    return plan
