"""`jaxops.resize` in float64 NumPy, by dense matrices and exact fractions. It shares no code with it."""

import math
from fractions import Fraction

import numpy as np

MODES = ("nearest", "linear", "cubic", "lanczos3", "lanczos5", "area")

_FILTERS = {
    "linear": lambda u: np.maximum(0, 1 - u),
    "cubic": lambda u: np.select(
        [u < 1, u < 2], [1.5 * u**3 - 2.5 * u**2 + 1, -0.5 * u**3 + 2.5 * u**2 - 4 * u + 2]
    ),
    "lanczos3": lambda u: np.sinc(u) * np.sinc(u / 3) * (u < 3),
    "lanczos5": lambda u: np.sinc(u) * np.sinc(u / 5) * (u < 5),
}


def matrix(before, after, mode="linear", antialias=True, align_corners=False):
    if before == after:
        return np.eye(before)
    half = Fraction(1, 2)
    if align_corners:
        step = Fraction(before - 1, after - 1) if after > 1 else Fraction(0)
        centres = [step * output for output in range(after)]
    else:
        step = Fraction(before, after)
        centres = [(output + half) * step - half for output in range(after)]
    if mode == "nearest" or step == 0:
        return np.eye(before)[[math.floor(centre + half) for centre in centres]]
    offsets = np.arange(before) - np.array(centres, float)[:, None]
    if mode == "area":
        reach = float(step) / 2
        weights = np.maximum(0, np.minimum(offsets + 0.5, reach) - np.maximum(offsets - 0.5, -reach))
    else:
        weights = _FILTERS[mode](abs(offsets) / (max(float(step), 1) if antialias else 1))
    weights[abs(weights) < 1e-12] = 0
    return weights / weights.sum(axis=1, keepdims=True)


def apply_matrices(x, matrices):
    """Zero weights ignore their samples, so NaN and infinity stay local."""
    x = np.asarray(x, np.float64)
    for axis, weights in matrices.items():
        x = np.moveaxis(x, axis, -1)
        with np.errstate(invalid="ignore"):
            x = np.stack([(x[..., row != 0] * row[row != 0]).sum(axis=-1) for row in weights], axis=axis)
    return x


def resize(x, size, axes, **options):
    shape = np.shape(x)
    return apply_matrices(x, {a: matrix(shape[a], n, **options) for a, n in zip(axes, size, strict=True)})


def resize_transposed(cotangent, shape, axes, **options):
    return apply_matrices(cotangent, {a: matrix(shape[a], cotangent.shape[a], **options).T for a in axes})


def assert_rounded(result, exact):
    """`result` is `exact` to within what its dtype can hold."""
    dtype, actual = result.dtype, np.asarray(result, np.float64)
    assert actual.shape == exact.shape
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        np.testing.assert_allclose(actual, exact.clip(limits.min, limits.max), atol=0.55, rtol=0)
        return
    relative = {"float64": 1e-13, "float32": 1e-6, "float16": 2**-11, "bfloat16": 2**-8}[dtype.name]
    scale = np.max(abs(exact), where=np.isfinite(exact), initial=1)
    np.testing.assert_allclose(actual, exact, rtol=relative, atol=min(relative, 1e-6) * 4 * scale)


def noise(rng, shape, dtype):
    """Values over the whole range of an integer dtype, or standard normal ones."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)
