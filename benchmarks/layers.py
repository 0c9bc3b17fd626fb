"""Single layers under `optimize` beside XLA, and each network layer's share of the peak multiply-add rate."""

import collections
import functools
import math

import jax
import numpy as np
from jax import lax

from benchmarks import models, workloads
from benchmarks.timing import THREADS, Table, jitted, race, summary
from fusion_rules import optimize
from fusion_rules.graph.equations import nested_equations
from jaxops.codegen.targets import host_target
from jaxops.codegen.values import F32, multiply_add
from jaxops.layers.layer import Layer
from jaxops.runtime.cpu import calls
from jaxops.runtime.cpu.schedule import Schedule


def peak_rate():
    """Multiply-adds per millisecond, from a kernel that does nothing else."""
    target, tasks, trips, chains = host_target(), 64 * THREADS, 20_000, 12
    writer, lanes = calls.KernelWriter(target, Schedule(tasks, THREADS, 0, 0)), target.lanes(F32)
    code, x = writer.code, writer.input(0, F32)
    for task in code.range(writer.first_task, writer.stop_task):
        sums = [code.variable((x + chain).load(lanes)) for chain in range(chains)]
        for _ in code.range(0, trips):
            for total in sums:
                total.value = multiply_add(total.value, x.load(lanes), total.value)
        (writer.result(F32) + task * lanes).store(sum((total.value for total in sums[1:]), sums[0].value))
    call = functools.partial(
        calls.call, [].append, writer.finish(), jax.ShapeDtypeStruct((tasks, lanes), F32)
    )
    return tasks * trips * chains * lanes / race({"peak": jitted(call, np.zeros(64, F32))})["peak"]


def report_shares(name, peak):
    network = optimize(functools.partial(models.in_jax, name, models.load_weights(name)))
    equations = nested_equations(jax.make_jaxpr(network)(np.zeros((1, 224, 224, 3), F32)).jaxpr)
    layers = collections.Counter(
        (eqn.params["op"], tuple(each.aval.shape for each in eqn.invars))
        for eqn in equations
        if eqn.primitive.name == "fused" and isinstance(eqn.params["op"].anchor, Layer)
    )
    table = Table(
        f"The layers of {name}, each alone", ["Layer", "Count", "Method", "Microseconds", "Share of peak, %"]
    )
    for (op, shapes), count in layers.items():
        layer, run = op.anchor, jitted(op, *(np.full(shape, 0.1, F32) for shape in shapes))
        time = race({"layer": run})["layer"]
        down, across = layer.slides
        kind = "depthwise" if layer.weights and layer.is_lanewise else type(layer).__name__.lower()
        title = f"{down.size}x{across.size}/{across.stride} {kind}, {layer.shape[1:]} to {layer.features}"
        tile = getattr(layer.weights, "tile", None)
        method = f"Winograd {tile}x{tile}" if tile else "direct"
        table.row(title, count, method, 1e3 * time, 100 * layer.multiply_adds / time / peak)


def drawn_layer(rng):
    """A description, a function of the data and the weights, and their shapes."""

    def one_of(*options):
        return options[rng.integers(len(options))]

    kind = one_of("dense", "dense", "pointwise", "depthwise", "grouped", "max pool", "matmul")
    batch, side, channels = (
        one_of(1, 1, 4, 32),
        one_of(7, 16, 33, 100, 250),
        one_of(1, 3, 8, 24, 64, 200, 768),
    )
    features, window, stride = one_of(1, 3, 16, 40, 128, 512), one_of(3, 3, 5, 7), one_of(1, 1, 2)
    if kind == "matmul":
        return (
            f"matmul ({batch * side}, {channels}) to {features}",
            lambda x, w: x @ w,
            (batch * side, channels),
            (channels, features),
        )
    order, groups = one_of("NHWC", "NHWC", "NCHW"), 1
    if kind == "pointwise":
        window = 1
    elif kind == "grouped":
        groups = one_of(2, 8, 32)
        channels = features = groups * one_of(2, 4, 16)
    elif kind != "dense":
        groups = features = channels
    shape = [{"N": batch, "C": channels}.get(axis, side) for axis in order]

    def layer(x, w):
        if kind == "max pool":
            moves = [(window, stride) if axis in "HW" else (1, 1) for axis in order]
            return lax.reduce_window(x, -np.inf, lax.max, *zip(*moves, strict=True), "SAME")
        return jax.nn.relu(
            lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, (order, "HWIO", order), groups)
        )

    title = f"{window}x{window}/{stride} {kind} {order} {tuple(shape)} to {features}"
    return title, layer, shape, (window, window, channels // groups, features)


def compare_single_layers():
    table = Table(
        f"Single layers from seed {workloads.SEED.value}",
        ["Layer", "Weights", "jaxops, ms", "jax.jit, ms", "Speed-up"],
    )
    rng, ratios = np.random.default_rng(workloads.SEED.value), []
    while len(ratios) < workloads.COUNT.value:
        title, layer, *shapes = drawn_layer(rng)
        if math.prod(shapes[0]) > 8e6 or math.prod(shapes[0]) * math.prod(shapes[1]) / shapes[1][-2] > 3e9:
            continue
        x, weights = (rng.standard_normal(shape, F32) for shape in shapes)
        weights /= math.sqrt(math.prod(weights.shape[:-1]))
        is_closed = rng.random() < 0.6
        function, arguments = (
            (functools.partial(layer, w=weights), [x]) if is_closed else (layer, [x, weights])
        )
        ours, plain = jitted(optimize(function), *arguments), jitted(function, *arguments)
        np.testing.assert_allclose(ours(), plain(), atol=2e-3)
        times = race({"ours": ours, "plain": plain})
        ratios.append(times["plain"] / times["ours"])
        table.row(title, "closed over" if is_closed else "argument", *times.values(), ratios[-1])
    print(summary(ratios))


def main():
    compare_single_layers()
    peak = max(
        peak_rate() for _ in range(10)
    )  # Every share depends on it, so one slow spell must not set it.
    print(f"\nPeak: {peak / 1e6:.0f} billion multiply-adds a second. Winograd's method skips some.")
    for name in models.TRAINED:
        report_shares(name, peak)
