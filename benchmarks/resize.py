"""`jaxops.resize` on the CPU, beside the best of torch, OpenCV, OpenVINO and ONNX Runtime on each shape."""

import jax
import numpy as np

import jaxops
from benchmarks import peers, workloads
from benchmarks.timing import Table, jitted, race, summary


def checked_result(workload, x):
    result = np.asarray(workload.resize(x))
    with jaxops.backend("xla"):
        expected = np.asarray(workload.resize(x[:1]), np.float32)
    np.testing.assert_allclose(result[:1].astype(np.float32), expected, atol=1e-3 if x.itemsize > 2 else 1)
    return result


def compare(title, chosen):
    table = Table(title, ["Workload", "jaxops, ms", "Best peer, ms", "Peer", "Floor, ms", "Speed-up"])
    ratios, points = [], []
    for workload in chosen:
        x = workload.data()
        result = checked_result(workload, x)
        others = peers.contenders(workload, x, result)
        times = race({"jaxops": jitted(workload.resize, x), "floor": peers.memory_floor(x, result), **others})
        best = min(others, key=times.get)
        ratios.append(times[best] / times["jaxops"])
        table.row(workload, times["jaxops"], times[best], best, times["floor"], ratios[-1])
        points.append((workload.dtype, result.nbytes, ratios[-1]))
        jax.clear_caches()
    print(summary(ratios))
    return points


def plot(points, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for dtype in sorted({each[0] for each in points}):
        axes.scatter(*zip(*(each[1:] for each in points if each[0] == dtype), strict=True), label=dtype, s=22)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="Bytes in the result", ylabel="Speed-up over the best peer")
    axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    points = compare("Resize: everyday workloads", workloads.EVERYDAY)
    points += compare(f"Resize: workloads from seed {workloads.SEED.value}", workloads.chosen())
    print(f"\nBoth together:{summary([ratio for *_, ratio in points])}")
    if workloads.PLOT.value:
        plot(points, workloads.PLOT.value)
