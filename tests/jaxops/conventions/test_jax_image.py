import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxops.conventions import jax_resize
from tests.jaxops.conventions.support import assert_within, few, noise, pairs


@pytest.mark.parametrize("method", jax.image.ResizeMethod, ids=lambda method: method.name)
@few
@given(before=pairs, after=pairs, antialias=st.booleans())
@example(before=(1013, 5), after=(331, 1777), antialias=False)
@example(before=(65, 3), after=(42, 2), antialias=False)
def test_equals_jax_image(backend, method, before, after, antialias):
    x, shape = noise((2, *before, 3)), (2, *after, 3)
    tolerance = 0 if method.name == "NEAREST" else 1e-5
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU, its weights come from approximate divisions
        expected = np.asarray(jax.image.resize(x, shape, method, antialias))
    assert_within(jax_resize(x, shape, method, antialias), expected, tolerance)


@pytest.mark.parametrize(("before", "after"), [(94, 141), (42, 83), (14, 41), (26, 47), (1000, 1777)])
def test_nearest_follows_the_float32_pick(backend, before, after):
    picked = jax_resize(np.arange(before), (after,), "nearest")
    assert_within(picked, jax.image.resize(jnp.arange(before), (after,), "nearest"), 0)


@pytest.mark.parametrize(
    "name", ["bilinear", "trilinear", "triangle", "bicubic", "tricubic", "bicubic-pytorch"]
)
def test_aliases(name):
    x = noise((9,))
    assert_within(jax_resize(x, (14,), name.upper(), False), jax.image.resize(x, (14,), name, False), 1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool", "bfloat16", "complex64"])
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_dtypes(dtype, method):
    x = jnp.arange(12).reshape(3, 4).astype(dtype) * (1 + 2j if dtype == "complex64" else True)
    actual, expected = jax_resize(x, (6, 2), method), jax.image.resize(x, (6, 2), method)
    assert actual.dtype == expected.dtype
    tolerance = 0.1 if dtype == "bfloat16" else 1e-5
    np.testing.assert_allclose(actual.astype("complex64"), expected.astype("complex64"), atol=tolerance)


@pytest.mark.parametrize("method", ["nearest", "cubic", "area"])
def test_coordinates_widen_with_x64(method):
    with jax.enable_x64(True):
        x = noise((1013,), np.float64)
        assert_within(jax_resize(x, (1777,), method), jax.image.resize(x, (1777,), method), 1e-10)


def test_gradient_with_every_axis_resized(backend):
    x, weights = noise((3, 7, 10)), noise((5, 4, 21))

    def gradient(resize):
        return jax.grad(lambda x: jnp.vdot(resize(x, weights.shape, "lanczos3"), weights))(x)

    assert_within(gradient(jax_resize), gradient(jax.image.resize), 1e-5)


def test_empty_result():
    assert jax_resize(noise((3, 4)), (0, 5), "linear").shape == (0, 5)
