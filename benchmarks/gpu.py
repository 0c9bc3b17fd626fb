"""`jaxops.resize` on an NVIDIA GPU, beside jax.image, torch and torch.compile; and `optimize` beside jit.

Compiling the peers takes most of the time, so several processes compile at once and then measure in turn.
"""

import contextlib
import math
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.timing import THREADS, Table, geometric_mean
from benchmarks.workloads import Workload

_BYTES = (280e6, 400e6)  # several times the L2 cache, and long enough to hide the cost of a call
_BYTES_PER_PROCESS, _JAX_SHARE = 14e9, 0.6  # torch has the rest
_ROUNDS, _TURN_SECONDS = 3, 0.01

EVERYDAY = [
    Workload("uint8", 48, 3, (1080, 1920), (224, 224), "linear", True, antialias=True),
    Workload("float32", 8, 21, (256, 256), (1024, 1024), "linear", False),
    Workload("bfloat16", 32, 128, (128, 128), (256, 256), "linear", True),
    Workload("float16", 16, 256, (100, 168), (200, 336), "nearest", False),
    Workload("float32", 4, 3, (1080, 1920), (2160, 3840), "cubic", False),
    Workload("float32", 32, 3, (720, 1280), (613, 1091), "cubic", False),
    Workload("float32", 32, 3, (1024, 1024), (299, 299), "cubic", False, antialias=True),
]


def drawn(seed, count):
    """The CPU's workloads, with batches that fill a GPU."""
    rng = np.random.default_rng(seed)
    for each in workloads.drawn(seed, count):
        yield replace(each, batch=math.ceil(each.batch * rng.uniform(*_BYTES) / each.bytes))


def photos(seed):
    rng = np.random.default_rng(seed)
    for side, mode in ((224, "linear"), (256, "cubic"), (384, "linear"), (518, "cubic")):
        height = int(rng.integers(600, 2200))
        spatial = height, round(height * rng.choice([3 / 4, 4 / 3, 3 / 2, 16 / 9]))
        batch = math.ceil(_BYTES[0] / (3 * math.prod(spatial)))
        yield Workload("uint8", batch, 3, spatial, (side, side), mode, True, antialias=True)


def small(seed):
    rng = np.random.default_rng(seed)
    for mode, channels in (("nearest", 16), ("linear", 3), ("linear", 21), ("cubic", 3)):
        spatial, size = (tuple(rng.integers(16, 128, 2).tolist()) for _ in range(2))
        yield Workload("float32", 1, channels, spatial, size, mode, channels == 3, antialias=True)


def milliseconds(contestants):
    """Per call, with the calls queued back to back: the best of each contestant's turns."""

    def turn(run, wait, calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        wait(result)
        return (time.perf_counter() - start) / calls

    for each in contestants.values():
        turn(*each, 2)
    calls = {name: math.ceil(_TURN_SECONDS / turn(*each, 2)) + 2 for name, each in contestants.items()}
    turns = [{name: turn(*each, calls[name]) for name, each in contestants.items()} for _ in range(_ROUNDS)]
    return {name: 1e3 * min(each[name] for each in turns) for name in contestants}


def _work(jobs, barrier, lock):
    """Nobody compiles while anybody measures."""
    from benchmarks.gpu_contests import release_memory

    results = {}
    for job in jobs:
        contest = None
        with _reporting_failure(job):
            contest = job and job[0](*job[1:])
        barrier.wait()
        with lock, _reporting_failure(job):
            if contest:
                results[job] = milliseconds(contest.contestants), contest.facts
            contest = None
            release_memory()
        barrier.wait()
    return results


@contextlib.contextmanager
def _reporting_failure(job):
    try:
        yield
    except Exception:
        print(f"FAILED: {job}\n{traceback.format_exc(limit=-3)}", flush=True)


def measure(jobs):
    """`{job: (milliseconds by contestant, facts)}`. A job is a contest's function and its arguments."""
    memory = jax.devices()[0].memory_stats()["bytes_limit"] / 0.75  # JAX's limit is that share of the card
    count = max(1, min(THREADS // 2, round(memory / _BYTES_PER_PROCESS)))
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION=str(_JAX_SHARE / count)
    )
    padded, context = [*jobs, *[None] * (-len(jobs) % count)], multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = manager.Barrier(count), manager.Lock()
        futures = [pool.submit(_work, padded[number::count], *shared) for number in range(count)]
        return {job: result for future in futures for job, result in future.result().items()}


def report_resizes(title, jobs, results, bytes_per_ms):
    peers = ["jax.image", "torch", "torch.compile"]
    table = Table(f"{title}, ms", ["Workload", "jaxops", *peers, "Floor", "Speed-up", "Over the floor"])
    speedups, excesses = [], []
    for job in filter(results.get, jobs):
        times, facts = results[job]
        best = [
            min((t for name, t in times.items() if name.split()[0] == peer), default=math.inf)
            for peer in peers
        ]
        floor = facts["bytes"] / bytes_per_ms
        speedups.append(min(best) / times["jaxops"])
        excesses.append(times["jaxops"] / floor)
        cells = (each if each < math.inf else "-" for each in best)
        table.row(job[1], times["jaxops"], *cells, floor, speedups[-1], excesses[-1])
    # A resize that skips inputs can beat the floor, which should not make up for the others.
    over = geometric_mean(max(each, 1) for each in excesses)
    print(
        f"\nSpeed-up: geometric mean {geometric_mean(speedups):.2f}x, worst row {min(speedups):.2f}x. "
        f"Over the floor: geometric mean {over:.2f}x, worst row {max(excesses):.2f}x."
    )


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu":
        print("The GPU benchmark is skipped, since JAX finds no GPU.")
        return
    from benchmarks import gpu_contests  # needs torch

    seed = workloads.SEED.value
    chosen = {"everyday workloads": EVERYDAY, f"seed {seed}": list(drawn(seed, workloads.COUNT.value))}
    sections = {
        f"Forward, {name}": [(gpu_contests.forward, w) for w in each] for name, each in chosen.items()
    }
    for name, each in chosen.items():
        sections[f"Backward, {name}"] = [(gpu_contests.backward, w) for w in each if w.dtype != "uint8"]
    sections["uint8 photos to normalised bfloat16"] = [(gpu_contests.normalised, w) for w in photos(seed)]
    smalls = [(gpu_contests.small, w) for w in small(seed)]
    programs = [(gpu_contests.program, name) for name in gpu_contests.PROGRAMS]
    resizes, copy = [job for jobs in sections.values() for job in jobs], (gpu_contests.copy,)
    jobs = [copy, *resizes, *programs, *smalls]
    results = measure(jobs)

    bytes_per_ms = results[copy][1]["bytes"] / min(results[copy][0].values())
    card = jax.devices()[0].device_kind
    print(f"\n{card}, JAX {jax.__version__}; a copy moves {bytes_per_ms / 1e9:.2f} TB/s.")
    for title, section in sections.items():
        report_resizes(title, section, results, bytes_per_ms)
    table = Table("Small inputs, microseconds", ["Workload", "jaxops", "jax.image", "Launches"])
    for job in filter(results.get, smalls):
        times, facts = results[job]
        table.row(job[1], 1e3 * times["jaxops"], 1e3 * times["jax.image"], facts["launches"])
    table = Table("Programs, ms", ["Program", "optimize", "jit alone", "Speed-up"])
    for job in filter(results.get, programs):
        times, _ = results[job]
        table.row(job[1], times["optimize"], times["jit"], times["jit"] / times["optimize"])
    seconds = [results[job][1]["first call"] for job in resizes if job in results]
    print(f"\nFirst call: median {np.median(seconds):.2f} s, longest {max(seconds):.2f} s.")
    if failures := len(jobs) - len(results):
        raise SystemExit(f"{failures} measurements failed, and are missing above.")
