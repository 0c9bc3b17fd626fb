import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxops
from tests.jaxops.resizing import oracle

pytestmark = pytest.mark.usefixtures("backend")

DTYPES = ("float64", "float32", "float16", "bfloat16", "uint8", "int8", "uint16", "int16", "uint32", "int32")


@st.composite
def calls(draw):
    lengths = st.sampled_from([1, 2, 3, 4, 5, 7, 16, 21, 33, 41, 64, 97])
    shape = draw(st.lists(lengths, min_size=1, max_size=5))
    axes = draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))
    size = [draw(lengths) for _ in axes]
    largest = [max(length, dict(zip(axes, size, strict=True)).get(a, 0)) for a, length in enumerate(shape)]
    assume(math.prod(largest) < 300_000)
    modes, flags = st.sampled_from(oracle.MODES), st.booleans()
    return shape, size, axes, {"mode": draw(modes), "antialias": draw(flags), "align_corners": draw(flags)}


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@given(calls())
def test_any_call_matches_the_oracle(dtype, call):
    shape, size, axes, options = call
    x = oracle.noise(np.random.default_rng(0), shape, dtype)
    oracle.assert_rounded(
        jaxops.resize(x, size, axes=axes, **options), oracle.resize(x, size, axes, **options)
    )


@given(calls())
def test_any_backward_pass_is_the_transpose(call):
    shape, size, axes, options = call
    result, backward = jax.vjp(lambda x: jaxops.resize(x, size, axes=axes, **options), jnp.zeros(shape))
    cotangent = oracle.noise(np.random.default_rng(0), result.shape, "float32")
    oracle.assert_rounded(backward(cotangent)[0], oracle.resize_transposed(cotangent, shape, axes, **options))


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize("align_corners", [False, True])
def test_each_mode_growing_one_axis_and_shrinking_another(rng, mode, align_corners):
    x = oracle.noise(rng, (2, 61, 23, 3), "float32")
    options = {"mode": mode, "align_corners": align_corners}
    oracle.assert_rounded(
        jaxops.resize(x, (19, 50), **options), oracle.resize(x, (19, 50), (1, 2), **options)
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic", "lanczos3", "lanczos5"])
@pytest.mark.parametrize("antialias", [False, True])
def test_follows_jax_image(rng, mode, antialias):
    x = rng.random((37, 23, 3), np.float32)
    expected = jax.image.resize(x, (11, 50, 3), mode, antialias)
    chex.assert_trees_all_close(
        jaxops.resize(x, (11, 50), mode=mode, antialias=antialias), expected, atol=1e-5
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_is_kept_rounded_and_saturated(rng, dtype):
    x = oracle.noise(rng, (19, 45, 3), dtype)
    with jax.enable_x64(dtype == "float64"):
        result = jaxops.resize(x, (30, 37), mode="cubic")
    assert result.dtype == x.dtype
    oracle.assert_rounded(result, oracle.resize(x, (30, 37), (0, 1), mode="cubic"))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("uint8", "float32"),
        ("uint8", "bfloat16"),
        ("int16", "uint8"),
        ("int32", "float32"),
        ("uint32", "int32"),
    ],
)
def test_result_dtype(rng, source, dtype, mode):
    x = oracle.noise(rng, (9, 40), source)
    result = jaxops.resize(x, (14, 33), mode=mode, dtype=dtype)
    assert result.dtype == dtype
    oracle.assert_rounded(result, oracle.resize(x, (14, 33), (0, 1), mode=mode))


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int32", -(2**31), 2**31 - 1)])
def test_floats_round_to_even_and_saturate(dtype, low, high):
    x = np.array([0.5, 1.5, 2.5, -1e30, np.inf, np.nan], np.float32)
    result = jaxops.resize(x, 12, mode="nearest", dtype=dtype)
    assert result[::2].tolist() == [0, 2, 2, low, high, 0]


@pytest.mark.parametrize("dtype", [*DTYPES, "int64", "float8_e4m3fn"])
def test_nearest_copies_bits(rng, dtype):
    bits = oracle.noise(rng, (5, 70), f"u{jnp.dtype(dtype).itemsize}")
    x = bits.view(jnp.dtype(dtype))
    with jax.enable_x64(True):
        result = np.asarray(jaxops.resize(x, scale=(2, 3), mode="nearest"))
    np.testing.assert_array_equal(result.view(bits.dtype), bits.repeat(2, 0).repeat(3, 1))


def test_booleans(rng):
    mask = rng.random((6, 50)) < 0.5
    chex.assert_trees_all_equal(jaxops.resize(mask, (12, 50), mode="nearest"), mask.repeat(2, 0), strict=True)
    oracle.assert_rounded(jaxops.resize(mask, (4, 9), dtype="float32"), oracle.resize(mask, (4, 9), (0, 1)))


def test_known_values():
    assert jaxops.resize([0.0, 10, 40], 5, align_corners=True).tolist() == [0, 5, 10, 25, 40]
    assert jaxops.resize([0.0, 0, 1, 0], 8, mode="cubic").max() == pytest.approx(0.8672, abs=1e-4)
    assert jaxops.resize([0.0, 0, 9, 0, 0], 2, mode="area").tolist() == pytest.approx([1.8, 1.8])
    assert jaxops.resize(np.arange(5), 3, mode="nearest").tolist() == [0, 2, 4]


def test_a_nan_corner_reaches_nine_outputs():
    x = jnp.ones((8, 8)).at[0, 0].set(np.nan)
    assert jnp.isnan(jaxops.resize(x, (16, 16))).sum() == 9


@pytest.mark.parametrize("mode", oracle.MODES)
@pytest.mark.parametrize("size", [(60, 120), (7, 9)])
def test_nan_and_infinity_stay_in_their_windows(rng, mode, size):
    x = oracle.noise(rng, (20, 40, 2), "float32")
    x[0, 0, 0], x[10, 21, 1], x[19, 39, 0] = np.nan, np.inf, -np.inf
    oracle.assert_rounded(jaxops.resize(x, size, mode=mode), oracle.resize(x, size, (0, 1), mode=mode))


def test_coordinates_are_exact_on_a_long_signal(rng):
    x = oracle.noise(rng, 480_000, "float32")
    positions = (np.arange(441_001) + 0.5) * (480_000 / 441_001) - 0.5
    expected = np.interp(positions, np.arange(480_000), x)
    np.testing.assert_allclose(jaxops.resize(x, 441_001, antialias=False), expected, atol=1e-6)


def test_a_long_signal_needs_memory_in_proportion():
    compiled = jax.jit(lambda x: jaxops.resize(x, 96_000)).lower(jnp.zeros(48_000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 96_000 * 4


def test_a_sum_over_many_taps_stays_accurate():
    result = jaxops.resize(np.full(400_000, 255, np.uint8), 2, dtype="float32")
    np.testing.assert_allclose(result, 255, rtol=1e-6)


def test_five_resized_axes(rng):
    x, size = oracle.noise(rng, (3, 4, 5, 6, 7), "uint8"), (5, 2, 8, 3, 9)
    oracle.assert_rounded(jaxops.resize(x, size), oracle.resize(x, size, range(5)))


@pytest.mark.parametrize(("shape", "size"), [((4, 5), (0, 3)), ((0, 5), (0, 3)), ((4, 0), (2, 0))])
def test_an_empty_output_is_an_empty_array(shape, size):
    x = jnp.ones(shape)
    chex.assert_shape(jaxops.resize(x, size), size)
    chex.assert_trees_all_equal(jax.grad(lambda x: jaxops.resize(x, size).sum())(x), jnp.zeros(shape))
