"""Each public function through each way of calling it, and what a resize kernel costs to generate."""

import functools
import statistics

import jax
import numpy as np

import jaxops
import layouts
from benchmarks import workloads
from benchmarks.timing import Table, jitted, race, seconds
from benchmarks.workloads import Workload
from fusion_rules import optimize
from jaxops import conventions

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


def other_functions():
    """Each takes float32 data of shape (N, 32, H, W)."""
    params = jaxops.QParams(0.05, 3)

    def blocked(x):
        return layouts.pack(x, "b_fs_yx_fsv16", "NCHW")

    return {
        "interpolate": lambda x: jaxops.interpolate(x, mode="cubic", scales=(0.7, 0.7), axes=(2, 3)),
        "torch_interpolate": lambda x: conventions.torch_interpolate(x, scale_factor=0.7, mode="bilinear"),
        "pack": lambda x: blocked(x).data,
        "pack, resize": lambda x: jaxops.resize(blocked(x), scale=0.7).data,
        "add": lambda x: jaxops.add(x, x),
        "activation": lambda x: jaxops.activation(x, "hard_swish"),
        "fake_quantize": lambda x: jaxops.fake_quantize(x, -1.0, 1.0, -1.0, 1.0),
        "quantize, dequantize": lambda x: jaxops.dequantize(jaxops.quantize(x, params)),
        "optimize(resize, relu)": optimize(lambda x: jax.nn.relu(jaxops.resize(x, scale=0.7, axes=(2, 3)))),
    }


def compare_other_functions():
    names = ["jit", "eager", "vmap", "jit(grad)"]
    table = Table("Other functions, microseconds per call", ["Function", "Shape", *names, "First call, ms"])
    for shape in ((1, 32, 10, 10), (4, 32, 150, 150)):
        x = jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))
        for title, function in other_functions().items():
            first_call = seconds(functools.partial(jitted, function, x))
            runs = [
                jitted(function, x),
                lambda function=function, x=x: function(x).block_until_ready(),
                jitted(jax.vmap(function), x[:, None]),
                jitted(lambda x, y, function=function: jax.vjp(function, x)[1](y)[0], x, function(x)),
            ]
            times = race(dict(zip(names, runs, strict=True)))
            table.row(title, shape, *(1e3 * times[name] for name in names), 1e3 * first_call)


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
    compare_other_functions()
