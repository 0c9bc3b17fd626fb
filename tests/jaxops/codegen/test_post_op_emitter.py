"""Each post-op inside a real kernel: against float64 for accuracy, and against XLA for edge cases."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops.codegen.targets import host_target
from jaxops.core.post_ops import PostOps
from jaxops.resizing.anchor import Resize
from jaxops.resizing.kernels.cpu.kernel import resize_kernel
from jaxops.resizing.resize import plan_resize
from jaxops.runtime.fused import Fused, why_not_post_op
from tests.jaxops.resizing.kernels.problems import post_ops_of, resize_problem

SPECIAL = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1,
    -1,
    1.5,
    2,
    -2,
    2.5,
    -3,
    255.5,
    -129,
    7e4,
    3e9,
    -1e30,
    np.inf,
    -np.inf,
    np.nan,
]
TYPES = "bool uint8 int8 int16 uint32 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def in_kernel(function, x, *operands):
    """`function(x, *operands)`, as the post-ops of a resize that only repeats `x`."""
    resampling = plan_resize((1, x.size), x.dtype, 2, None, 0, "nearest", True, False, None)
    original = jax.make_jaxpr(function)(np.stack([x, x]), *(each[None] for each in operands))
    post_ops = PostOps.from_jaxpr(original)
    assert why_not_post_op(post_ops) is None
    return np.asarray(Fused(Resize(resampling), post_ops)(*(each[None] for each in (x, *operands))))[1]


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        with np.errstate(over="ignore"):
            return np.array(SPECIAL).astype(jnp.dtype(dtype))
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, 8, 31, 32, 100, -1, -7, limits.min, limits.max]).astype(dtype)


def assert_as_xla(function, *arrays, rtol=0):
    arrays = [np.array(column) for column in zip(*itertools.product(*arrays), strict=True)]
    expected, actual = np.asarray(jax.jit(function)(*arrays)), in_kernel(function, *arrays)
    assert actual.dtype == expected.dtype
    if jnp.issubdtype(actual.dtype, jnp.floating):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 6e-7), ("float64", 1.5e-15)])
@pytest.mark.parametrize(
    ("function", "exact", "low", "high"),
    [
        (lax.exp, np.exp, -87, 88),
        (lax.exp2, np.exp2, -120, 120),
        (lax.expm1, np.expm1, -30, 88),
        (lax.log, np.log, 0, 1e30),
        (lax.log1p, np.log1p, -0.999, 1e30),
        (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), -80, 80),
        (lax.tanh, np.tanh, -30, 30),
        (lax.erf, np.vectorize(math.erf), -7, 7),
        (lax.erfc, np.vectorize(math.erfc), -7, 9),
        (lambda x: x**2.25, lambda x: x**2.25, 0, 1e6),
        (lax.rsqrt, lambda x: x**-0.5, 0, 1e30),
    ],
)
def test_transcendentals(dtype, tolerance, function, exact, low, high):
    magnitudes = np.geomspace(1e-9, 1e30, 20_000)
    x = np.concatenate([np.linspace(low, high, 20_001), magnitudes, -magnitudes]).astype(dtype)
    x = x[(x > low) & (x < high)]
    if reason := why_not_post_op(post_ops_of(function, x.dtype)):
        assert reason.endswith(("exp2 on float64", "pow on float64"))  # Ours would be hundreds of ulp off.
        return
    np.testing.assert_allclose(in_kernel(function, x), exact(x.astype(float)), rtol=tolerance)
    assert_as_xla(function, extremes(dtype), rtol=1e-5)


@pytest.mark.parametrize("source", TYPES)
def test_conversions(source):
    for dtype in TYPES:
        assert_as_xla(lambda x, dtype=dtype: x.astype(dtype), extremes(source))


BINARY = [
    lax.add,
    lax.sub,
    lax.mul,
    lax.div,
    lax.max,
    lax.min,
    lax.eq,
    lax.ne,
    lax.lt,
    lax.le,
    lax.gt,
    lax.ge,
]
BITWISE = [lax.rem, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left, lax.shift_right_logical]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bfloat16", "float32"])
def test_binary_ops(dtype):
    for function in BINARY + ([lax.pow] if "float" in dtype else [*BITWISE, lax.shift_right_arithmetic]):
        assert_as_xla(function, extremes(dtype), extremes(dtype), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32"])
def test_unary_ops(dtype):
    functions = [lax.neg, jnp.abs, lax.sign, lax.square, lambda x: x**3, lambda x: jnp.clip(x, 1, 6)]
    if "float" in dtype:
        functions += [lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lax.sqrt, lambda x: x**-2]
    else:
        functions += [lax.bitwise_not, lax.clz, lax.population_count, lambda x: lax.select_n(x & 1, x, -x)]
    for function in functions:
        assert_as_xla(function, extremes(dtype), rtol=1e-3 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("bound", [0.0, -0.0, 1.0, np.nan])
def test_extrema_with_a_constant(dtype, bound):
    constant = np.asarray(bound, jnp.dtype(dtype))
    for function in (lax.max, lax.min):
        assert_as_xla(functools.partial(function, constant), extremes(dtype))


def test_erfc_keeps_its_digits_far_into_the_tail():
    x = np.linspace(0, 26.5, 5000)
    np.testing.assert_array_max_ulp(in_kernel(lax.erfc, x), np.vectorize(math.erfc)(x), 8)


def test_booleans():
    for function in (jnp.logical_and, jnp.logical_xor, lax.max, lax.lt, lambda a, b: jnp.where(a, ~b, b)):
        assert_as_xla(function, extremes("bool"), extremes("bool"))


@pytest.mark.parametrize(
    "name",
    "relu6 gelu silu elu selu celu softplus mish hard_swish leaky_relu log_sigmoid soft_sign".split(),  # noqa: SIM905
)
def test_activations(name):
    x, function = np.linspace(-12, 12, 1001), getattr(jax.nn, name)
    np.testing.assert_allclose(in_kernel(function, x.astype(np.float32)), function(x), rtol=2e-6, atol=1e-6)


def test_a_long_chain_has_one_copy_of_each_long_op():
    def chain(x, count=10):
        for _ in range(count):
            x = lax.erf(abs(x) ** 1.25) + lax.tanh(x.astype(np.float64)).astype(np.float32)
        return x

    def divisions(count):
        problem = resize_problem(x, (200,), (0,), post_op=lambda y: chain(y, count))
        return resize_kernel(problem, host_target()).source.count("fdiv")

    x = np.linspace(0.3, 3, 100, dtype=np.float32)
    assert_as_xla(chain, x, rtol=1e-5)
    assert divisions(10) == divisions(20)


def test_an_op_without_code_is_named():
    assert "sin on float32" in why_not_post_op(post_ops_of(jnp.sin, np.dtype(np.float32)))
