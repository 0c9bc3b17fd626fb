import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.elementwise.scaled_product import simplest_fraction
from tests.jaxops.elementwise.support import assert_same, exact, pairs, rounded, run, stored, values_of

FORMULAS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
}
PREDICATES = [
    "equal",
    "not_equal",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "logical_and",
    "logical_or",
]
OVERFLOWS = ("saturate", "wrap")
ROUNDINGS = ("nearest_even", "nearest_away", "trunc", "floor")
DTYPE_PAIRS = [
    *itertools.product(["uint8", "int16", "int32"], repeat=2),
    ("int8", "int8"), ("int8", "uint8"), ("uint16", "int16"), ("uint32", "uint32"), ("int32", "uint32"),
]  # fmt: skip


def check_arithmetic(a, b, dtype=None):
    cases = list(itertools.product(FORMULAS, OVERFLOWS))
    results = run(
        lambda a, b: [getattr(jaxops, name)(a, b, overflow=o, dtype=dtype) for name, o in cases], a, b
    )
    for (name, overflow), result in zip(cases, results, strict=True):
        expected = FORMULAS[name](exact(a), exact(b))
        assert_same(result, stored(expected, dtype or jaxops.result_type(a, b), overflow))


@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids="-".join)
def test_arithmetic_is_exact(dtypes, backend):
    check_arithmetic(*pairs(*dtypes))


@pytest.mark.parametrize(
    ("operands", "result"), [("uint8", "int16"), ("int32", "uint8"), ("int32", "uint32")]
)
def test_overflow_applies_to_the_requested_dtype(operands, result, backend):
    check_arithmetic(*pairs(operands, operands), result)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_64_bits(dtype, backend):
    with jax.enable_x64(True):
        a, b = pairs(dtype, dtype)
        check_arithmetic(a, b)
        result = run(lambda a, b: jaxops.multiply(a, b, scale=1 / 255), a, b)
    assert_same(result, stored(rounded(exact(a) * exact(b), Fraction(1, 255), "nearest_even"), dtype))


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int32", "int32"), ("uint32", "int32")], ids="-".join)
def test_comparisons_and_logical_ops(dtypes, backend):
    a, b = pairs(*dtypes)
    *results, negated = run(
        lambda a, b: [*(getattr(jaxops, n)(a, b) for n in PREDICATES), jaxops.logical_not(a)], a, b
    )
    for name, result in zip(PREDICATES, results, strict=True):
        assert_same(result, getattr(np, name)(a.astype(np.int64), b.astype(np.int64)))
    assert_same(negated, a == 0)


def test_logical_ops_on_booleans():
    a, b = np.array([False, False, True, True]), np.array([False, True, False, True])
    assert_same(jaxops.logical_and(a, b), a & b)
    assert_same(jaxops.logical_or(a, b), a | b)
    assert_same(jaxops.logical_not(a), ~a)


@pytest.mark.parametrize("scalar", [-3, 300, -70000, 2**31, -(2**32) + 5, 2**40 + 1, -(2**64)])
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_python_ints_enter_exactly(scalar, dtype):
    x = values_of(dtype)
    cases = [
        *itertools.product(["add", "subtract", "multiply"], OVERFLOWS),
        *((name, "saturate") for name in FORMULAS),
    ]
    results = jax.jit(lambda x: [getattr(jaxops, name)(scalar, x, overflow=o) for name, o in cases])(x)
    for (name, overflow), result in zip(cases, results, strict=True):
        assert_same(
            result, stored(FORMULAS[name](np.array(scalar, object), x.astype(object)), dtype, overflow)
        )
    assert_same(jaxops.less(x, scalar), x.astype(object) < scalar)


@pytest.mark.parametrize("add", [jaxops.add, jax.jit(jaxops.add)], ids=["static", "traced"])
def test_scalars_saturate_the_result_and_not_themselves(add):
    assert_same(add(np.uint8(10), -3), np.uint8(7))
    assert_same(add(np.uint8(10), 300), np.uint8(255))


@pytest.mark.parametrize(
    "scale", [Fraction(1, 255), Fraction(1, 2**15), Fraction(3, 10), Fraction(2**40 + 1, 2**47)], ids=str
)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32"])
def test_scaled_products_round_exactly(dtype, scale, backend):
    a, b = pairs(dtype, dtype)
    cases = [*((rounding, "saturate") for rounding in ROUNDINGS), ("nearest_even", "wrap")]
    results = run(
        lambda a, b: [jaxops.multiply(a, b, scale=scale, rounding=r, overflow=o) for r, o in cases], a, b
    )
    for (rounding, overflow), result in zip(cases, results, strict=True):
        assert_same(result, stored(rounded(exact(a) * exact(b), scale, rounding), dtype, overflow))


@given(
    st.floats(1e-25, 1e25) | st.floats(1e-3, 2) | st.sampled_from([1e-300, 1e300, 7.0]),
    st.sampled_from(ROUNDINGS),
    st.sampled_from(OVERFLOWS),
    st.sampled_from(["int16", "int32", "uint32"]),
)
def test_any_positive_scale(scale, rounding, overflow, dtype):
    a, b = values_of(dtype)[:, None], values_of(dtype)[::7]
    fraction = simplest_fraction(scale)
    assert float(fraction) == scale
    expected = stored(rounded(exact(a) * exact(b), fraction, rounding), dtype, overflow)
    assert_same(jaxops.multiply(a, b, scale=scale, rounding=rounding, overflow=overflow), expected)


@pytest.mark.parametrize("scale", [1 / 255, np.float32(1 / 255)])
@pytest.mark.parametrize("rounding", [None, "trunc"])
def test_negative_multiples_of_255_divide_evenly(scale, rounding):
    result = jaxops.multiply(np.int16([-255, -510, 255]), np.int16(1), scale=scale, rounding=rounding)
    assert_same(result, np.int16([-1, -2, 1]))


def test_floats_round_into_an_integer_dtype():
    x, options = np.float32([255, -382.5, 637.5, 1e9, np.nan]), {"scale": 1 / 255, "dtype": "int8"}
    assert_same(jaxops.multiply(x, 1, rounding="nearest_even", **options), np.int8([1, -2, 2, 127, 0]))
    assert_same(jaxops.multiply(x, 1, rounding="trunc", **options), np.int8([1, -1, 2, 127, 0]))


@pytest.mark.parametrize("overflow", OVERFLOWS)
@pytest.mark.parametrize("rounding", [None, "trunc"])
def test_int32_division_is_exact_over_the_whole_range(rounding, overflow, backend):
    a, b = pairs("int32", "int32")
    x, y = a.astype(np.int64), np.where(b == 0, 1, b).astype(np.int64)
    expected = np.sign(x * y) * (abs(x) // abs(y)) if rounding else x // y
    result = run(lambda a, b: jaxops.divide(a, b, rounding=rounding, overflow=overflow), a, b)
    assert_same(result, stored(np.where(b == 0, 0, expected), "int32", overflow))


def test_quotients_that_float32_gets_wrong():
    a, b = np.int32([16777217, 100000001, 33554431, 2**31 - 1, -7, 5]), np.int32([1, 3, 33554432, 1, 2, 0])
    assert_same(jaxops.divide(a, b), np.int32([16777217, 33333333, 0, 2**31 - 1, -4, 0]))
    assert_same(jaxops.divide(a[4], 2), np.int32(-4))


@pytest.mark.parametrize("rounding", [None, "nearest_even"])
def test_ties_of_a_scaled_float_product_go_to_even(rounding):
    halves = np.arange(1, 200, 2)
    result = jaxops.multiply(np.float32(halves * 255), 1.0, scale=1 / 510, rounding=rounding, dtype="uint8")
    assert_same(result, np.rint(halves / 2).astype(np.uint8))


def test_nearest_even_rounds_a_quantized_product_to_steps():
    q = jaxops.QTensor([2, 6], jaxops.QParams(0.25))
    assert jaxops.multiply(q, q, rounding="nearest_even").values.tolist() == [1, 9]
