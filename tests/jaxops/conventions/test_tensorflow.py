import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxops.conventions import tf_resize, tf_v1_resize
from tests.jaxops.conventions.support import assert_within, few, noise, pairs

tf = pytest.importorskip("tensorflow")

METHODS = ["bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]
V1_OPS = {
    "bilinear": tf.compat.v1.image.resize_bilinear,
    "nearest": tf.compat.v1.image.resize_nearest_neighbor,
    "bicubic": tf.compat.v1.image.resize_bicubic,
    "area": tf.compat.v1.image.resize_area,
}


@pytest.mark.parametrize("method", METHODS)
@few
@given(before=pairs, size=pairs, antialias=st.booleans())
@example(before=(1013, 5), size=(331, 1777), antialias=True)
def test_equals_tensorflow(backend, method, before, size, antialias):
    images = noise((2, *before, 3))
    expected = tf.image.resize(images, size, method, antialias=antialias)
    assert_within(tf_resize(images, size, method, antialias), expected, 0 if method == "nearest" else 1e-5)


@pytest.mark.parametrize(
    ("method", "option"),
    [
        (method, option)
        for method in V1_OPS
        for option in (None, "align_corners", "half_pixel_centers")
        if (method, option) != ("area", "half_pixel_centers")
    ],
)
@few
@given(before=pairs.filter(lambda size: min(size) > 1), size=pairs)
def test_v1_equals_tensorflow(backend, method, option, before, size):
    images, options = noise((2, *before, 1)), {option: True} if option else {}
    expected = V1_OPS[method](images, size, **options)
    assert_within(tf_v1_resize(images, size, method, **options), expected, 0 if method == "nearest" else 1e-5)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "lanczos3"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_one_image_and_result_dtypes(backend, method, dtype):
    image = noise((7, 9, 21), dtype)
    assert_within(tf_resize(image, (11, 4), method), tf.image.resize(image, (11, 4), method), 1e-4)


@pytest.mark.parametrize("name", ["BILINEAR", "NEAREST_NEIGHBOR", "BICUBIC", "AREA"])
def test_constants(name):
    images, constant = noise((1, 7, 9, 2)), getattr(tf.compat.v1.image.ResizeMethod, name)
    for method in (constant, name, getattr(tf.image.ResizeMethod, name)):
        expected = tf.compat.v1.image.resize(images, (11, 4), constant)
        assert_within(tf_v1_resize(images, (11, 4), method), expected, 1e-5)


@pytest.mark.parametrize("size", [(10, 10), (5, 100), (50, 7)])
def test_preserve_aspect_ratio(size):
    image = noise((14, 21, 1))
    expected = tf.image.resize(image, size, preserve_aspect_ratio=True)
    assert_within(tf_resize(image, size, preserve_aspect_ratio=True), expected, 1e-5)


@pytest.mark.parametrize(
    ("method", "antialias"), [("bilinear", False), ("bicubic", False), ("gaussian", True)]
)
def test_gradients_equal_tensorflow(backend, method, antialias):
    images, cotangent = tf.constant(noise((2, 7, 13, 3))), noise((2, 17, 5, 3))
    with tf.GradientTape() as tape:
        tape.watch(images)
        resized = tf.image.resize(images, (17, 5), method, antialias=antialias)
    _, pull_back = jax.vjp(lambda x: tf_resize(x, (17, 5), method, antialias), images.numpy())
    assert_within(pull_back(cotangent)[0], tape.gradient(resized, images, tf.constant(cotangent)), 1e-5)


def test_area_spreads_a_single_sample_between_aligned_corners():
    resized = tf_v1_resize(np.full((1, 1, 1), 3.0), (4, 2), "area", align_corners=True)
    assert_within(resized, np.full((4, 2, 1), 3, np.float32), 0)
