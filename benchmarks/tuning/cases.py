"""Varied resizes from a seed, as the problems that a planner sees."""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.workloads import Workload
from jaxops.conventions import pillow_resize
from jaxops.core.post_ops import PostOps
from jaxops.resizing.kernels.problem import Problem

_MOST_DRAWS = 10**6


class Case(NamedTuple):
    use: str  # "forward", "backward", "normalised" or "pillow"
    workload: Workload

    def as_json(self) -> list:
        return [self.use, *astuple(self.workload)]

    @classmethod
    def from_json(cls, fields: list) -> "Case":
        use, *others = (tuple(each) if isinstance(each, list) else each for each in fields)
        return cls(use, Workload(*others))

    def problem(self) -> Problem:
        workload = self.workload
        x = jax.ShapeDtypeStruct(workload.shape(workload.spatial), jnp.dtype(workload.dtype))
        resize = self._pillow_resize if self.use == "pillow" else workload.resize
        (equation,) = jax.make_jaxpr(resize)(x).eqns
        resampling, shape, operands = equation.params["resampling"], x.shape, []
        post_ops = PostOps((resampling.dtype,))
        if self.use == "backward":
            resampling, shape = resampling.transpose(x.dtype), workload.shape(workload.size)
        if self.use == "normalised":
            resampling = replace(resampling, dtype=np.dtype(np.float32))
            post_ops = PostOps.from_jaxpr(jax.make_jaxpr(_normalised)(*np.ones(3, np.float32)))
            operands = [replace(workload, batch=1).shape((1,) * len(workload.size))] * 2
        return Problem.chain(shape, x.dtype, resampling, post_ops, operands)[0]

    def _pillow_resize(self, x: jax.Array) -> jax.Array:
        name = {"linear": "bilinear", "cubic": "bicubic"}.get(self.workload.mode, self.workload.mode)
        return pillow_resize(x, self.workload.size[::-1], name, alpha=False)


def drawn(seed: int, byte_ranges: list[tuple[float, float]], photo_share: float) -> Iterator[Case]:
    """Each case has a batch that brings its input and result into one of `byte_ranges`."""
    rng = np.random.default_rng(seed)
    for workload in workloads.drawn(seed, _MOST_DRAWS):
        workload = _photo(rng) if rng.random() < photo_share else _with_common_sizes(workload, rng)
        low, high = byte_ranges[rng.integers(len(byte_ranges))]
        image_bytes = workload.bytes / workload.batch
        if image_bytes <= high and workload.size != workload.spatial:
            batch = max(int(math.exp(rng.uniform(math.log(low), math.log(high))) / image_bytes), 1)
            yield Case(str(rng.choice(_uses(workload))), replace(workload, batch=batch))


def _photo(rng: np.random.Generator) -> Workload:
    """On its way into a network. Instructions set its time, where memory sets that of most resizes."""
    height, side = int(rng.integers(500, 2500)), int(rng.integers(160, 600))
    spatial = height, round(height * rng.uniform(0.7, 1.8))
    mode = str(rng.choice(["linear", "cubic"]))
    return Workload("uint8", 1, 3, spatial, (side, side), mode, channels_last=True, antialias=True)


def _with_common_sizes(workload: Workload, rng: np.random.Generator) -> Workload:
    """Programs have round numbers, which random lengths would hardly ever give."""
    if workload.channels > 4 and rng.random() < 0.5:
        workload = replace(workload, channels=int(rng.choice([8, 16, 32, 64, 128])))
    chance = rng.random()
    if chance < 0.2:
        spatial = tuple(length + -length % 8 for length in workload.spatial)
        factor = rng.choice([0.5, 2, 2, 4])
        return replace(workload, spatial=spatial, size=tuple(int(length * factor) for length in spatial))
    if chance < 0.5 and len(workload.size) == 2 and min(workload.spatial) > 300:
        side = int(rng.choice([8, 64, 224, 224, 256, 299, 384, 518]))
        return replace(workload, size=(side, side), antialias=True)
    return workload


def _uses(workload: Workload) -> list[str]:
    if workload.dtype != "uint8":
        return ["forward", "forward", "backward"]
    uses = ["forward"] * 2
    if workload.mode != "nearest":
        uses += ["normalised", "pillow"] if workload.channels_last else ["normalised"]
    return uses


def _normalised(x: jax.Array, mean: jax.Array, deviation: jax.Array) -> jax.Array:
    return ((x - mean) / deviation).astype(jnp.bfloat16)
