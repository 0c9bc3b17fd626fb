"""Times candidate plans on the present machine, with a process on each core, and stores the results."""

import functools
import json
import lzma
import multiprocessing
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tuning import cases
from benchmarks.tuning.cases import Case
from benchmarks.tuning.model import Machine, Model, Settings
from jaxops.resizing.kernels.problem import Problem

FOLDER = Path(__file__).with_name("timings")

PLANS = 28  # for each problem, at most
_SEARCHES = 10
_DROPPED_SHARE = 0.25


class Record(NamedTuple):
    """The first plan is the one that the planner picked when they were timed."""

    case: Case
    plans: list[Settings]
    microseconds: list[float]


class Timings(NamedTuple):
    machine: Machine
    seed: int
    records: list[Record]

    def save(self, path: Path) -> None:
        records = [[case.as_json(), *others] for case, *others in self.records]
        path.write_bytes(lzma.compress(json.dumps(self._replace(records=records)._asdict()).encode()))

    @classmethod
    def load(cls, path: Path) -> "Timings":
        stored = cls(**json.loads(lzma.decompress(path.read_bytes())))
        records = [Record(Case.from_json(case), *others) for case, *others in stored.records]
        return stored._replace(records=records)


def measure(model: Model, seed: int, seconds: float, photo_share: float) -> Timings:
    os.environ["JAX_PLATFORMS"] = "cpu"  # The workers only trace, so JAX need not take a GPU's memory.
    machine, cores = model.machine(), sorted(os.sched_getaffinity(0))
    work = functools.partial(_work, model, seed, photo_share, time.time() + seconds, cores)
    with multiprocessing.get_context("spawn").Pool(len(cores)) as pool:
        records = [record for share in pool.map(work, cores, chunksize=1) for record in share]
    return Timings(machine, seed, records)


def candidates(model: Model, problem: Problem, rng: np.random.Generator) -> list[Any]:
    """The planner's pick, its picks at wrong prices, and their neighbours: what a refit might lead it to."""
    picks = [model.chosen(problem, model.prices)]
    for _ in range(_SEARCHES):
        prices = {name: price * _error(rng) for name, price in model.prices.items()}
        picks.append(model.chosen(problem, prices))
    plans = {str(model.settings(plan)): plan for plan in picks}
    for _ in range(4 * PLANS):
        if len(plans) < PLANS:
            plan = model.neighbour(list(plans.values())[rng.integers(len(plans))], rng)
            plans.setdefault(str(model.settings(plan)), plan)
    return list(plans.values())


def _error(rng: np.random.Generator) -> float:
    return 1e-6 if rng.random() < _DROPPED_SHARE else rng.lognormal(0, 0.8)


def _work(
    model: Model, seed: int, photo_share: float, deadline: float, cores: list[int], core: int
) -> list[Record]:
    records = []
    for number, case in enumerate(cases.drawn(seed, model.byte_ranges, photo_share)):
        if time.time() > deadline:
            break
        if cores[number % len(cores)] == core:
            os.sched_setaffinity(0, cores)  # The CPU's planner counts them.
            plans = candidates(model, case.problem(), np.random.default_rng([seed, number]))
            os.sched_setaffinity(0, [core])
            records.append(Record(case, list(map(model.settings, plans)), _microseconds(model, plans)))
    return records


def _microseconds(model: Model, plans: list[Any]) -> list[float]:
    """Machines drift, so the plans take turns. Interference only ever adds time, so the best turn counts."""
    timers = model.timers(plans)
    rounds = [[timer() for timer in timers] for _ in range(model.rounds)]
    return [float(f"{1e6 * seconds:.4g}") for seconds in np.min(rounds, axis=0)]
