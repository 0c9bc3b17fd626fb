"""Exact oracles, and a way to run one test on both the kernel and the definition."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import QTensor
from jaxops.runtime.op import MIN_ELEMENTS
from layouts import Blocked
from layouts.backends import current_backend


def run(function, *arrays):
    """`function` under jit, as NumPy arrays. For kernels to apply, the data goes in large and blocked."""
    arrays = np.broadcast_arrays(*arrays)
    shape, size = arrays[0].shape, arrays[0].size
    if current_backend() == "auto":
        width = math.ceil(max(size, MIN_ELEMENTS) / 16)
        arrays = [
            Blocked(np.resize(x, (1, 1, 1, width, 16)), "b_fs_yx_fsv16", (1, 16, 1, width)) for x in arrays
        ]
    results = jax.jit(lambda *operands: function(*operands))(*arrays)

    def plain(result):
        return np.asarray(*jax.tree.leaves(result)).ravel()[:size].reshape(shape)

    return jax.tree.map(plain, results, is_leaf=lambda x: isinstance(x, Blocked | QTensor))


def values_of(dtype):
    """Every value of an 8-bit type. For the others, extremes, values that overflow products, and noise."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array([-300, -7.5, -1, -0.0, 0.3, 1, 2.5, 100, 4096], dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if most < 256:
        return np.arange(least, most + 1).astype(dtype)
    seeds = (
        1,
        3,
        7,
        181,
        255,
        510,
        2**15,
        46341,
        2**16,
        2**24,
        2**25,
        100000001,
        3037000500,
        most // 2,
        most,
    )
    edges = {sign * seed + step for seed in seeds for sign in (1, -1) for step in (-1, 0, 1)}
    noise = np.random.default_rng(0).integers(least, most, 12, dtype)
    return np.array([*sorted(each for each in edges if least <= each <= most), *noise], dtype)


def pairs(first, second):
    return np.meshgrid(values_of(first), values_of(second), indexing="ij")


def exact(x):
    """Integers that cannot overflow in a test."""
    return x.astype(np.int64 if x.itemsize == 1 else object)


def stored(x, dtype, overflow="saturate"):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (
        (x - least) % (most - least + 1) + least if overflow == "wrap" else np.clip(x, least, most)
    ).astype(dtype)


def rounded(numerators, scale, rounding):
    one = {
        "nearest_even": round,
        "nearest_away": lambda x: math.trunc(x + Fraction(1, 2) * (1 if x > 0 else -1)),
        "trunc": math.trunc,
        "floor": math.floor,
    }[rounding]
    distinct, places = np.unique(numerators, return_inverse=True)
    return np.array([one(int(each) * scale) for each in distinct], object)[places].reshape(numerators.shape)


def real(values, params):
    """In float32, as the ops are specified."""
    return (values.astype(np.float32) - np.float32(params.zero_point)) * np.float32(params.scale)


def requantized(x, params):
    steps = np.rint(x / np.float32(params.scale) + np.float32(params.zero_point))
    return stored(steps, params.dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
