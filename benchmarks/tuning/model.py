"""`Model`: what timing and fitting need to know of one platform's planner."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from jaxops.resizing.kernels.problem import Problem

Prices = dict[str, float]
Settings = list  # what tells a plan from the others of its problem, as JSON
Machine = dict[str, Any]  # the "hardware" by name, and what the planner knows of it


class Model(Protocol):
    platform: str
    prices: Prices  # those in the source
    byte_ranges: list[tuple[float, float]]  # of the problems to time
    rounds: int  # how often each plan is timed

    def machine(self) -> Machine:
        """The present one."""

    def chosen(self, problem: Problem, prices: Prices) -> Any:
        """The plan that the planner picks at these prices."""

    def neighbour(self, plan: Any, rng: np.random.Generator) -> Any: ...

    def settings(self, plan: Any) -> Settings: ...

    def timers(self, plans: Sequence[Any]) -> list[Callable[[], float]]:
        """Compiles the plans of one problem. A timer runs its plan, and returns the seconds that it took."""

    def demands(self, problem: Problem, settings: Sequence[Settings], machine: Machine) -> list[Any]:
        """For each plan, a tree of the amounts that have prices."""

    def cycles(self, demands: Any, prices: Prices) -> Any:
        """Each amount in `demands` is an array, over many plans."""

    def as_source(self, prices: Prices) -> str: ...


def noise(byte_count: int) -> np.ndarray:
    """Bytes that are ordinary numbers in every dtype."""
    return np.resize(np.random.default_rng(0).integers(0x38, 0x44, 1 << 20, np.uint8), byte_count)
