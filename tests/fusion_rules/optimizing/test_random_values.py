"""Random programs on hard data, judged element by element.

The oracle runs each program several times in float64, with a rounding error added wherever an op cannot be
exact. An element that never moves must come out to the bit, and any other within its own spread.
Elements that plain JAX gets wrong itself, jitted or op by op, as by an overflow, are not judged.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import conv

PROGRAMS = int(os.getenv("JAXOPS_RANDOM_PROGRAMS", "32"))
SIDE, ORACLE_PAIRS, SUM_ERROR = 16, 4, 16 * 2.0**-23


def window(x, start, combine, side=3):
    return lax.reduce_window(x, start, combine, (1, side, side, 1), (1, 1, 1, 1), "SAME")


def hard_data(rng, channels, dtype):
    shape = (2, SIDE, SIDE, channels)
    noise = rng.normal(size=shape)
    extreme = 1e3 if dtype == "float16" else rng.choice([1e12, 1e30])
    kinds = [
        noise,
        np.rint(3 * noise),
        noise > -1.5,
        np.broadcast_to(np.rint(noise[:, :1, :1] * 50), shape),
        1000 + np.rint(noise),
        noise * extreme,
        noise / extreme,
    ]
    x = np.array(kinds[rng.integers(len(kinds))], float)
    x[0, 3:12, 2:13] *= rng.choice([0.0, 0.0, 1e-6])  # which leaves -0 where the data was negative
    q = rng.choice([rng.integers(0, 256, shape), 255 * (noise > -1.5), 128 + np.rint(noise)]).astype("uint8")
    q[0, 3:12, 2:13] = 128
    return jnp.asarray(x, dtype), jnp.asarray(q)


class Program:
    """Draws its ops while it is traced. Given `noise` for its rounding errors, it is the oracle."""

    def __init__(self, seed, dtype, noise=None):
        self.seed, self.dtype, self.noise = seed, jnp.dtype(dtype), noise
        self.real = self.dtype if noise is None else np.dtype(np.float64)

    def __call__(self, x, q):
        self.rng, self.draws = np.random.default_rng(self.seed), 0
        x = first = self.pick([lambda _: x.astype(self.real)] * 2 + [self.dequantize])(q)
        for _ in range(self.rng.integers(1, 3)):
            x = self.pick([self.layer] * 3 + [self.resize] * 2 + [self.pool, self.select])(x)
            for _ in range(self.rng.integers(0, 4)):
                x = self.pick([self.scale, self.scale, self.shift, self.activation])(x)
        return x, self.afterwards(x), self.pick([lambda _: (), self.afterwards])(first)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, values):
        return np.asarray(values).astype(self.dtype).astype(self.real)

    def perturbed(self, y, error):
        self.draws += 1
        noise = self.noise[self.draws * 1009 :][: y.size].reshape(y.shape)
        return jnp.where(error > 0, y + noise * error, y)

    def rounded(self, y, *terms):
        """`terms` are those of a sum, which may be reordered."""
        if self.noise is None:
            return y
        limits = jnp.finfo(self.dtype)
        error = 2 * float(limits.eps) * (abs(y) + sum(map(abs, terms))) + float(limits.tiny)
        return self.perturbed(y, jnp.where(y.astype(self.dtype).astype(y.dtype) == y, 0, error))

    def summed(self, y, x, bound, has_exact_weights):
        """`bound` gives the sum of the magnitudes of each result's terms."""
        if self.noise is None:
            return y
        is_rough = (x * 16 != jnp.rint(x * 16)) | (abs(x) > 256)
        is_exact = has_exact_weights & (bound(is_rough.astype(x.dtype)) == 0)
        return self.rounded(self.perturbed(y, jnp.where(is_exact, 0, SUM_ERROR * bound(abs(x)))))

    def dequantize(self, q):
        zero_point, step = self.pick([0, 0, 128, 123.7]), self.pick([255, 128, 58.4])
        zero_point, step, scale = self.constant([zero_point, step, 1 / step])
        is_op = self.rng.random() < 0.3
        if is_op and self.noise is None:
            params = QParams(float(scale), float(zero_point), "uint8")
            return jaxops.dequantize(QTensor(q, params), self.dtype)
        shifted = q.astype(self.real)
        if zero_point:
            shifted = self.rounded(shifted - zero_point, zero_point)
        return self.rounded(shifted / step, zero_point / step)

    def layer(self, x):
        channels, side = x.shape[3], self.pick([1, 3, 3, 3, 7])
        groups = self.pick([1, 1, channels])
        shape = (side, side, channels // groups, channels if groups > 1 else self.pick([1, 16, 32]))
        noise = self.rng.normal(size=shape)
        is_exact = self.rng.random() < 0.5
        if is_exact:
            w = self.pick([np.ones(shape), -np.ones(shape), np.rint(2 * noise), np.rint(2 * noise) / 4])
        else:
            w = noise / np.sqrt(noise[..., 0].size) * self.pick([1, 1, np.arange(side)[:, None, None] < 2])
        w = self.constant(w)

        def apply(x, w):
            return x @ w[0, 0] if side == groups == 1 else conv(x, w, feature_group_count=groups)

        return self.summed(apply(x, w), x, lambda x: apply(x, abs(w)), is_exact)

    def resize(self, x):
        size, mode = (
            self.pick([2 * x.shape[1], 2 * x.shape[1], 11, 21]),
            self.pick(["linear", "cubic", "nearest"]),
        )
        shape, is_ours = (len(x), size, size, x.shape[3]), self.rng.random() < 0.5
        y = (
            jaxops.resize(x, (size, size), axes=(1, 2), mode=mode)
            if is_ours
            else jax.image.resize(x, shape, mode)
        )
        if mode == "nearest":
            return y

        def bound(x):
            # A weight is known only to within the rounding of its coordinate.
            return 4 * jaxops.resize(
                window(x, -np.inf, lax.max, 9), (size, size), axes=(1, 2), mode="nearest"
            )

        return self.summed(y, x, bound, mode == "linear" and size == 2 * x.shape[1])

    def pool(self, x):
        if self.rng.random() < 0.5:
            return window(x, *self.pick([(-np.inf, lax.max), (np.inf, lax.min)]))

        def total(x):
            return window(x, 0.0, lax.add, 7)

        return self.summed(total(x), x, total, True)

    def select(self, x):
        pads = [(0, 0), (1, 1), (1, 1), (0, 0)]
        views = [
            lambda: lax.broadcast_in_dim(x, x.shape, (0, 2, 1, 3)),
            lambda: lax.reshape(x, x.shape, (0, 2, 1, 3)),
            lambda: jnp.pad(x, pads, self.pick(["constant", "reflect"])),
            lambda: jnp.flip(x, 2),
        ]
        return self.pick(views)()

    def operand(self, x, choices):
        """A scalar, one for each channel, or a plane that arrives through a transposing view."""
        side = x.shape[1]
        values = self.constant(self.rng.choice(choices, self.pick([(), (), x.shape[3:], (side, side)])))
        return lax.broadcast_in_dim(values, x.shape, (2, 1)) if values.ndim == 2 else values

    def scale(self, x):
        extremes = [100, 1e-3] if self.dtype == "float16" else [1e20, 1e-20]
        factor = self.operand(x, self.pick([[49, 9, 6], [49, 0.3, -1], extremes]))
        return self.rounded(self.pick([jnp.multiply, jnp.divide])(x, factor))

    def shift(self, x):
        offset = self.operand(x, self.pick([[1, 49, -9], [0.1, 0.7], [700, 1000]]))
        return self.rounded(x - offset, offset)

    def activation(self, x):
        exact = [jax.nn.relu, jax.nn.relu6, jnp.negative, lambda x: jnp.minimum(x, 0), abs]
        smooth = [jnp.tanh, lambda x: jnp.expm1(jnp.clip(x, -9, 9)), lambda x: jnp.log1p(jnp.clip(x, -0.5))]
        if self.rng.random() < 0.6:
            return self.pick(exact)(x)
        y = self.pick(smooth)(x)
        return self.rounded(y if self.noise is None else self.perturbed(y, SUM_ERROR * abs(y)))

    def afterwards(self, x):
        def normalised(x):
            squares = self.rounded(x * x)
            total = self.summed(
                squares.sum(3, keepdims=True), squares, lambda x: x.sum(3, keepdims=True), False
            )
            return self.rounded(x * self.rounded(lax.rsqrt(self.rounded(total + self.constant(1e-12)))))

        def above_least(x):
            return self.rounded(jnp.sqrt(self.rounded(x - x.min((1, 2), keepdims=True))))

        def has_its_maximum(x):
            return (x == x.max((1, 2), keepdims=True)).any((1, 2))

        comparisons = [lambda x: x >= 1, lambda x: x == 0, has_its_maximum]
        return self.pick([normalised, normalised, above_least, above_least, *comparisons])(x)


def oracle_runs(seed, dtype, x, q):
    """Each result, with one entry for each run."""
    rng, shape = np.random.default_rng(0), (ORACLE_PAIRS, 400_000)
    noises = rng.uniform(1, 3, shape) * rng.choice([-1, 1], shape)
    with jax.enable_x64(True), jaxops.backend("xla"):
        run = jax.jit(lambda noise, x, q: Program(seed, dtype, noise)(x, q))
        runs = [jax.tree.leaves(run(noise, x, q)) for noise in (*noises, *-noises)]
        return [np.array(each, float) for each in zip(*runs, strict=True)]


def is_right(actual, runs, spreads):
    eps = 0 if actual.dtype == bool else float(jnp.finfo(actual.dtype).eps)
    # Within its spread of the largest float, a result may overflow.
    overflow = np.inf if actual.dtype == bool else float(jnp.finfo(actual.dtype).max) * (1 + eps)
    actual, low, high = (
        np.asarray(actual, float).clip(-overflow, overflow),
        runs.min(axis=0),
        runs.max(axis=0),
    )
    with np.errstate(invalid="ignore"):
        margin = spreads * (high - low + np.where(high > low, 4 * eps * abs(high), 0))
    keeps_sign = (np.signbit(runs) == np.signbit(actual)).any(axis=0)
    return (low - margin <= actual) & (actual <= high + margin) & (keeps_sign | (margin != 0))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_on_hard_data(seed):
    rng = np.random.default_rng([seed, 1])
    dtype = rng.choice(["float32"] * 4 + ["float16", "bfloat16"])
    args, program = hard_data(rng, rng.choice([1, 3, 16, 32]), dtype), Program(seed, dtype)
    runs, plain = oracle_runs(seed, dtype, *args), jax.tree.leaves(jax.jit(program)(*args))
    for rules in (DEFAULT_RULES, DEFAULT_RULES.without("choose-layout")):
        optimized = optimize(program, rules=rules)
        for index, ours in enumerate(jax.tree.leaves(jax.jit(optimized)(*args))):
            theirs, each = plain[index], runs[index]
            wrong = is_right(theirs, each, 1) & ~is_right(ours, each, 3)
            if wrong.any():  # On some processors, jit skips a rounding to float16 that would overflow.
                wrong &= is_right(jax.tree.leaves(program(*args))[index], each, 1)
            assert not wrong.any(), (
                f"{wrong.sum()} of {wrong.size} in {dtype}, such as {np.asarray(ours)[wrong][0]} for "
                f"{np.asarray(theirs)[wrong][0]} at {np.argwhere(wrong)[0]}\n{explain(optimized, *args)}"
            )
