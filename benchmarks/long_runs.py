"""Memory over thousands of distinct shapes, on Linux."""

import gc
import resource
from pathlib import Path

import jax
import numpy as np

import jaxops
from benchmarks import workloads
from benchmarks.timing import Table
from fusion_rules import optimize

ROUNDS, SHAPES = 15, 200


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 10**6


def call_on_a_new_shape(rng, fused):
    """A fused constant is part of the code, so each such call has a kernel of its own."""
    height, width, *size = map(int, rng.integers(8, 200, 4))
    x = np.ones((height, width, 3), rng.choice(["uint8", "float32", "float16"]))
    mode, factor = str(rng.choice(["nearest", "linear", "cubic"])), rng.uniform(1, 2)

    def resize(x):
        return jaxops.resize(x, size, axes=(0, 1), mode=mode, dtype="float32")

    result = jax.jit(optimize(lambda x: resize(x) * factor))(x) if fused else resize(x)
    np.testing.assert_allclose(result, factor if fused else 1, rtol=1e-5)


def main():
    rng = np.random.default_rng(workloads.SEED.value)
    call_on_a_new_shape(rng, fused=False)
    before = resident_megabytes()
    for _ in range(SHAPES // 2):
        call_on_a_new_shape(rng, fused=False)
    each = (resident_megabytes() - before) / (SHAPES // 2)
    print(f"\nMB for each eager shape that JAX still holds: {each:.2f}")
    jax.clear_caches()
    table = Table(
        f"Memory, with jax.clear_caches() after every {SHAPES} shapes", ["Shapes", "Resident, MB", "Mappings"]
    )
    for number in range(1, ROUNDS + 1):
        for shape in range(SHAPES):
            call_on_a_new_shape(rng, fused=shape % 2)
        jax.clear_caches()
        table.row(number * SHAPES, resident_megabytes(), Path("/proc/self/maps").read_text().count("\n"))
