"""What holds for every convention. None of these tests needs the libraries themselves."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from fusion_rules import explain, optimize
from jaxops.conventions import (
    interpolate,
    interpolate_v1,
    jax_resize,
    onnx_resize,
    opencv_resize,
    pillow_resize,
    tf_resize,
    tf_v1_resize,
    torch_interpolate,
)
from tests.jaxops.conventions.support import assert_within, noise

# Each takes (N, H, W, C) and a new (height, width).
CALLS = {
    "interpolate": lambda x, size: interpolate(
        x, mode="cubic", sizes=size, axes=(1, 2), pads_end=(0, 1, 0, 0)
    ),
    "interpolate_v1": lambda x, size: interpolate_v1(x, size, axes=(1, 2), mode="linear", antialias=True),
    "jax": lambda x, size: jax_resize(x, (x.shape[0], *size, 3), "lanczos3"),
    "onnx": lambda x, size: onnx_resize(x, sizes=size, axes=(1, 2), mode="cubic", antialias=1),
    "opencv": lambda x, size: opencv_resize(x, size[::-1], interpolation="lanczos4"),
    "pillow": lambda x, size: pillow_resize(x, size[::-1]),
    "tf": lambda x, size: tf_resize(x, size, "gaussian", True),
    "tf_v1": lambda x, size: tf_v1_resize(x, size, "bicubic"),
    "torch": lambda x, size: torch_interpolate(x, size, mode="bicubic", antialias=True),
}
SYMBOLIC_CALLS = {
    **{name: call for name, call in CALLS.items() if name not in ("opencv", "pillow")},
    "interpolate nearest": lambda x, size: interpolate(
        x, mode="nearest", sizes=size, axes=(1, 2), nearest_mode="simple"
    ),
    "interpolate pillow": lambda x, size: interpolate(x, mode="bilinear_pillow", sizes=size, axes=(1, 2)),
    "interpolate scales": lambda x, _: interpolate(x, mode="linear_onnx", scales=(2, 1.5), axes=(1, 2)),
    "jax area": lambda x, size: jax_resize(x, (x.shape[0], *size, 3), "area"),
    "jax nearest": lambda x, size: jax_resize(x, (x.shape[0], *size, 3), "nearest"),
    "onnx scales": lambda x, _: onnx_resize(x, scales=(1, 2, 1.25, 1)),
    "tf area": lambda x, size: tf_resize(x, size, "area"),
    "tf nearest": lambda x, size: tf_resize(x, size, "nearest"),
    "torch area": lambda x, size: torch_interpolate(x.swapaxes(1, 3), size, mode="area"),
    "torch bilinear": lambda x, _: torch_interpolate(x.swapaxes(1, 3), scale_factor=1.5, mode="bilinear"),
    "torch same length": lambda x, _: torch_interpolate(
        x[0].swapaxes(1, 2), scale_factor=1.0625, mode="linear"
    ),
    "torch nearest": lambda x, size: torch_interpolate(x.swapaxes(1, 3), size),
}
IMAGES, SIZE = noise((2, 14, 9, 3)), (5, 21)
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_batches_equal_their_images(self):
        for call in CALLS.values():
            resize = partial(call, size=SIZE)
            mapped = self.variant(jax.vmap(resize))(IMAGES[:, None])[:, 0]
            chex.assert_trees_all_close(mapped, resize(IMAGES), atol=1e-6)


@every_call
def test_derivatives(backend, call):
    check_grads(partial(call, size=SIZE), (IMAGES,), order=1, eps=1, atol=1e-3, rtol=1e-3)


@every_call
def test_is_one_equation_that_fuses(call):
    def activated(x):
        return jax.nn.relu(call(x, SIZE) * 2)

    assert [each.primitive.name for each in jax.make_jaxpr(partial(call, size=SIZE))(IMAGES).eqns] == [
        "resize"
    ]
    assert explain(activated, IMAGES).ops_after == 1
    assert_within(jax.jit(optimize(activated))(IMAGES), activated(IMAGES), 1e-5)


@every_call
def test_nan_stays_local(backend, call):
    resized = call(jnp.ones((1, 40, 40, 3)).at[0, 0, 0, 0].set(jnp.nan), (50, 30))
    assert 0 < np.isnan(resized).mean() < 0.02


@every_call
def test_exports_with_a_symbolic_batch(call):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 14, 9, 3"), np.float32)
    exported = jax.export.export(jax.jit(partial(call, size=SIZE)))(x)
    assert_within(exported.call(IMAGES), call(IMAGES, SIZE), 1e-5)


@pytest.mark.parametrize("call", SYMBOLIC_CALLS.values(), ids=SYMBOLIC_CALLS)
def test_exports_with_symbolic_lengths(call):
    def resize(x):
        return call(x, (2, 2 * x.shape[2] + 1))

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, h, w, 3"), np.float32)
    exported = jax.export.export(jax.jit(resize))(x)
    assert_within(exported.call(IMAGES), resize(IMAGES), 1e-5)


@pytest.mark.parametrize("rule", ["round_prefer_floor", "ceil"])
@pytest.mark.parametrize(("before", "after"), [(100, 35), (31, 17)])
def test_symbolic_lengths_keep_ties(rule, before, after):
    def resize(x, like):
        options = {"mode": "nearest", "sizes": like.shape, "nearest_mode": rule}
        return onnx_resize(x, **options), interpolate(x, **options)

    shapes = (jax.ShapeDtypeStruct((length,), np.int32) for length in jax.export.symbolic_shape("a, b"))
    x, like = jnp.arange(before), jnp.arange(after)
    chex.assert_trees_all_equal(jax.export.export(jax.jit(resize))(*shapes).call(x, like), resize(x, like))


def test_strict_promotion_settings():
    crop = {"roi": [-1, 1], "sizes": [5], "axes": [0], "coordinate_transformation_mode": "tf_crop_and_resize"}

    def with_extra_steps():
        rgba = noise((7, 7, 4), np.uint8)
        halved = opencv_resize(noise((7, 7), np.int16), None, None, 0.5, 0.5, "linear_exact")
        return pillow_resize(rgba, SIZE), onnx_resize(rgba, **crop), halved

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = with_extra_steps()
    chex.assert_trees_all_equal(strict, with_extra_steps())


@pytest.mark.parametrize("name", ["opencv", "pillow"])
def test_refuses_symbolic_lengths(name):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, h, w, 3"), np.float32)
    with pytest.raises(ValueError, match="needs fixed lengths"):
        jax.eval_shape(partial(CALLS[name], size=SIZE), x)


@every_call
def test_takes_data_as_people_have_it(call):
    view = np.broadcast_to(IMAGES[::-1], IMAGES.shape)[::-1]
    expected = call(jnp.asarray(IMAGES), SIZE)
    for x, size in (
        (view, np.array(SIZE)),
        (IMAGES.tolist(), list(SIZE)),
        (IMAGES.astype(">f8"), jnp.array(SIZE)),
    ):
        assert_within(call(np.asarray(x) if call is CALLS["jax"] else x, size), expected, 0)
    assert call(IMAGES[:0], SIZE).shape == (0, *expected.shape[1:])


@every_call
def test_bad_sizes(call):
    call(IMAGES, (5, 1))  # An equal but valid size must not vouch for the ones below.
    for size, error, message in [
        ((5.0, 1.0), TypeError, "must hold integers"),
        ((5, True), TypeError, "must hold integers"),
        ((5, -1), ValueError, "negative length"),
        ((5, 1, 2), ValueError, "entries"),
        ((5, 10**12), ValueError, "past the limit"),
    ]:
        with pytest.raises(error, match=message):
            call(IMAGES, size)
    with pytest.raises(TypeError, match="must be static"):
        jax.jit(call)(IMAGES, SIZE)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (interpolate, {"mode": "area", "sizes": SIZE}, "mode='area' is unknown; use one of 'nearest'"),
        (interpolate, {"mode": "cubic"}, "exactly one of sizes and scales"),
        (interpolate, {"mode": "cubic", "sizes": SIZE}, "name the resized axes"),
        (interpolate, {"mode": "cubic", "scales": [1e30], "axes": [1]}, "past the limit"),
        (interpolate, {"mode": "cubic", "scales": [0], "axes": [1]}, "positive"),
        (
            interpolate,
            {"mode": "cubic", "sizes": [3], "axes": [1], "pads_begin": [1]},
            "pads_begin.*each axis",
        ),
        (interpolate, {"mode": "cubic", "sizes": [3], "axes": [1], "pads_end": [0, -1, 0, 0]}, "negative"),
        (interpolate, {"mode": "cubic", "sizes": [3], "axes": [1], "pads_end": [0, 10**12, 0, 0]}, "limit"),
        (interpolate, {"mode": "cubic", "sizes": [3], "axes": [1], "cube_coeff": np.nan}, "cube_coeff=nan"),
        (interpolate, {"mode": "bicubic_pillow", "sizes": [3], "axes": [1]}, "exactly two axes"),
        (onnx_resize, {"sizes": IMAGES.shape, "cubic_coeff_a": 1e300}, "does not fit in float32"),
        (jax_resize, {"shape": IMAGES.shape, "method": "box"}, "method='box' is unknown"),
        (onnx_resize, {"sizes": IMAGES.shape, "antialias": 1}, "antialias=1 needs a filter"),
        (onnx_resize, {"sizes": IMAGES.shape, "scales": [1] * 4}, "exactly one"),
        (
            onnx_resize,
            {"scales": [1] * 4, "coordinate_transformation_mode": "tf_crop_and_resize"},
            "needs roi",
        ),
        (opencv_resize, {"dsize": None, "fx": 2}, "give no size"),
        (opencv_resize, {"dsize": None, "fx": 0.01, "fy": 1}, "at least 1"),
        (opencv_resize, {"dsize": SIZE, "interpolation": 7}, "interpolation=7 is unknown"),
        (pillow_resize, {"size": (0, 3)}, "at least 1"),
        (pillow_resize, {"size": SIZE, "box": (0, 0, 10, 14)}, r"within \(0, 0, 9, 14\)"),
        (pillow_resize, {"size": SIZE, "reducing_gap": 0.5}, "reducing_gap=0.5.*1 or more"),
        (pillow_resize, {"size": SIZE, "reducing_gap": np.nan}, "reducing_gap=nan.*1 or more"),
        (tf_resize, {"size": SIZE, "method": "linear"}, "method='linear' is unknown"),
        (
            tf_v1_resize,
            {"size": SIZE, "align_corners": True, "half_pixel_centers": True},
            "cannot be combined",
        ),
        (tf_v1_resize, {"size": SIZE, "method": "area", "half_pixel_centers": True}, "cannot be combined"),
        (torch_interpolate, {"size": SIZE, "mode": "linear"}, "rank 3.*'bilinear'"),
        (torch_interpolate, {"size": SIZE, "align_corners": False}, "leave it as None"),
        (torch_interpolate, {"size": SIZE, "antialias": True}, "no meaning with mode='nearest'"),
        (torch_interpolate, {"size": SIZE, "mode": "lanczos"}, "pass antialias=True"),
        (torch_interpolate, {"size": SIZE, "recompute_scale_factor": True}, "pass scale_factor"),
        (torch_interpolate, {"size": SIZE, "scale_factor": 2}, "exactly one"),
        (torch_interpolate, {"scale_factor": 0.01}, "at least 1"),
    ],
)
def test_bad_options(function, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(function, **options), IMAGES)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(pillow_resize, (2, 8, 8)), (pillow_resize, (2, 3, 8, 8)), (opencv_resize, (2, 3, 8, 8))],
)
def test_too_many_channels_shows_the_right_call(function, shape):
    with pytest.raises(ValueError, match=r"(?s)8 channels.*\[\.\.\., None\]"):
        function(np.zeros(shape), SIZE)


def test_corners_aligned(backend):
    x, expected = np.float32([0, 10, 40]), np.float32([0, 5, 10, 25, 40])
    aligned = {"mode": "linear", "sizes": [5], "coordinate_transformation_mode": "align_corners"}
    for resized in (
        interpolate(x, **aligned),
        onnx_resize(x, **aligned),
        torch_interpolate(x[None, None], 5, mode="linear", align_corners=True),
        tf_v1_resize(x[None, :, None], (1, 5), align_corners=True),
    ):
        assert_within(resized.ravel(), expected, 0)


def test_two_cubics(backend):
    x = np.float32([0, 0, 1, 0])
    assert torch_interpolate(x[None, None, None], (1, 8), mode="bicubic").max() == pytest.approx(
        0.8789, abs=1e-4
    )
    assert jax_resize(x, (8,), "cubic").max() == pytest.approx(0.8672, abs=1e-4)


def test_three_meanings_of_area(backend):
    x = np.float32([[0, 0, 9, 0, 0]])
    assert_within(torch_interpolate(x[None], 2, mode="area")[0], np.float32([[3, 3]]), 1e-6)
    assert_within(opencv_resize(x, (2, 1), interpolation="area"), np.float32([[1.8, 1.8]]), 1e-6)
    assert_within(jax_resize(x, (1, 2), "area"), np.float32([[1.8, 1.8]]), 1e-6)
    assert_within(pillow_resize(x, (2, 1), "box"), np.float32([[3, 0]]), 1e-6)


def test_two_nearests(backend):
    x = np.arange(5)[None, None]
    assert torch_interpolate(x, 3).tolist() == [[[0, 1, 3]]]
    assert torch_interpolate(x, 3, mode="nearest-exact").tolist() == [[[0, 2, 4]]]


def test_each_library_settles_a_tie_its_own_way(backend):
    x = np.arange(14)
    options = {
        "mode": "nearest",
        "sizes": [2],
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    assert interpolate(x, **options).tolist() == [0, 6]
    assert onnx_resize(x, **options).tolist() == [0, 7]


def test_long_signals_need_memory_in_proportion(backend):
    x = noise((1, 1, 48000))
    compiled = jax.jit(partial(torch_interpolate, size=96000, mode="linear")).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40 * x.nbytes
    expected = np.interp(np.arange(96000) / 2 - 0.25, np.arange(48000), x.ravel())
    assert_within(compiled(x).ravel(), np.float32(expected), 1e-5)
