"""Models that are already quantized reach the int8 kernels under plain `optimize`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import applied, check, conv, floats, integers, positive
from tests.fusion_rules.int8.networks import fused_layers, kernels

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")

WEIGHTS = QTensor(integers(3, 3, 16, 16), QParams(np.asarray(positive(16)) / 500, axis=3))
DATA = QTensor(integers(2, 9, 9, 16, dtype="uint8"), QParams(0.02, 100, "uint8"))


def integer_kernels(fn, *args):
    return sum(layer.is_integer for layer in kernels(optimize(fn), *args))


def layer(q, weights=WEIGHTS):
    return conv(jaxops.dequantize(q), jaxops.dequantize(weights))


@pytest.mark.parametrize(
    "weights",
    [
        WEIGHTS,
        QTensor(integers(3, 3, 16, 16, dtype="uint8"), QParams(0.01, 128, "uint8")),
        QTensor(integers(3, 3, 16, 16) // 16, QParams(0.1)),
    ],
    ids=["per channel", "uint8", "4 bits"],
)
def test_qtensors_with_padding_a_zero_point_and_a_batch_norm(weights):
    def fn(q):
        return (layer(q, weights) - floats(16)) * floats(16, seed=1)

    check(fn, DATA)
    assert integer_kernels(fn, DATA) == 1


def test_weights_that_are_arguments():
    weights = QTensor(WEIGHTS.values, QParams(0.01))
    check(layer, DATA, weights)
    assert integer_kernels(layer, DATA, weights) == 1


def test_fake_quantize_keeps_its_values_and_gradient():
    weights = floats(3, 3, 16, 16)
    peaks = abs(weights).max((0, 1, 2))

    def fn(x):
        rounded = jaxops.fake_quantize(weights, -peaks, peaks, -peaks, peaks, 255)
        return conv(jaxops.fake_quantize(x, -1.0, 1.55, -1.0, 1.55), rounded)

    check(fn, floats(2, 9, 9, 16))
    assert integer_kernels(fn, floats(2, 9, 9, 16)) == 1


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6, jax.nn.silu, lambda y: y])
@pytest.mark.parametrize(
    "params", [QParams(0.02, 0, "uint8"), QParams(0.07, -20, "int8")], ids=["uint8", "int8"]
)
def test_requantizing_lands_at_most_one_step_away_and_rarely(activation, params):
    def fn(q):
        return jaxops.quantize(activation(layer(q) + floats(16) + jaxops.dequantize(q)), params).values

    difference = abs(jax.jit(optimize(fn))(DATA).astype(int) - fn(DATA))
    assert difference.max() <= 1 and difference.mean() < 0.003
    assert "fold-requantize" in applied(explain(fn, DATA))
    assert [each.post_ops.dtype for each in fused_layers(optimize(fn), DATA)] == [params.dtype]


def test_inside_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ["batch"]), jax.P("batch")
    fn = jax.shard_map(lambda x: layer(QTensor(x, DATA.params)), mesh=mesh, in_specs=spec, out_specs=spec)
    check(fn, DATA.values)
    assert integer_kernels(fn, DATA.values) == 1


def test_wide_int8_sums_are_exact():
    x, weights = (127 - abs(integers(*shape) % 4) for shape in [(1, 128, 8, 8), (8, 128, 3, 3)])

    def fn(x, weights):
        return jax.lax.conv_general_dilated(x, weights, (1, 1), "VALID", preferred_element_type=np.int32)

    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(x, np.int64), (3, 3), (2, 3))
    np.testing.assert_array_equal(optimize(fn)(x, weights), np.einsum("ncyxij,ocij->noyx", windows, weights))
    assert integer_kernels(fn, x, weights) == 1


@pytest.mark.parametrize(
    "rules", [DEFAULT_RULES, DEFAULT_RULES.without("choose-layout")], ids=["kernel", "xla"]
)
def test_a_widened_matmul_with_a_zero_point_is_exact(rules):
    x, matrix = integers(2, 37, 50, dtype="uint8"), integers(50, 21)

    def fn(x, matrix):
        return (x.astype(jnp.int32) - 7) @ matrix.astype(jnp.int32)

    expected = (np.asarray(x, np.int64) - 7) @ np.asarray(matrix)
    np.testing.assert_array_equal(jax.jit(optimize(fn, rules=rules))(x, matrix), expected)
    np.testing.assert_array_equal(jax.vmap(optimize(fn, rules=rules), (0, None))(x, matrix), expected)
    assert integer_kernels(fn, x, matrix) == 1


def test_sums_that_wrap_in_8_bits_are_left_alone():
    assert not applied(check(jnp.matmul, integers(64, 64), integers(64, 64)))
