"""`jaxops.resize` on the CPU, beside the best of torch, OpenCV, OpenVINO and ONNX Runtime on each shape."""

import jax
import numpy as np

import jaxops
from benchmarks import peers, workloads
from benchmarks.timing import Table, geometric_mean, jitted, race


def checked_result(workload, x):
    result = np.asarray(workload.resize(x))
    with jaxops.backend("xla"):
        expected = np.asarray(workload.resize(x[:1]), np.float32)
    np.testing.assert_allclose(result[:1].astype(np.float32), expected, atol=1e-3 if x.itemsize > 2 else 1)
    return result


def compare(title, chosen):
    table = Table(title, ["Workload", "jaxops, ms", "Best peer, ms", "Peer", "Floor, ms", "Speed-up"])
    ratios = []
    for workload in chosen:
        x = workload.data()
        result = checked_result(workload, x)
        others = peers.contenders(workload, x, result)
        times = race({"jaxops": jitted(workload.resize, x), "floor": peers.memory_floor(x, result), **others})
        best = min(others, key=times.get)
        ratios.append(times[best] / times["jaxops"])
        table.row(workload, times["jaxops"], times[best], best, times["floor"], ratios[-1])
        jax.clear_caches()
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst row {min(ratios):.2f}x")


def main():
    compare("Resize: everyday workloads", workloads.EVERYDAY)
    compare(f"Resize: workloads from seed {workloads.SEED.value}", workloads.chosen())
