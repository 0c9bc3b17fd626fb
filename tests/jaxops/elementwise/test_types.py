import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import layouts
from jaxops import QParams, QTensor
from tests.jaxops.elementwise.support import assert_same, pairs, real, requantized, run, stored, values_of
from tests.jaxops.elementwise.test_integers import FORMULAS, PREDICATES

QUANTIZED = {
    "qu8": QParams(0.5, 3, "uint8"),
    "qs8": QParams(0.25, -2.5, "int8"),
    "qs16": QParams(0.125, 0, "int16"),
}
TABLE = """
         uint8    int16    int32    float16  bfloat16 float32  qu8      qs8      qs16
uint8    uint8    int16    int32    float16  bfloat16 float32  qu8      qs8      qs16
int16    int16    int16    int32    float16  bfloat16 float32  -        -        -
int32    int32    int32    int32    float16  bfloat16 float32  -        -        -
float16  float16  float16  float16  float16  float32  float32  float16  float16  float16
bfloat16 bfloat16 bfloat16 bfloat16 float32  bfloat16 float32  bfloat16 bfloat16 bfloat16
float32  float32  float32  float32  float32  float32  float32  float32  float32  float32
qu8      qu8      -        -        float16  bfloat16 float32  qu8      -        -
qs8      qs8      -        -        float16  bfloat16 float32  -        qs8      -
qs16     qs16     -        -        float16  bfloat16 float32  -        -        qs16
"""
NAMES, *ROWS = (line.split() for line in TABLE.strip().splitlines())


def operand(name, values):
    """The operand, and the real values that it stands for."""
    if name not in QUANTIZED:
        return np.array(values, jnp.dtype(name)), np.array(values, np.float32)
    params = QUANTIZED[name]
    return QTensor(np.array(values, params.dtype), params), real(np.array(values), params)


@pytest.mark.parametrize("row", ROWS, ids=NAMES)
def test_every_pair_of_dtypes_in_both_orders(row):
    """The operands broadcast on both sides, so a result shaped like either alone would show."""
    for second, expected_type in zip(NAMES, row[1:], strict=True):
        (a, x), (b, y) = operand(row[0], [[1], [100]]), operand(second, [0, 7, 120])
        if expected_type == "-":
            for function in (jaxops.result_type, jaxops.add, jaxops.less):
                with pytest.raises(TypeError, match=r"no common type.*Dequantize"):
                    function(a, b)
            continue
        results = jax.jit(lambda a, b: [getattr(jaxops, name)(a, b) for name in FORMULAS])(a, b)
        for formula, result in zip(FORMULAS.values(), results, strict=True):
            assert result.dtype == jaxops.result_type(a, b)
            if expected_type in QUANTIZED:
                assert result.params == QUANTIZED[expected_type]
                assert_same(result.values, requantized(formula(x, y), result.params))
            elif "int" in expected_type:
                assert_same(result, stored(formula(x, y), expected_type))
            else:
                assert_same(result, formula(x, y).astype(jnp.dtype(expected_type)))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("int8", "UINT8", "int16"),
        (jnp.float16, 2.5, "float16"),
        (np.uint8, 300, "uint8"),
        (np.uint8, float, "float32"),
        (np.dtype("uint8"), np.int32(1), "int32"),
        (bool, "uint8", "uint8"),
        (1, 2, "int32"),
        (QUANTIZED["qs8"], 0.5, "int8"),
        (layouts.pack(np.zeros((1, 1, 1, 1), np.int16), "nChw8c", "bfyx"), "uint8", "int16"),
    ],
)
def test_result_type_takes_dtypes_and_scalars(a, b, expected):
    assert jaxops.result_type(a, b) == jaxops.result_type(b, a) == np.dtype(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_floats(dtype, backend):
    a, b = pairs(dtype, dtype)
    a[0, :3] = np.nan, np.inf, -np.inf
    formulas = (
        FORMULAS | {"divide": np.divide, "power": np.power} | {name: getattr(np, name) for name in PREDICATES}
    )
    results = run(lambda a, b: {name: getattr(jaxops, name)(a, b) for name in formulas}, a, b)
    for name, formula in formulas.items():
        with np.errstate(all="ignore"):
            expected = formula(a.astype(np.float64), b.astype(np.float64)).astype(results[name].dtype)
        assert results[name].dtype == (bool if name in PREDICATES else dtype)
        tolerance = 4 * float(jnp.finfo(dtype).eps) if name in ("power", "squared_difference") else 0
        np.testing.assert_allclose(
            np.float64(results[name]), np.float64(expected), tolerance, 1e-37, err_msg=name
        )


def test_a_python_float_is_not_narrowed_first():
    assert_same(jaxops.multiply(np.float16(0.25), 1e5), np.float16(25000))


def test_python_floats_stay_weak_with_64_bits_enabled():
    with jax.enable_x64(True):
        assert jaxops.equal(np.float32(0.1), 0.1)
        assert not jaxops.equal(np.float64(0.1), 0.1 + 1e-12)
        assert not jaxops.equal(np.int32(2**24 + 1), 2.0**24)


def test_division_by_a_constant_is_a_true_division():
    x = np.arange(1000, dtype=np.float32)
    assert_same(jax.jit(lambda x: jaxops.divide(x, 7))(x), x / 7)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_quantized_arithmetic_on_all_pairs(dtype, backend):
    offsets = (0, 0, 0) if dtype == "int16" else (3, 100, -0.32)
    first, second, out = (QParams(scale, z, dtype) for scale, z in zip((0.1, 0.3, 0.2), offsets, strict=True))
    a, b = pairs(dtype, dtype)

    def all_ops(a, b):
        x, y = QTensor(a, first), QTensor(b, second)
        results = {name: getattr(jaxops, name)(x, y, out=out) for name in FORMULAS}
        results |= {name: getattr(jaxops, name)(x, y) for name in PREDICATES}
        return results, jaxops.minimum(x, QTensor(b, first)), jaxops.multiply(x, y, scale=0.5, out=out)

    results, least, halved = run(all_ops, a, b)
    x, y = real(a, first), real(b, second)
    for name, result in results.items():
        assert_same(
            result, requantized(FORMULAS[name](x, y), out) if name in FORMULAS else getattr(np, name)(x, y)
        )
    assert_same(least, np.minimum(a, b))
    assert_same(halved, requantized(x * y / 2, out))


@pytest.mark.parametrize("length", [1, 7, 67])
def test_ties_round_alike_at_every_position(length):
    for value, expected in ((1, 0), (3, 2), (-5, -2)):
        q = QTensor(np.full(length, value, np.int8), QParams(1.0))
        assert_same(jaxops.add(q, 0, out=QParams(2.0)).values, np.full(length, expected, np.int8))


def test_quantized_operands_keep_their_order_when_they_broadcast():
    params = QUANTIZED["qs16"]
    row, one = QTensor(np.int16([10, 20, 30]), params), QTensor(np.int16([1]), params)
    assert_same(jaxops.subtract(row, one).values, np.int16([9, 19, 29]))
    assert_same(jaxops.subtract(one, row).values, np.int16([-9, -19, -29]))


def test_out_and_dtype_choose_between_real_and_quantized_results():
    params = QUANTIZED["qu8"]
    q = QTensor(values_of("uint8"), params)
    assert_same(jaxops.add(q, q, dtype="float32"), 2 * real(q.values, params))
    assert_same(jaxops.add(np.float32([1, 2]), 0.5, out=params).values, np.uint8([6, 8]))


def test_strict_jax_settings_do_not_get_in_the_way():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(jaxops.add(np.uint8([[1], [2]]), np.float16([0.5])), np.float16([[1.5], [2.5]]))


U8, I32, F32 = (np.ones(3, dtype) for dtype in ("uint8", "int32", "float32"))
Q, OTHER = QTensor(U8, QUANTIZED["qu8"]), QTensor(U8, QParams(1, 0, "uint8"))
ERRORS = [
    (
        lambda: jaxops.add(U8, np.ones(4)),
        ValueError,
        r"a has shape \(3,\) and b has shape \(4,\).*equal or 1",
    ),
    (lambda: jaxops.add(U8, 1j), TypeError, "b has the unsupported dtype complex64.*uint8.*float32"),
    (lambda: jaxops.add(U8, "one"), TypeError, "b must be an array of numbers"),
    (lambda: jaxops.add(U8, 2**70), ValueError, "pass a float"),
    (lambda: jaxops.add(True, False), TypeError, "cannot give dtype bool"),
    (lambda: jaxops.add(U8, U8, overflow="clip"), ValueError, "'saturate', 'wrap'"),
    (lambda: jaxops.add(U8, U8, out=U8), TypeError, "out=.*must be a QParams"),
    (lambda: jaxops.add(F32, F32, dtype="int8", overflow="wrap"), ValueError, "needs plain integer operands"),
    (lambda: jaxops.add(Q, OTHER), ValueError, "out is needed"),
    (lambda: jaxops.add(Q, Q, out=Q.params, dtype="int8"), TypeError, "contradicts"),
    (lambda: jaxops.multiply(F32, F32, rounding="trunc"), ValueError, "is for integer results"),
    (lambda: jaxops.multiply(Q, F32, rounding="nearest_even"), ValueError, "is for integer results"),
    (lambda: jaxops.activation(F32, "clamp", 0, 10**400), ValueError, "b is too large for a float"),
    (lambda: jaxops.multiply(Q, Q, rounding="trunc"), ValueError, "always use 'nearest_even'"),
    (lambda: jaxops.multiply(U8, U8, rounding="up"), ValueError, "'nearest_even', 'nearest_away'"),
    (lambda: jaxops.multiply(np.float32(0), 1.0, scale=1e300), ValueError, "range of float32"),
    (lambda: jaxops.multiply(U8, U8, scale=[1, 2]), ValueError, "one positive number"),
    (lambda: jax.jit(lambda s: jaxops.multiply(U8, U8, scale=s))(2.0), TypeError, "scale is traced"),
    (lambda: jaxops.divide(F32, F32, rounding="floor"), ValueError, "is for integer results"),
    (lambda: jaxops.divide(U8, U8), TypeError, r"astype\('int32'\)"),
    (lambda: jaxops.divide(I32, F32), TypeError, r"astype\('float32'\)"),
    (lambda: jaxops.divide(I32, 2.5), TypeError, r"astype\('float32'\)"),
    (lambda: jaxops.divide(I32, 2**31), TypeError, "does not fit in int32"),
    (lambda: jaxops.divide(I32, I32, dtype="float32"), TypeError, r"astype\('float32'\)"),
    (lambda: jaxops.divide(Q, Q), TypeError, "jaxops.dequantize"),
    (lambda: jaxops.power(I32, I32), TypeError, r"a float dtype\. .*astype\('float32'\)"),
    (lambda: jaxops.power(F32, np.float16(2)), TypeError, "one dtype"),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan])
def test_a_scale_must_be_positive_and_finite(scale):
    with pytest.raises(ValueError, match="positive and finite"):
        jaxops.multiply(U8, U8, scale=scale)


@pytest.mark.parametrize(
    ("name", "kind"), list(itertools.product(["add", "subtract", "multiply"], QUANTIZED))
)
def test_quantized_results_refuse_to_wrap(name, kind):
    q, _ = operand(kind, [1])
    with pytest.raises(ValueError, match="always use 'saturate'"):
        getattr(jaxops, name)(q, q, overflow="wrap")
