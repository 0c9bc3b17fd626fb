import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops


def result_shape(shape, *args, **options):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    return jax.eval_shape(lambda x: jaxops.resize(x, *args, **options), x).shape


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((20, 30), {"size": (4, 5)}, (4, 5)),
        ((20, 30), {"scale": 0.5}, (10, 15)),
        ((20, 30), {"scale": np.float32(2)}, (40, 60)),
        ((6, 4), {"scale": 0.5}, (3, 2)),
        ((2, 300), {"scale": 0.5}, (1, 150)),
        ((0, 30), {"scale": 0.5}, (0, 15)),
        ((49,), {"scale": 1 / 49}, (1,)),
        ((20, 30, 3), {"size": (4, 5)}, (4, 5, 3)),
        ((2, 20, 30, 4), {"size": np.array([4, 5])}, (2, 4, 5, 4)),
        ((2, 8, 8, 3), {"scale": 2}, (2, 16, 16, 3)),
        ((2, 20, 30, 40, 1), {"scale": [1, 0.5, 2]}, (2, 20, 15, 80, 1)),
        ((5, 100, 2), {"size": (7,)}, (5, 7, 2)),
        ((100,), {"scale": 0.53}, (53,)),
        ((300,), {"scale": 1 / 3}, (100,)),
        ((2, 3, 20, 30), {"size": (5, 4), "axes": (-1, 2)}, (2, 3, 4, 5)),
        ((2, 3, 20, 30), {"scale": 1.5, "axes": range(2, 4)}, (2, 3, 30, 45)),
        ((2, 3, 20, 30), {"size": jnp.array([7]), "axes": 1}, (2, 7, 20, 30)),
    ],
)
def test_shapes(shape, options, expected):
    assert result_shape(shape, **options) == expected


@pytest.mark.parametrize("shape", [(2, 3, 20, 30), (2, 2048, 8, 4), (2, 20, 3, 3), (2, 20, 30, 5)])
@pytest.mark.parametrize("options", [{"size": (4, 5)}, {"scale": 2}])
def test_a_layout_is_never_guessed(shape, options):
    with pytest.raises(ValueError, match=r"(?s)channels first.*axes=\(2, 3\).*channels last.*axes=\(1, 2\)"):
        result_shape(shape, **options)


@pytest.mark.parametrize(("shape", "options"), [((48000, 2), {"scale": 0.5}), ((20, 30), {"size": 7})])
def test_rank_2_with_two_meanings_shows_both_calls(shape, options):
    with pytest.raises(ValueError, match=r"(?s)grey image.*axes=\(0, 1\).*channels last.*axes=\(0,\)"):
        result_shape(shape, **options)


def test_one_scale_for_a_grey_image_of_symbolic_size():
    height, width = shape = jax.export.symbolic_shape("h, w")
    assert result_shape(shape, scale=2) == (2 * height, 2 * width)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": (4, 5), "mode": "lanczos"}, ValueError, "mode='lanczos'.*'lanczos3'"),
        ({"size": (4, 5), "axes": "HWC"}, TypeError, "axes='HWC' must be axis numbers"),
        ({"size": (4, -5)}, ValueError, r"size=\(4, -5\).*0 or more"),
        ({"size": (4.5, 5)}, TypeError, "size.*integers"),
        ({"size": (1, 2, 3, 4)}, ValueError, "4 entries"),
        ({"size": (4, 5), "axes": 0}, ValueError, "one entry per resized axis"),
        ({"scale": float("nan")}, ValueError, "scale=nan.*positive and finite"),
        ({"scale": 10**400}, ValueError, "scale is too large for a float"),
        ({"scale": 0.04}, ValueError, "scale=0.04 leaves nothing of an axis of length 20.*at least 1/20"),
        ({"scale": (1, 0.01)}, ValueError, "scale=0.01 leaves nothing of an axis of length 30"),
        ({"scale": 0.25, "axes": -1}, ValueError, "leaves nothing of an axis of length 3"),
        ({"scale": (2, 0)}, ValueError, "positive and finite"),
        ({"scale": "2"}, TypeError, "scale='2'.*number"),
        ({"size": (4, 5), "axes": (0, -3)}, ValueError, "repeats"),
        ({"size": (4, 5), "axes": (0, 3)}, ValueError, "axes.*use -3 to 2"),
        ({}, ValueError, "exactly one of size and scale"),
        ({"size": (4, 5), "scale": 2}, ValueError, "exactly one of size and scale"),
        ({"size": (4, 5), "antialias": "no"}, TypeError, "antialias='no'.*True or False"),
        ({"size": (4, 5), "dtype": "real"}, TypeError, "dtype='real'"),
        ({"size": (4, 5), "dtype": "float64"}, ValueError, "jax_enable_x64"),
        ({"size": (4, 5), "dtype": bool}, TypeError, "nearest"),
        ({"size": (4, 5), "dtype": "complex64"}, TypeError, "real and imaginary"),
        ({"size": (4, 10**10)}, ValueError, "limit of 67,108,864"),
        ({"size": (10**6, 10**6)}, ValueError, "limit of 68,719,476,736"),
        ({"scale": 1e308}, ValueError, "limit"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jaxops.resize(np.zeros((20, 30, 3), np.float32), **options)


@pytest.mark.parametrize("name", ["size", "scale"])
def test_traced_arguments(name):
    with pytest.raises(TypeError, match=f"{name} is traced.*static"):
        jax.jit(lambda value: jaxops.resize(jnp.zeros((4, 4)), **{name: (value, value)}))(2)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.zeros(0), ValueError, "empty"),
        (1.0, ValueError, "scalar"),
        ([[1], [2, 3]], ValueError, "ragged"),
        ("photo.png", TypeError, "array of numbers, got 'photo.png'.*read it first"),
        (np.ma.masked_equal([1, 2], 2), ValueError, r"masked entries.*x\.filled"),
        (None, TypeError, "array of numbers, got None"),
        (np.array([2**40, 0]), ValueError, "do not fit"),
        (np.array([True, False]), TypeError, "nearest"),
    ],
)
def test_bad_data(x, error, message):
    with pytest.raises(error, match=message):
        jaxops.resize(x, 3)


def test_one_number_as_the_size_of_an_image_warns():
    with pytest.warns(UserWarning, match=r"only axis 1 .*size=\(7, 7\)"):
        assert result_shape((20, 30, 3), 7) == (20, 7, 3)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "trilinear", jax.image.ResizeMethod.LANCZOS3])
def test_modes_as_jax_image_spells_them(rng, mode):
    x = rng.random((12, 10), np.float32)
    chex.assert_trees_all_close(
        jaxops.resize(x, (5, 16), mode=mode), jax.image.resize(x, (5, 16), mode), atol=1e-5
    )


@pytest.mark.parametrize(("name", "dtype"), [("B", np.uint8), ("=H", np.uint16), ("UInt8", np.uint8)])
def test_a_dtype_by_name_or_code(name, dtype):
    chex.assert_type(jaxops.resize(np.float32([200]), (1,), dtype=name), dtype)


def test_an_unknown_backend():
    with pytest.raises(ValueError, match=r"backend='fast'.*'auto', 'xla'"):
        jaxops.backend("fast")


def test_equal_but_invalid_arguments_are_not_taken_from_a_cache():
    jaxops.resize(jnp.zeros(4), (1,))
    for size in ((1.0,), (True,)):
        with pytest.raises(TypeError, match="integers"):
            jaxops.resize(jnp.zeros(4), size)


def test_data_as_people_have_it(rng):
    x = rng.random((12, 10, 3), np.float32)
    expected = jaxops.resize(x, (5, 6))
    read_only = x.copy()
    read_only.flags.writeable = False
    views = (
        x[::-1].copy()[::-1],
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(float),
        x.tolist(),
        read_only,
    )
    for view in views:
        chex.assert_trees_all_equal(jaxops.resize(view, [5, 6], mode="Linear", dtype="Float32"), expected)
