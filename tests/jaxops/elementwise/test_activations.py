import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import QParams, QTensor, activation
from jaxops.elementwise.activations import KINDS
from tests.jaxops.elementwise.support import assert_same, exact, real, requantized, run, stored, values_of

CASES = {
    ("identity",): lambda x: x,
    ("negative",): np.negative,
    ("abs",): np.abs,
    ("square",): np.square,
    ("relu",): lambda x: np.maximum(x, 0),
    ("bounded_relu", 6): lambda x: np.clip(x, 0, 6),
    ("lu_bounded_relu", 5, -2): lambda x: np.clip(x, -2, 5),
    ("clamp", -1, 300): lambda x: np.clip(x, -1, 300),
    ("sqrt",): np.sqrt,
    ("round",): np.rint,
    ("linear", 1.5, -0.25): lambda x: 1.5 * x - 0.25,
    ("leaky_relu", 0.1): lambda x: np.where(x > 0, x, 0.1 * x),
    ("elu",): lambda x: np.where(x > 0, x, np.expm1(x)),
    ("elu", 0.5): lambda x: np.where(x > 0, x, 0.5 * np.expm1(x)),
    ("soft_relu",): lambda x: np.logaddexp(x, 0),
    ("logistic",): lambda x: 1 / (1 + np.exp(-x)),
    ("tanh",): np.tanh,
    ("tanh", 1.7, 0.6): lambda x: 1.7 * np.tanh(0.6 * x),
    ("swish",): lambda x: x / (1 + np.exp(-x)),
    ("swish", 1.5): lambda x: x / (1 + np.exp(-1.5 * x)),
    ("hard_sigmoid",): lambda x: np.clip(x + 3, 0, 6) / 6,
    ("hard_swish",): lambda x: x * np.clip(x + 3, 0, 6) / 6,
    ("mish",): lambda x: x * np.tanh(np.logaddexp(x, 0)),
    ("gelu",): lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
X = np.concatenate([np.linspace(-8, 8, 129), [-200, -30, 1e-6, 30, 200, np.nan]])

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def apply_all(x, cases=CASES, **options):
    return [activation(x, *case, **options) for case in cases]


def test_every_kind_has_a_case():
    assert {case[0] for case in CASES} == set(KINDS)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_floats(dtype, backend):
    x = X.astype(dtype)
    for (case, formula), result in zip(CASES.items(), run(apply_all, x), strict=True):
        assert result.dtype == dtype
        tolerance = max(float(jnp.finfo(dtype).eps), 2e-6)
        np.testing.assert_allclose(
            np.float64(result), formula(np.float64(x)), tolerance, 1e-7, err_msg=str(case)
        )


@pytest.mark.parametrize(
    ("params", "out"),
    [
        (QParams(0.07, 120.25, "uint8"), None),
        (QParams(0.05, -3, "int8"), QParams(0.03, 7, "uint8")),
        (QParams(0.0007, 0, "int16"), None),
    ],
    ids=["uint8", "int8 to uint8", "int16"],
)
def test_quantized(params, out, backend):
    values, target = values_of(params.dtype), out or params
    results = run(lambda values: apply_all(QTensor(values, params), out=out), values)
    for (case, formula), result in zip(CASES.items(), results, strict=True):
        steps = formula(np.float64(real(values, params))) / target.scale + target.zero_point
        expected = np.clip(np.nan_to_num(steps), np.iinfo(target.dtype).min, np.iinfo(target.dtype).max)
        assert result.dtype == target.dtype
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=0.501, err_msg=str(case))


@pytest.mark.parametrize("zero_point", [0, 2.5, 3.5, -0.32, 300])
def test_clamping_stored_integers_equals_clamping_real_values(zero_point):
    params, values = QParams(0.4, zero_point, "uint8"), values_of("uint8")
    for case, bounds in {("relu",): (0, None), ("lu_bounded_relu", 7, -1): (-1, 7)}.items():
        expected = requantized(real(values, params).clip(*bounds), params)
        assert_same(activation(QTensor(values, params), *case).values, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_plain_integers_are_exact_and_saturate(dtype, backend):
    cases, x = [case for case in CASES if KINDS[case[0]].keeps_integers], values_of(dtype)
    for case, result in zip(cases, run(lambda x: apply_all(x, cases), x), strict=True):
        assert_same(result, stored(CASES[case](exact(x)), dtype))


def test_gradients_match_finite_differences():
    x, step = np.concatenate([np.linspace(-8, 8, 33), [-200, 200]]) + 0.123, 1e-6
    slopes = jax.jit(jax.vmap(lambda x: [jax.grad(activation)(x, *case) for case in CASES]))(np.float32(x))
    for (case, formula), slope in zip(CASES.items(), slopes, strict=True):
        expected = (formula(x + step) - formula(x - step)) / (2 * step)
        np.testing.assert_allclose(slope, expected, 1e-4, 1e-5, err_msg=str(case))


def test_corners_have_the_slopes_of_jax_nn():
    x = np.float32([0, 3, 6])
    for case, same in {("relu",): jax.nn.relu, ("bounded_relu", 6): jax.nn.relu6}.items():
        assert_same(
            jax.vmap(jax.grad(lambda x, case=case: activation(x, *case)))(x), jax.vmap(jax.grad(same))(x)
        )


def test_parameters_can_be_learned_and_per_channel():
    x, slopes = np.float32([[-2, -4], [6, -8]]), np.float32([0.5, 0.25])
    assert_same(activation(x, "PReLU", slopes), np.float32([[-1, -1], [6, -2]]))
    assert_same(activation(x, "linear", slopes, [1, 2]), x * slopes + np.float32([1, 2]))
    assert jax.grad(lambda a: activation(x, "leaky_relu", a).sum())(0.1) == -14


@pytest.mark.parametrize(
    ("arguments", "is_relu", "is_relu6"),
    [
        (("relu",), True, False),
        (("RELU",), True, False),
        (("bounded_relu", 6), False, True),
        (("bounded_relu", np.float32(6), 3), False, True),
        (("bounded_relu", 5), False, False),
        (("lu_bounded_relu", 6, 0), False, True),
        (("lu_bounded_relu", 6, -1), False, False),
        (("lu_bounded_relu", 0, 6), False, False),
        (("clamp", 0, 6), False, True),
        (("linear", 6, 0), False, False),
    ],
)
def test_recognising_relu(arguments, is_relu, is_relu6):
    assert (jaxops.is_relu(*arguments), jaxops.is_relu6(*arguments)) == (is_relu, is_relu6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, "rely"), ValueError, "kind='rely' is unknown.*'relu'.*'gelu'"),
        ((X, "bounded_relu"), ValueError, "a is required.*upper bound"),
        ((X, "lu_bounded_relu", 6), ValueError, "b is required.*lower bound"),
        ((X, "lu_bounded_relu", 0, 6), ValueError, "empty range.*a is the upper bound"),
        ((X, "relu", 6), ValueError, "relu has no such parameter"),
        ((X, "elu", np.nan), ValueError, "a is NaN"),
        ((np.uint8(1), "tanh"), TypeError, r"dtype uint8.*astype\('float32'\).*relu"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        activation(*arguments)
