import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import QParams, QTensor, dequantize, fake_quantize, quantize
from tests.jaxops.elementwise.support import assert_same, real, requantized, run, stored, values_of
from tests.layouts.oracle import physical, with_junk

PARAMS = [
    QParams(0.1, 128, "uint8"),
    QParams(7, -0.32, "uint8"),
    QParams(0.03, -3),
    QParams(1 / 3, 0, "int16"),
]


@pytest.mark.parametrize("params", PARAMS, ids=str)
def test_quantize_at_and_around_every_tie(params, backend):
    ties = np.float32((np.arange(-400, 400) / 2 - params.zero_point) * params.scale)
    x = np.concatenate(
        [ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), np.float32([1e30, np.inf, -np.inf])]
    )
    assert_same(run(lambda x: quantize(x, params), x), requantized(x, params))


@pytest.mark.parametrize("params", PARAMS, ids=str)
def test_every_stored_value_survives_a_round_trip(params, backend):
    def there_and_back(values):
        x = dequantize(QTensor(values, params))
        return x, quantize(x, params)

    values = values_of(params.dtype)
    x, back = run(there_and_back, values)
    assert_same(x, real(values, params))
    assert_same(back, values)


def test_ties_go_to_even_and_nan_to_zero(backend):
    nan_with_payload = np.uint32(0x7FC01234).view(np.float32)
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, np.nan, nan_with_payload], np.float32)
    assert_same(run(lambda x: quantize(x, QParams(1)), x), np.int8([0, 2, 2, 0, -2, 0, 0]))


@given(st.integers(-3, 2), st.sampled_from(["uint8", "int8"]), st.booleans(), st.integers(0, 99))
def test_per_channel(axis, dtype, is_traced, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 30, (3, 4, 5)).astype(np.float32)
    scale, zero_point = rng.uniform(0.1, 2, (2, x.shape[axis])).astype(np.float32)

    def convert(x, scale, zero_point):
        q = quantize(x, QParams(scale, zero_point, dtype, axis))
        return q, dequantize(q)

    q, back = (jax.jit(convert) if is_traced else convert)(x, scale, zero_point)
    assert q.params == QParams(scale, zero_point, dtype, axis)
    scale, zero_point = (each.reshape(-1, *[1] * (2 - axis % 3)) for each in (scale, zero_point))
    assert_same(q.values, stored(np.rint(x / scale + zero_point), dtype))
    assert_same(back, (np.float32(q.values) - zero_point) * scale)


@pytest.mark.parametrize("layout", ["b_fs_yx_fsv4", "fs_b_yx_fsv32", "bs_fs_yx_bsv16_fsv16", "byxf"])
def test_blocked_per_channel(layout, rng, backend):
    x = rng.normal(0, 30, (2, 35, 22, 23)).astype(np.float32)
    params = QParams(rng.uniform(0.1, 2, 35), 100, "uint8", axis=1)
    plain, blocked = quantize(x, params), quantize(with_junk(x, layout), params)
    values = np.asarray(plain.values)
    assert_same(blocked.values.data, physical(values, layout))
    back = dequantize(QTensor(with_junk(values, layout, 9), params))
    assert_same(back.data, physical(np.asarray(dequantize(plain)), layout))


def test_other_dtypes_and_requantizing():
    q = quantize(np.array([1, -2.5], jnp.bfloat16), QParams(0.5))
    assert_same(dequantize(q, "float16"), np.float16([1, -2.5]))
    assert_same(quantize(q, QParams(0.25, 20, "uint8")).values, np.uint8([24, 10]))
    assert_same(quantize([1, 2], QParams(0.5)).values, np.int8([2, 4]))
    with jax.enable_x64(True):
        assert_same(quantize(np.float64([0.5 + 1e-12, 1e9]), QParams(1)).values, np.int8([1, 127]))


def test_dequantize_is_differentiable_in_traced_parameters():
    def total(scale, zero_point):
        return dequantize(QTensor(np.int8([3, 5]), QParams(scale, zero_point))).sum()

    assert jax.grad(total, (0, 1))(0.5, 1.0) == (6, -1)


def fake_quantized(x, il, ih, ol, oh, levels):
    il, ih, ol, oh, steps = map(np.float32, (il, ih, ol, oh, levels - 1))
    with np.errstate(all="ignore"):
        inside = np.rint((x - il) / (ih - il) * steps) / steps * (oh - ol) + ol
    return np.where(x <= np.minimum(il, ih), ol, np.where(x > np.maximum(il, ih), oh, inside))


@pytest.mark.parametrize(
    "arguments",
    [
        (0, 2.55, 0, 2.55, 256),
        (-1.5, 2, -128, 127, 255),
        (2, -1, 0, 10, 7),
        (0.5, 0.5, -1, 1, 2),
        (0, 3, 5, -5, 65536),
    ],
    ids=str,
)
def test_fake_quantize(arguments, backend):
    x = np.float32([*np.arange(-600, 700) / 200, np.nan, np.inf, -np.inf])
    result = run(lambda x: fake_quantize(x, *arguments), x)
    np.testing.assert_allclose(result, fake_quantized(x, *arguments), rtol=1e-6, atol=1e-5)


def test_fake_quantize_rounds_to_even_and_always_clamps():
    x = np.float16([-50, 0.5, 1.5, 2.5, 50])
    assert_same(fake_quantize(x, 0, 4, 0, 4, levels=5), np.float16([0, 0, 2, 2, 4]))
    assert_same(fake_quantize(x[::4], 0, 1, 10, 20), np.float16([10, 20]))


def test_fake_quantize_matches_openvino(rng):
    openvino = pytest.importorskip("openvino")
    ops = pytest.importorskip("openvino.opset13")
    x = rng.normal(0, 2, (2, 3, 8, 8)).astype(np.float32)
    ranges = [sign * rng.uniform(1, 3, (1, 3, 1, 1)).astype(np.float32) for sign in (-1, 1, -1, 1)]
    data = ops.parameter(x.shape, np.float32)
    model = openvino.Model([ops.fake_quantize(data, *map(ops.constant, ranges), 16)], [data])
    expected = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    np.testing.assert_allclose(fake_quantize(x, *ranges, levels=16), expected, atol=1e-5)


def test_the_gradient_is_straight_through_inside_the_range():
    x = np.float32([-np.inf, -1, 0, 0.3, 1.7, 2, 3])
    assert_same(jax.grad(lambda x: fake_quantize(x, 0, 2, 0, 2).sum())(x), np.float32([0, 0, 1, 1, 1, 1, 0]))
    np.testing.assert_allclose(jax.grad(lambda x: fake_quantize(x, 0, 2, 0, 6, 4))(0.4), 3, 1e-6)


def test_ranges_can_be_learned_even_when_they_binarise():
    gradient = jax.grad(lambda *ranges: fake_quantize(np.float32([-5, 5, 6]), *ranges).sum(), (0, 1, 2, 3))
    assert gradient(0.0, 1.0, 0.0, 1.0) == gradient(1.0, 1.0, 0.0, 1.0) == (0, 0, 1, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(np.ones(3), 0.1), TypeError, "params=0.1 must be a QParams"),
        (lambda: quantize(np.ones(3), QParams([1, 2], axis=0)), ValueError, "has 3 channels"),
        (lambda: quantize(np.ones(3), QParams([1, 2], axis=1)), ValueError, "axis=1, which data of shape"),
        (lambda: quantize(1j, QParams(1)), TypeError, "unsupported dtype"),
        (lambda: dequantize(np.int8(1)), TypeError, "must be a QTensor"),
        (lambda: dequantize(quantize(1.0, QParams(1)), "int32"), TypeError, "use float32"),
        (lambda: fake_quantize(np.uint8(1), 0, 1, 0, 1), TypeError, "x is uint8.*float32"),
        (lambda: fake_quantize(1.0, 0, 1, 0, 1, levels=1), ValueError, "levels=1 is invalid"),
        (lambda: fake_quantize(1.0, 0, 1, 0, 1, levels=2.5), TypeError, "must hold integers"),
        (lambda: fake_quantize(np.ones(3), np.ones(2), 1, 0, 1), ValueError, r"input_low has shape \(2,\)"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
