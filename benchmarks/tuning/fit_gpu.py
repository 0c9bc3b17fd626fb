"""Times plans of CUDA resizes, and fits their prices: `python -m benchmarks.tuning.fit_gpu --help`."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import numpy as np

from benchmarks.tuning.command import main
from benchmarks.tuning.gpu_timer import GpuTimer, gpu_name
from benchmarks.tuning.model import Machine, Prices, Settings
from jaxops.resizing.kernels.cuda import costs
from jaxops.resizing.kernels.cuda.demands import Demands, PhaseDemands, demands
from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.resizing.kernels.cuda.moves import is_usable, moves
from jaxops.resizing.kernels.cuda.plan import Phase, Plan
from jaxops.resizing.kernels.cuda.planner import best_plan, views
from jaxops.resizing.kernels.problem import Problem
from jaxops.runtime.cuda import driver
from jaxops.runtime.cuda.device import Gpu

_MOST_PHASES = 5  # with the two that realign


class GpuModel:
    platform = "gpu"
    prices = costs.PRICES
    rounds = 5
    byte_ranges: ClassVar = [(4e6, 150e6), (150e6, 400e6), (280e6, 400e6)]

    def machine(self) -> Machine:
        gpu = driver.gpu_or_reason()
        if isinstance(gpu, str):
            raise SystemExit(gpu)
        return {"hardware": gpu_name(), "gpu": gpu}

    def chosen(self, problem: Problem, prices: Prices) -> Plan:
        cost = functools.partial(costs.cycles, gpu=driver.gpu_or_reason(), prices=prices)
        return best_plan(problem, cost)

    def neighbour(self, plan: Plan, rng: np.random.Generator) -> Plan:
        options = moves(plan)
        for number in rng.integers(len(options), size=2):
            if is_usable(moved := options[number].apply(plan)):
                plan = moved
        return plan

    def settings(self, plan: Plan) -> Settings:
        return [plan.grid.channels, *plan.settings]

    def timers(self, plans: Sequence[Plan]) -> list[Callable[[], float]]:
        kernels = [write_kernel(plan, driver.gpu_or_reason()) for plan in plans]
        return self._timer.timers(kernels, 1 + len(plans[0].problem.operand_shapes))

    def demands(self, problem: Problem, settings: Sequence[Settings], machine: Machine) -> list[Demands]:
        problem, grids = views(problem)
        by_channels, found = {grid.channels: grid for grid in grids}, []
        for channels, phases, tile, *others in settings:
            phases = tuple(Phase(tuple(axes), *fields) for axes, *fields in phases)
            plan = Plan(problem, by_channels[channels], phases, tuple(tile), *others)
            found.append(_padded(demands(plan, Gpu(*machine["gpu"]))))
        return found

    def cycles(self, demands: Demands, prices: Prices) -> jax.Array:
        return costs.priced(demands, prices)

    def as_source(self, prices: Prices) -> str:
        return f"PRICES = {json.dumps(prices, indent=4)}"

    @functools.cached_property
    def _timer(self) -> GpuTimer:
        return GpuTimer()


def _padded(asked: Demands) -> Demands:
    """Gives all plans one structure. The first phase names every term."""
    work, traffic, waits = (dict.fromkeys(terms, 0.0) for terms in asked.phases[0][2:])
    idle = PhaseDemands(0, 0, work, traffic, waits)
    phases = [
        each._replace(work=work | each.work, traffic=traffic | each.traffic, waits=waits | each.waits)
        for each in asked.phases
    ]
    return asked._replace(phases=phases + [idle] * (_MOST_PHASES - len(phases)))


if __name__ == "__main__":
    main(GpuModel())
