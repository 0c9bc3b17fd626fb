import jax
import numpy as np
import pytest

import jaxops
from jaxops import QParams, QTensor, dequantize, interpolate, resize
from jaxops.resizing.resize import MODES
from tests.jaxops.elementwise.support import assert_same
from tests.layouts.oracle import POSITIONS, VOLUMES, physical, with_junk

FSV16 = "b_fs_yx_fsv16"


def assert_stores(blocked, expected, layout, atol=1e-5):
    """Spare lanes must be exactly zero."""
    expected = np.asarray(expected)
    assert (blocked.layout, blocked.shape, blocked.dtype) == (layout, expected.shape, expected.dtype)
    np.testing.assert_allclose(np.float32(blocked.data), np.float32(physical(expected, layout)), atol=atol)
    assert not np.asarray(blocked.data)[~physical(np.ones(expected.shape, bool), layout)].any()


@pytest.mark.parametrize("layout", POSITIONS)
def test_every_layout_equals_the_plain_resize(layout, rng, backend):
    shape, size = ((2, 35, 3, 4, 5), (5, 3, 8)) if layout in VOLUMES else ((2, 35, 6, 7), (9, 4))
    x = rng.standard_normal(shape, np.float32)
    assert_stores(resize(with_junk(x, layout), size), resize(x, size, axes=range(2, x.ndim)), layout)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "channels"), [("float32", 32), ("uint8", 17)])
def test_every_mode(mode, dtype, channels, rng, backend):
    x = rng.integers(0, 256, (2, channels, 8, 9)).astype(dtype)
    result = resize(with_junk(x, FSV16, 99), scale=1.5, mode=mode)
    assert_stores(
        result, resize(x, scale=1.5, mode=mode, axes=(2, 3)), FSV16, 1 if dtype == "uint8" else 1e-3
    )


@pytest.mark.parametrize("channels", [16, 17])
def test_a_blocked_resize_is_one_equation(channels):
    jaxpr = jax.make_jaxpr(lambda x: resize(x, scale=2))(
        with_junk(np.ones((1, channels, 4, 4), np.float32), FSV16)
    )
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["resize" if channels == 16 else "fused"]


@pytest.mark.parametrize(
    "options", [{"size": (3, 20, 4, 4)}, {"size": 7, "axes": 1}, {"size": (4, 5)}], ids=str
)
def test_blocked_axes_and_unchanged_sizes(options, rng):
    x, layout = rng.standard_normal((2, 17, 4, 5), np.float32), "bs_fs_yx_bsv16_fsv16"
    expected = x if options["size"] == (4, 5) else resize(x, **options)
    assert_stores(resize(with_junk(x, layout), **options), expected, layout)


@pytest.mark.parametrize("mode", ["nearest", "linear", "linear_onnx", "cubic", "bicubic_pillow"])
@pytest.mark.parametrize("pads", [(0, 0, 1, 2), (1, 2, 0, 1)])
def test_interpolate(mode, pads, rng):
    x = rng.standard_normal((2, 17, 5, 6), np.float32)
    options = {"mode": mode, "sizes": (8, 4), "axes": (2, 3), "pads_begin": pads}
    assert_stores(interpolate(with_junk(x, FSV16), **options), interpolate(x, **options), FSV16)


def test_junk_reaches_no_gradient(rng, backend):
    x, cotangent = (rng.standard_normal((2, 17, n, n), np.float32) for n in (4, 7))
    (expected,) = jax.vjp(lambda x: resize(x, (7, 7), axes=(2, 3)), x)[1](cotangent)
    (result,) = jax.vjp(lambda x: resize(x, (7, 7)), with_junk(x, FSV16))[1](with_junk(cotangent, FSV16))
    assert_stores(result, expected, FSV16)


def test_vmap(rng):
    x = rng.standard_normal((1, 17, 4, 4), np.float32)
    stack = jax.tree.map(lambda data: np.stack([data, -data]), with_junk(x, FSV16))
    result = jax.tree.map(lambda data: data[1], jax.vmap(lambda x: resize(x, scale=2))(stack))
    assert_stores(result, resize(-x, scale=2, axes=(2, 3)), FSV16)


def assert_near_real_values(q, expected):
    shape = (-1, 1, 1)
    steps = np.asarray(expected) / np.reshape(q.params.scale, shape) + np.reshape(q.params.zero_point, shape)
    np.testing.assert_allclose(q.values, steps.clip(0, 255), atol=0.55)


@pytest.mark.parametrize(
    "params", [QParams(0.1, 99.5, "uint8"), QParams([1, 2, 3], [0, 50, 200], "uint8", 1)], ids=str
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_qtensor_keeps_its_parameters(params, mode, rng, backend):
    q = QTensor(rng.integers(0, 256, (2, 3, 6, 7), np.uint8), params)
    for function in (
        lambda x: resize(x, (9, 4), axes=(2, 3), mode=mode),
        lambda x: interpolate(x, mode=mode, sizes=(9, 12), axes=(2, 3), pads_end=(0, 0, 2, 1)),
    ):
        result = function(q)
        assert result.params == params
        assert_near_real_values(result, function(dequantize(q)))


@pytest.mark.parametrize("mode", ["nearest", "linear_onnx", "bilinear_pillow"])
def test_pads_are_real_zeros(mode):
    q = QTensor(np.full((2, 2), 100, np.uint8), QParams(0.5, 100, "uint8"))
    assert_same(
        interpolate(q, mode=mode, sizes=(7, 7), pads_end=(2, 1)).values, np.full((7, 7), 100, np.uint8)
    )


def test_a_qtensor_is_resized_as_integers():
    q = QTensor(np.int8([0, 1]), QParams(1, 5))
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(lambda q: resize(q, 4))(q).eqns] == ["resize"]
    assert_same(resize(q, 4).values, np.int8([0, 0, 1, 1]))
    assert_same(resize(q, 4, dtype="float16"), np.float16([-5, -4.75, -4.25, -4]))


def test_a_blocked_qtensor_with_traced_parameters(rng):
    values = rng.integers(0, 256, (2, 5, 4, 4), np.uint8)

    def upsample(values, scale):
        return resize(QTensor(values, QParams(scale, 7, "uint8")), scale=2, mode="nearest")

    result = jax.jit(upsample)(with_junk(values, FSV16, 9), 0.5)
    assert result.params == QParams(0.5, 7, "uint8")
    assert_stores(result.values, values.repeat(2, 2).repeat(2, 3), FSV16, 0)


def test_errors():
    x = np.zeros((2, 3, 4, 5), np.int8)
    q = jaxops.quantize(x, QParams([1, 2, 3], axis=1))
    with pytest.raises(ValueError, match=r"spatial axes \(2, 3\)"):
        resize(with_junk(x, FSV16, 0), (4, 4, 4))
    with pytest.raises(ValueError, match="one scale per entry of axis 1"):
        resize(q, 6, axes=1)
    with pytest.raises(TypeError, match="keeps its parameters"):
        resize(q, 6, axes=2, dtype="uint8")
