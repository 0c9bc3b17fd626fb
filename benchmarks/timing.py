"""Side-by-side timing. Machines drift, so contestants take turns and only ratios from one run count."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_ROUNDS = 3
_TURN_SECONDS = 0.06
_PAUSE_SECONDS = 0.03  # lets the previous contestant's spinning threads go to sleep


def race(contestants: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Milliseconds per call: the median within a turn, and the best of each contestant's turns."""
    best = dict.fromkeys(contestants, float("inf"))
    for run in contestants.values():
        run()
    for _ in range(_ROUNDS):
        for name, run in contestants.items():
            time.sleep(_PAUSE_SECONDS)
            times = [seconds(run)]
            while sum(times) < _TURN_SECONDS:
                times.append(seconds(run))
            best[name] = min(best[name], 1e3 * statistics.median(times))
    return best


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def jitted(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """A contestant that calls `function` as users do: under jit, on device arrays, waiting for the result."""
    compiled, args = jax.jit(function), jax.device_put(args)
    if isinstance(compiled(*args), jax.Array):
        return lambda: compiled(*args).block_until_ready()
    return lambda: jax.block_until_ready(compiled(*args))


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def summary(ratios: Sequence[float]) -> str:
    return f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst row {min(ratios):.2f}x"


class Table:
    """Prints a Markdown table row by row, so that long runs show progress."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)

    def row(self, *cells: Any) -> None:
        texts = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)
