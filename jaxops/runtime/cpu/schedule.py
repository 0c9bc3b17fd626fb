"""How many tasks a kernel has, and how many threads they are worth."""

import os
from typing import NamedTuple

_CYCLES_PER_WORKER = 60_000  # less work than this is done before a sleeping thread would have woken


def processor_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Schedule(NamedTuple):
    """The start of a kernel's constants, which tells the runtime how to run it."""

    tasks: int
    workers: int
    scratch_bytes: int  # for each worker
    result_bytes: int

    @classmethod
    def of(cls, tasks: int, cycles: float, scratch_bytes: int, result_bytes: int) -> "Schedule":
        workers = max(1, min(tasks, processor_count(), int(cycles / _CYCLES_PER_WORKER)))
        return cls(tasks, workers, scratch_bytes, result_bytes)
