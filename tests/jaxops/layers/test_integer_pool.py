import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from jaxops.layers.integer_pool import integer_pool

pads = st.tuples(st.integers(0, 2), st.integers(0, 2))
window = st.tuples(st.sampled_from([1, 2, 3, 5, 33]), st.integers(1, 3), pads, st.integers(1, 2))


@given(st.tuples(window, window), st.sampled_from(["int8", "uint8", "int16"]), st.booleans())
def test_against_numpy(windows, dtype, takes_max):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max + 1, (67, 70), dtype)
    padded = np.pad(x, [each[2] for each in windows], constant_values=limits.min if takes_max else limits.max)
    views = sliding_window_view(padded, [(length - 1) * gap + 1 for length, _, _, gap in windows])
    taps = views[:: windows[0][1], :: windows[1][1], :: windows[0][3], :: windows[1][3]]
    expected = (np.max if takes_max else np.min)(taps, (2, 3))
    np.testing.assert_array_equal(integer_pool(x, windows, takes_max), expected, strict=True)
