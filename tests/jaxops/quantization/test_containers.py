import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import QParams, QTensor, dequantize, quantize
from tests.jaxops.elementwise.support import assert_same


def test_concrete_parameters_are_static_and_compare_by_value():
    params = QParams([0.1, 0.2], 0, "uint8", axis=1)
    same = QParams(jnp.array([0.1, 0.2]), [-0.0, 0], jnp.uint8, np.int64(1))
    assert params == same == pickle.loads(pickle.dumps(params))
    assert hash(params) == hash(same)
    assert jax.tree.leaves(params) == []
    for other in (
        QParams([0.1, 0.3], 0, "uint8", 1),
        QParams([0.1, 0.2], 1, "uint8", 1),
        QParams([0.1, 0.2], axis=1),
        params.with_axis(0),
    ):
        assert params != other


def test_parameters_do_not_follow_later_changes_to_the_callers_array():
    scales = np.float32([1, 2])
    params = QParams(scales, axis=0)
    scales[0] = 5
    assert list(params.scale) == [1, 2]


def dynamically_quantized(x):
    return quantize(x, QParams(jnp.abs(x).max() / 127))


def test_traced_parameters_are_leaves():
    x = np.float32([1, -127, 64])
    q = jax.jit(dynamically_quantized)(x)
    assert len(jax.tree.leaves(q)) == 3
    assert_same(jax.jit(lambda q: dequantize(jaxops.add(q, q)))(q), np.clip(2 * x, -128, 127))
    assert_same(jaxops.subtract(q, QTensor(np.int8(1), QParams(1.0))).values, np.int8([0, -128, 63]))
    with pytest.raises(ValueError, match="not known to be equal"):
        jax.jit(jaxops.add)(q, q)


def test_vmap_gives_each_example_its_own_parameters():
    xs = np.float32([[1, 127], [254, -4]])
    stack = jax.vmap(dynamically_quantized)(xs)
    assert_same(jax.vmap(dequantize)(stack), xs)
    with pytest.raises(ValueError, match=r"a stack of parameters.*jax.vmap"):
        dequantize(stack)


def test_the_channel_axis_follows_the_data_through_vmap_and_scan():
    xs, scales = np.arange(8, dtype=np.float32).reshape(2, 2, 2), [1, 0.5]
    whole = quantize(xs, QParams(scales, axis=1))
    assert jax.vmap(lambda x: quantize(x, QParams(scales, axis=0)))(xs).params == whole.params
    assert_same(jax.vmap(dequantize)(whole), xs)
    assert_same(jax.lax.scan(lambda _, q: (None, dequantize(q)), None, whole)[1], xs)


def test_the_channel_axis_follows_broadcasting():
    q = QTensor(np.int8([[2, 2], [2, 2]]), QParams([1, 0.5], axis=0))
    total = jaxops.add(q, np.ones((2, 1, 1), np.uint8))
    assert_same(dequantize(total), np.float32([[[3, 3], [2, 2]]] * 2))


def test_a_quantized_carry_keeps_its_structure():
    start = QTensor(np.int8([[1, 2]]), QParams([1, 0.5], axis=1))
    result = jax.lax.fori_loop(
        0, 2, lambda _, q: jaxops.activation(jaxops.add(q, q), "linear", np.float32([1, 1])), start
    )
    assert_same(result.values, np.int8([[4, 8]]))


def test_lists_take_the_dtype_of_the_parameters():
    assert_same(QTensor([[0, 255]], QParams(1, 0, "uint8")).values, np.uint8([[0, 255]]))
    with pytest.raises(TypeError, match="parameters are for int8"):
        QTensor([0, 255], QParams(1))


def test_repr():
    q = QTensor(np.int8([1]), QParams(0.5, 3))
    assert repr(q) == "QTensor(array([1], dtype=int8), QParams(scale=0.5, zero_point=3, dtype=int8))"


@pytest.mark.parametrize("scale", [0, -1.0, np.inf, np.nan, 1e-60, 1e60, [1, 0]])
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_a_scale_must_be_positive_and_finite(scale):
    with pytest.raises(ValueError, match=r"scale=.*positive and finite"):
        QParams(scale, axis=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QParams(1, np.nan), ValueError, "zero_point=nan.*finite"),
        (lambda: QParams(1, 1, "int16"), ValueError, "int16 is symmetric"),
        (lambda: QParams(1, 0, "int32"), TypeError, "use uint8, int8 or int16"),
        (lambda: QParams([1, 2]), ValueError, "axis=None.*the axis that they run along"),
        (lambda: QParams([1, 2], [1, 2, 3], axis=0), ValueError, "2 entries and zero_point has 3"),
        (lambda: QParams([1, 2], axis=(0, 1)), ValueError, "one axis number"),
        (lambda: QParams("big"), TypeError, "scale must be an array of numbers"),
        (
            lambda: QTensor(np.uint8([1]), QParams(1)),
            TypeError,
            "dtype uint8, but its parameters are for int8",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
