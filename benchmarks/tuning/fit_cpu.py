"""Times plans of CPU resizes, and fits their prices: `python -m benchmarks.tuning.fit_cpu --help`."""

import ctypes
import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar
from unittest import mock

import numpy as np

from benchmarks.tuning.command import main
from benchmarks.tuning.model import Machine, Prices, Settings, noise
from jaxops.codegen import compiler
from jaxops.codegen.targets import TARGETS, Target, host_target
from jaxops.resizing.kernels.cpu import costs
from jaxops.resizing.kernels.cpu.grid import grids
from jaxops.resizing.kernels.cpu.kernel import write_kernel
from jaxops.resizing.kernels.cpu.permute import PermuteRows, Window
from jaxops.resizing.kernels.cpu.plan import Plan, best_plan, candidate_plans, smaller_tiles
from jaxops.resizing.kernels.cpu.tile import Phase
from jaxops.resizing.kernels.grid import Grid
from jaxops.resizing.kernels.problem import Problem

_KINDS = {kind.__name__: kind for kind in Phase.__subclasses__()}
_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64)


class CpuModel:
    """A plan runs on one core, while the other cores are busy with theirs."""

    platform = "cpu"
    prices: ClassVar = {name: price for name, price in vars(costs).items() if isinstance(price, float)}
    byte_ranges: ClassVar = [(0.2e6, 4e6), (4e6, 30e6)]
    rounds = 15

    def machine(self) -> Machine:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {"hardware": name[1] if name else "unknown", "target": host_target().name}

    def chosen(self, problem: Problem, prices: Prices) -> Plan:
        with mock.patch.multiple(costs, **prices):
            return best_plan(problem, host_target())

    def neighbour(self, plan: Plan, rng: np.random.Generator) -> Plan:
        if rng.random() < 0.3:
            options = candidate_plans(plan.phases[0].problem, host_target())
        else:
            options = [*smaller_tiles(plan), *_larger_tiles(plan)] or [plan]
        return options[rng.integers(len(options))]

    def settings(self, plan: Plan) -> Settings:
        return [plan.grid.channels, list(map(_phase_settings, plan.phases)), plan.tile]

    def timers(self, plans: Sequence[Plan]) -> list[Callable[[], float]]:
        problem = plans[0].phases[0].problem
        shapes = [problem.output_shape, problem.shape, *problem.operand_shapes]
        dtypes = [problem.post_ops.dtype, problem.input_dtype, *problem.post_ops.input_dtypes[1:]]
        buffers = [_aligned(noise(math.prod(s) * d.itemsize)) for s, d in zip(shapes, dtypes, strict=True)]
        compiled = functools.cache(compiler.Library)  # Tiles mostly share their code.

        def timer(plan: Plan) -> Callable[[], float]:
            kernel = write_kernel(plan)
            library = compiled(kernel.source, kernel.target.machine, "kernel")
            constants, scratch = _aligned(kernel.constants), _aligned(noise(kernel.schedule.scratch_bytes))

            def seconds() -> float:
                addresses = np.array([buffer.ctypes.data for buffer in buffers])
                pointers = [each.ctypes.data for each in (addresses, constants, scratch)]
                run, start = _KERNEL(library.entry), time.perf_counter()
                run(*pointers, 0, kernel.schedule.tasks)
                return time.perf_counter() - start

            return seconds

        return list(map(timer, plans))

    def demands(self, problem: Problem, settings: Sequence[Settings], machine: Machine) -> list[np.ndarray]:
        """Cycles are linear in the prices. So with unit vectors as prices, they count each term."""
        views = {grid.channels: grid for grid in grids(problem)}
        units = dict(zip(self.prices, np.eye(len(self.prices)), strict=True))
        target, known, counts = TARGETS[machine["target"]], {}, []
        with mock.patch.multiple(costs, **units):
            for channels, phases, tile in settings:
                key = str((channels, phases))
                if key not in known:
                    known[key] = tuple(_phase(problem, views[channels], target, each) for each in phases)
                counts.append(Plan(known[key], tuple(tile)).cycles)
        return counts

    def cycles(self, demands: np.ndarray, prices: Prices) -> np.ndarray:
        return sum(demands[..., number] * price for number, price in enumerate(prices.values()))

    def as_source(self, prices: Prices) -> str:
        return "\n".join(f"{name} = {price}" for name, price in prices.items())


def _larger_tiles(plan: Plan) -> list[Plan]:
    plans = []
    for number, axis in enumerate(plan.grid.axes):
        tile = list(plan.tile)
        tile[number] = min(2 * tile[number], axis.output_length)
        plans.append(Plan(plan.phases, tuple(tile)))
    return plans


def _phase_settings(phase: Phase) -> Settings:
    window = _window_settings(phase.window) if isinstance(phase, PermuteRows) else None
    return [type(phase).__name__, phase.axes, phase.source_dtype.name, window]


def _window_settings(window: Window) -> Settings:
    return [window.lanes, window.registers, window.dtype.name]


def _phase(problem: Problem, grid: Grid, target: Target, settings: Settings) -> Phase:
    kind, axes, dtype, window = settings
    phase = _KINDS[kind](problem, grid, target, tuple(axes), np.dtype(dtype))
    if window:  # It has to be the one that was timed, whichever is the cheapest now.
        vars(phase)["window"] = next(w for w in phase.possible_windows() if _window_settings(w) == window)
    return phase


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as XLA's buffers do."""
    room = np.empty(array.nbytes + costs.CACHE_LINE, np.uint8)
    copy = room[-room.ctypes.data % costs.CACHE_LINE :][: array.nbytes]
    copy[:] = array.view(np.uint8)
    return copy


if __name__ == "__main__":
    main(CpuModel())
