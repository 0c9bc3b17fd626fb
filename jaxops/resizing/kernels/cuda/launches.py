"""Turns a problem into kernel launches: nearly always one, and more where one would leave the GPU idle."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cuda import costs
from jaxops.resizing.kernels.cuda.plan import Plan
from jaxops.resizing.kernels.cuda.planner import best_plan
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.resampling import TabledPass
from jaxops.resizing.taps import TapTable
from jaxops.runtime.cuda.device import Gpu

_MANY_TAPS = 64  # from here on, a tile's window may outgrow shared memory
_LONG_SUM = 256  # from here on, one thread for each output may be too few
_CLEAR_GAIN = 1.3


def launches(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Each plan works on the last one's result."""
    cost = functools.partial(costs.cycles, gpu=gpu)
    best = [best_plan(problem, cost)]
    for parts in _splits(problem):
        plans = [best_plan(part, cost) for part in parts]
        if sum(map(cost, plans)) * _CLEAR_GAIN < sum(map(cost, best)):
            best = plans
    return best


def _splits(problem: Problem) -> Iterator[list[Problem]]:
    most_taps = max((each.table.taps for each in problem.passes), default=0)
    if most_taps >= _MANY_TAPS and len(problem.passes) > 1:
        yield problem.split([(each,) for each in problem.passes])
    if most_taps >= _LONG_SUM:
        yield problem.split([(part,) for each in problem.passes for part in in_pieces(each)])


def in_pieces(whole: TabledPass) -> list[TabledPass]:
    """A pass with long sums as two: one sums pieces of each window, and one adds those up."""
    table = whole.table
    if table.taps < _LONG_SUM:
        return [whole]
    length = math.isqrt(table.taps)
    count, outputs = ceil_div(table.taps, length), table.output_length
    weights = np.pad(table.weights, ((0, 0), (0, count * length - table.taps))).reshape(-1, length)
    first = (table.first[:, None] + length * np.arange(count)).reshape(-1)
    pieces = TapTable(table.input_length, first, weights).trimmed()
    totals = TapTable(outputs * count, count * np.arange(outputs), np.ones((outputs, count)))
    return [TabledPass(whole.axis, pieces, None), whole._replace(table=totals)]
