"""One resize through each way of calling it, and what its kernel costs to generate and to run."""

import statistics

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.timing import Table, jitted, race, seconds
from benchmarks.workloads import Workload

CASES = [
    Workload("float32", 2, 3, (32, 32), (48, 48), "linear", True),
    Workload("float32", 64, 3, (96, 96), (61, 61), "cubic", True, antialias=True),
    Workload("float32", 4, 21, (300, 400), (450, 600), "linear", False),
]


def compare_interfaces():
    names = ["jit", "eager", "eager on NumPy", "vmap", "jit(grad)", "eager grad"]
    table = Table("Interfaces, microseconds per call", ["Workload", *names])
    for workload in CASES:
        host = workload.data()
        x = jax.device_put(host)
        gradient = jax.grad(lambda x, workload=workload: workload.resize(x).sum())
        runs = [
            jitted(workload.resize, x),
            lambda workload=workload, x=x: workload.resize(x).block_until_ready(),
            lambda workload=workload, host=host: workload.resize(host).block_until_ready(),
            jitted(jax.vmap(workload.resize), x[:, None]),
            jitted(gradient, x),
            lambda gradient=gradient, x=x: gradient(x).block_until_ready(),
        ]
        times = race(dict(zip(names, runs, strict=True)))
        table.row(workload, *(1e3 * times[name] for name in names))


def measure_generation():
    """Lowering builds the tables, plans, writes the IR and runs LLVM. XLA then compiles around the call."""
    measures = {
        "Generating the kernel, ms": [],
        "XLA's compilation, ms": [],
        "Scratch for all threads, KB": [],
    }
    for workload in workloads.EVERYDAY + workloads.chosen():
        if len(workload.size) == 2:
            x = jax.ShapeDtypeStruct(workload.shape(workload.spatial), jax.numpy.dtype(workload.dtype))
            traced = jax.jit(workload.resize).trace(x)
            values = 1e3 * seconds(traced.lower), 1e3 * seconds(traced.lower().compile)
            scratch = traced.lower().compile().memory_analysis().temp_size_in_bytes / 1024
            for column, value in zip(measures.values(), (*values, scratch), strict=True):
                column.append(value)
    table = Table("First calls on images", ["Measure", "Median", "Largest"])
    for name, values in measures.items():
        table.row(name, statistics.median(values), float(np.max(values)))


def main():
    measure_generation()
    compare_interfaces()
