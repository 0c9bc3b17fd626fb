"""Resize workloads: a fixed list of everyday ones, and fresh ones drawn from a seed."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from absl import flags

import jaxops

SEED = flags.DEFINE_integer("seed", 11, "Draws the resize workloads that are not in the fixed list.")
PLOT = flags.DEFINE_string(
    "plot", None, "Where the resize benchmark writes its plot, which needs matplotlib."
)
COUNT = flags.DEFINE_integer("count", 30, "How many resize workloads to draw.")

_MAX_BYTES = 120e6


@dataclass(frozen=True)
class Workload:
    dtype: str
    batch: int
    channels: int
    spatial: tuple[int, ...]
    size: tuple[int, ...]
    mode: str
    channels_last: bool
    antialias: bool = False

    def shape(self, spatial):
        return (
            (self.batch, *spatial, self.channels)
            if self.channels_last
            else (self.batch, self.channels, *spatial)
        )

    @property
    def axes(self):
        return tuple(range(2 - self.channels_last, 2 - self.channels_last + len(self.size)))

    @property
    def filters_wide(self):
        """Whether antialiasing changes the result."""
        shrinks = any(after < before for before, after in zip(self.spatial, self.size, strict=True))
        return self.antialias and shrinks and self.mode != "nearest"

    @property
    def bytes(self):
        elements = math.prod(self.shape(self.spatial)) + math.prod(self.shape(self.size))
        return elements * jnp.dtype(self.dtype).itemsize

    def data(self):
        """Smooth values from 0 to 200, on which every library's filter gives nearly the same result."""
        x = np.random.default_rng(0).uniform(90, 110, self.shape((1,) * len(self.size))).astype(np.float32)
        for axis, length in zip(self.axes, self.spatial, strict=True):
            wave = np.sin(np.linspace(0, 3, length, dtype=np.float32)) * (90 / len(self.size))
            x = x + wave.reshape((length,) + (1,) * (len(self.size) + 1 - axis))
        return x.astype(jnp.dtype(self.dtype))

    def resize(self, x):
        return jaxops.resize(x, self.size, axes=self.axes, mode=self.mode, antialias=self.antialias)

    def __str__(self):
        size, antialias = "x".join(map(str, self.size)), ", antialias" * self.filters_wide
        return f"{self.dtype} {self.shape(self.spatial)} to {size}, {self.mode}{antialias}"


EVERYDAY = [
    Workload("uint8", 4, 3, (1080, 1920), (224, 224), "linear", True, antialias=True),
    Workload("uint8", 4, 3, (720, 1280), (384, 640), "linear", True),
    Workload("uint8", 2, 3, (480, 640), (1080, 1440), "cubic", True),
    Workload("uint8", 8, 1, (256, 256), (1024, 1024), "nearest", True),
    Workload("float32", 2, 21, (128, 128), (512, 512), "linear", False),
    Workload("float32", 4, 64, (96, 96), (192, 192), "linear", True),
    Workload("float32", 4, 256, (50, 68), (100, 136), "nearest", True),
    Workload("float32", 1, 3, (540, 960), (1080, 1920), "cubic", False),
    Workload("float32", 2, 3, (720, 1280), (613, 1091), "cubic", False),
    Workload("float32", 4, 3, (1024, 1024), (299, 299), "cubic", False, antialias=True),
    Workload("float32", 1, 21, (40, 40), (50, 60), "cubic", False),
    Workload("bfloat16", 4, 128, (64, 64), (128, 128), "linear", True),
    Workload("float32", 1, 2, (64, 96, 96), (96, 160, 160), "linear", False),
    Workload("float32", 8, 2, (480_000,), (441_000,), "linear", False),
]


def options():
    """The command line that passes this process's choice on."""
    return [f"--seed={SEED.value}", f"--count={COUNT.value}"]


def chosen():
    """The workloads that the command line asks for."""
    return list(drawn(SEED.value, COUNT.value))


def drawn(seed, count):
    """Cycles through the kinds of data, so that every seed covers them all."""
    rng = np.random.default_rng(seed)

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    # dtypes, channel counts, rank, the range of lengths, and the range of batch sizes
    kinds = [
        (["uint8"], [3], 2, (400, 2500), (1, 8)),
        (["float32"], [1, 3, 4], 2, (200, 1500), (1, 8)),
        (["float32"], [21, 256], 2, (16, 128), (1, 8)),
        (["uint8"], [1, 4], 2, (100, 1500), (1, 16)),
        (["float16", "bfloat16"], [3, 21, 256], 2, (32, 300), (1, 8)),
        (["uint8", "float32"], [1, 3], 2, (16, 64), (500, 4000)),
        (["uint8", "float32"], [3], 2, (4000, 7680), (1, 1)),
        (["uint8", "float32"], [3], 2, (48, 200), (1, 1)),
        (["float32"], [1, 4], 3, (24, 128), (1, 2)),
        (["float32"], [1, 2], 1, (10_000, 1_000_000), (1, 16)),
    ]
    for number in range(count):
        dtypes, channels, rank, lengths, batches = kinds[number % len(kinds)]
        while True:
            spatial = tuple(round(between(*lengths)) for _ in range(rank))
            factor, mixed = between(0.1, 8), rng.random() < 0.15
            size = tuple(round(n * (between(0.3, 3) if mixed else factor)) for n in spatial)
            mode = str(rng.choice(["nearest", "linear", "linear", "cubic"][: 4 if rank == 2 else 3]))
            layout = str(rng.choice(dtypes)), round(between(*batches)), int(rng.choice(channels))
            workload = Workload(*layout, spatial, size, mode, channels_last=bool(rng.random() < 0.6))
            if min(size) >= 8 and size != spatial and workload.bytes < _MAX_BYTES:
                yield replace(workload, antialias=rank == 2 and bool(rng.random() < 0.5))
                break
