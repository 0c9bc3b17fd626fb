"""Seeded choices that favour the edges: lengths beside a vector or a tile, and extreme values."""

import math

import jax.numpy as jnp
import numpy as np

from tests.jaxops.resizing import oracle


class Draws:
    def __init__(self, family, seed, number):
        self.rng = np.random.default_rng([seed, number, *family.encode()])
        self.notes = []

    def note(self, **facts):
        """Shown if the case fails."""
        self.notes += [f"{name}: {value}" for name, value in facts.items()]

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def integer(self, least, most):
        return int(self.rng.integers(least, most, endpoint=True))

    def length(self, most):
        anywhere = round(math.exp(self.rng.uniform(0, math.log(most))))
        multiple = self.one_of(1, 1, 1, 3, 5) << self.integer(2, max(most.bit_length() - 1, 2))
        beside = multiple + self.one_of(-1, 0, 1)
        length = self.one_of(1, self.integer(1, 4), self.integer(1, most), *[anywhere, beside] * 3)
        return length if length <= most else anywhere

    def shape(self, rank, elements):
        """Of at most this many elements."""
        lengths = []
        for remaining in range(rank, 0, -1):
            room = elements // math.prod(lengths)
            lengths.append(self.length(max(round(room ** min(1.7 / remaining, 1)), 1)))
        return tuple(self.rng.permutation(lengths).tolist())

    def broadcast(self, shape):
        """A shape that broadcasts to `shape`."""
        share = self.one_of(0, 0.3, 0.6, 1)
        return tuple(length if self.chance(share) else 1 for length in shape)

    def array(self, shape, dtype, holes=0.3):
        """With probability `holes`, some floats are not finite, or all integers are extreme."""
        dtype = jnp.dtype(dtype)
        if dtype == np.bool_:
            return np.asarray(self.rng.random(shape) < 0.5)
        x = np.array(oracle.noise(self.rng, shape, dtype))
        if self.chance(holes):
            if dtype.kind in "iu":
                return np.where(x & 1, *np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
            for place in (0, -1, *self.rng.integers(x.size, size=3)):
                x.flat[place] = self.one_of(np.nan, np.inf, -np.inf, -0.0)
        return x
