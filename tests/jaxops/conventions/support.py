"""Data, strategies and comparisons for the conventions' tests."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

# Each example compiles a program, and most tests repeat for many modes.
few = settings(max_examples=settings().max_examples // 5)

lengths = st.sampled_from([7, 13, 1, 2, 3, 4, 8, 14, 21, 31, 41, 42, 83, 94, 141])
short_lengths = st.sampled_from([5, 3, 1, 2, 4, 7, 12])
pairs = st.tuples(lengths, lengths)


def noise(shape, dtype=np.float32):
    """Unit noise, or integers over the dtype's whole range."""
    rng = np.random.default_rng(0)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def assert_within(actual, expected, tolerance):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=tolerance)
