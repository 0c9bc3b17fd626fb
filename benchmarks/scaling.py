"""How the first call, later calls and peak memory grow when a job is ten times its usual size. Linux only."""

import ctypes
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
import layouts
from benchmarks.timing import Table, seconds
from fusion_rules import optimize


def resizing(shape, size, axes, **options):
    return functools.partial(jaxops.resize, size=size, axes=axes, **options), shape


def backward(function, shape):
    """The transposed map, as a job of its own."""
    x = jax.ShapeDtypeStruct(shape, np.float32)
    return lambda y: jax.linear_transpose(function, x)(y)[0], jax.eval_shape(function, x).shape


def image(pixels):
    height = round((pixels * 3 / 4) ** 0.5)
    return resizing((height, 4 * height // 3, 3), (height // 3, height // 2), (0, 1), mode="cubic")


def crop(length):
    resize = functools.partial(jaxops.conventions.pillow_resize, size=(length, 8), box=(0, 0, 4, 8))
    return backward(resize, (8, length))


def blocked(channels):
    def resize(x):
        return layouts.unpack(jaxops.resize(layouts.pack(x, "nChw16c", "NCHW"), (128, 128)))

    return resize, (2, channels, 64, 64)


def chain(steps):
    def function(x):
        y = jaxops.resize(x, (96, 96))
        for step in range(steps):
            y = jnp.tanh(y) if step % 2 else y * (1 + step / 1000)
        return y

    return optimize(function), (64, 64, 3)


def network(layers):
    weights = np.full((3, 3, 16, 16), 1 / 144, np.float32)

    def function(x):
        for _ in range(layers):
            x = jax.lax.conv_general_dilated(x, weights, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x + 0.1)
        return x

    return optimize(function), (1, 32, 32, 16)


# Each gives a function and the shape of its input, at `n` times the size in its name.
JOBS = {
    "Signal of 441,000 to 480,000, cubic": lambda n: resizing((441_000 * n,), 480_000 * n, 0, mode="cubic"),
    "Image of 2 megapixels, shrunk": lambda n: image(2e6 * n),
    "100,000 samples to 3, lanczos5": lambda n: resizing((10**5 * n,), 3, 0, mode="lanczos5"),
    "Gradient of 100,000 to 3": lambda n: backward(*resizing((10**5 * n,), 3, 0, mode="lanczos5")),
    "3 samples to 100,000, lanczos5": lambda n: resizing((3,), 10**5 * n, 0, mode="lanczos5"),
    "Gradient of 3 to 100,000": lambda n: backward(*resizing((3,), 10**5 * n, 0, mode="lanczos5")),
    "Gradient of a crop of 4 columns in 10,000": lambda n: crop(10**4 * n),
    "Batch of 8 images": lambda n: resizing((8 * n, 375, 500, 3), (224, 224), (1, 2)),
    "64 blocked channels": lambda n: blocked(64 * n),
    "Rank 12, with 6 resized axes": lambda n: resizing((8 * n, *[2] * 11), (3,) * 6, range(1, 12, 2)),
    "25 post-ops": lambda n: chain(25 * n),
    "200 post-ops": lambda n: chain(200 * n),
    "20 convolutions": lambda n: network(20 * n),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(function, shape):
    """Milliseconds for the first call and for a later one, and megabytes at the peak beyond the input."""
    x = jnp.ones(shape).block_until_ready()
    jax.clear_caches()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, compiled = megabytes("VmRSS"), jax.jit(function)
    first, *later = (1e3 * seconds(lambda: compiled(x).block_until_ready()) for _ in range(4))
    return first, min(later), megabytes("VmHWM") - before


def main():
    for backend in ("auto", "xla"):
        columns = [
            f"{what}, {size}"
            for what in ("First call, ms", "Later, ms", "Peak, MB")
            for size in ("1x", "10x")
        ]
        table = Table(f'Ten times the size, on backend "{backend}"', ["Job at 1x", *columns])
        with jaxops.backend(backend):
            measure(*chain(2))  # The first kernel of a process also loads the runtime.
            for name, job in JOBS.items():
                pairs = zip(measure(*job(1)), measure(*job(10)), strict=True)
                table.row(name, *(figure for pair in pairs for figure in pair))
