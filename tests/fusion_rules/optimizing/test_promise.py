"""What `optimize` promises of values and derivatives, on programs that a rewrite could spoil."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import applied, check, conv, equations, floats, integers, max_pool, resized

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the oracle is XLA's CPU code")

each_path = pytest.mark.parametrize(
    "rules", [DEFAULT_RULES, DEFAULT_RULES.without("choose-layout")], ids=["kernels", "xla"]
)
X, W = floats(2, 16, 16, 16), floats(3, 3, 16, 16) / 12
WIDE, WIDE_WEIGHTS = floats(1, 56, 56, 64), floats(3, 3, 64, 64) / 24
PHOTOS = integers(64, 8, 8, 3, dtype="uint8")
MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
LAPLACIAN = np.tile(np.float32([[1, 4, 1], [4, -20, 4], [1, 4, 1]])[..., None, None], 16)
ONES = np.ones((7, 7, 1, 16), np.float32)


def run(fn, *args, rules=DEFAULT_RULES):
    return np.asarray(jax.jit(optimize(fn, rules=rules))(*args))


def sum_pool(x, side=7):
    return lax.reduce_window(x, 0.0, lax.add, (1, side, side, 1), (1, 1, 1, 1), "VALID")


def depthwise(x, w):
    return conv(x, w.astype(x.dtype), "VALID", feature_group_count=x.shape[3])


def full(value, channels=16, dtype="float32"):
    return jnp.full((1, 32, 32, channels), value, dtype)


# Each is a function, its argument, and the number that must fill its result to the bit.
EXACT = {
    "erosion": (lambda m: conv(m, ONES[..., :1], "VALID") / 49 >= 1, full(1, 1), True),
    "mean of a mask": (lambda m: conv(m, ONES, "VALID") / 49, full(1, 1), 1.0),
    "count of a mask of bytes": (lambda m: conv(m / 255, ONES, "VALID"), full(255, 1, "uint8"), 49.0),
    "count of centred bytes": (lambda m: conv(m - 128.0, ONES, "VALID"), full(129, 1, "uint8"), 49.0),
    "count by a pool": (lambda m: sum_pool(m / 255), full(255, dtype="uint8"), 49.0),
    "Laplacian": (lambda x: depthwise(x, LAPLACIAN) / 6, full(200), 0.0),
    "Laplacian in bfloat16": (lambda x: depthwise(x, LAPLACIAN) / 6, full(200, dtype="bfloat16"), 0.0),
    "whole numbers in 3x3": (lambda x: conv(x, np.tile(LAPLACIAN / 4, (64, 4)), "VALID"), full(77, 64), 0.0),
    "a bound of a clamp": (
        lambda q: jnp.clip((q - 17.3) * np.float32(0.011), -1, 1),
        full(127, dtype="int8"),
        1.0,
    ),
    "resized zero point": (lambda q: resized(q - 128.0, (21, 45)), full(128, dtype="uint8"), 0.0),
    "the same after a scale": (lambda q: resized(q / 128 - 1, (21, 45)), full(128, dtype="uint8"), 0.0),
    "the same by channel": (
        lambda q: resized(q - MEAN.round(), (21, 45)),
        full(MEAN.round(), 3, "uint8"),
        0.0,
    ),
    "the same in a QTensor": (
        lambda q: resized(jaxops.dequantize(QTensor(q, QParams(0.1, 77, "uint8"))), (21, 45), mode="cubic"),
        full(77, dtype="uint8"),
        0.0,
    ),
    "relu of -0": (lambda x: 1 / jax.nn.relu(-resized(x)), full(0), np.inf),
    "max of zeros": (lambda x: jnp.maximum(-resized(x), resized(x)), full(0), 0.0),
    "min of zeros": (lambda x: jnp.minimum(resized(x), -resized(x)), full(0), -0.0),
    "expm1 of -0": (lambda x: jnp.expm1(-resized(x)), full(0), -0.0),
    "log1p of -0": (lambda x: jnp.log1p(-resized(x)), full(0), -0.0),
    "image resize of -0": (lambda x: jax.image.resize(x, (1, 64, 64, 16), "linear"), full(-0.0), 0.0),
    "depthwise sum of -0": (lambda x: depthwise(x, -ONES), full(0), 0.0),
    "pooled sum of -0": (sum_pool, full(-0.0), 0.0),
    "a negative scale of 0": (lambda x: conv(x, W) * -0.3, full(0), -0.0),
    "int8 sums of 0": (lambda q: conv(q * 0.5, ONES), full(0, 1, "int8"), 0.0),
    "the same, scaled by a negative number": (lambda q: conv(q * -0.5, ONES), full(0, 1, "int8"), 0.0),
    "padding beside a negative scale": (
        lambda q: jnp.pad(q * -0.5, [(0, 1), (0, 0), (0, 0), (0, 0)])[1],
        full(3, dtype="int8"),
        0.0,
    ),
}


@each_path
@pytest.mark.parametrize("name", EXACT)
def test_what_is_exact_stays_exact(name, rules):
    fn, x, expected = EXACT[name]
    for result in (np.asarray(jax.jit(fn)(x)), run(fn, x, rules=rules)):
        np.testing.assert_array_equal(result.astype(float), float(expected))
        assert (np.signbit(result.astype(float)) == np.signbit(expected)).all()


def test_a_resize_shifts_on_load_in_its_definition_too(backend):
    x = 30000 + integers(2, 9, 9, 3, dtype="int16") % 4
    assert check(lambda x: resized(x - 30001.5, (13, 20)), x, tolerance=1e-6).ops_after == 1


IN_RANGE = {
    "bias in float16": (
        lambda x: jax.nn.sigmoid((x @ np.ones((64, 32), "float16") - 700) * 100),
        (11 + jnp.tanh(floats(64, 64))).astype("float16"),
    ),
    "bias in float32": (lambda x: jnp.tanh((conv(x, abs(W)) - 1e20) * 1e20), 1e19 * abs(X)),
    "large weights": (lambda x: conv(x, W * 1e30) * 1e10, X * 1e-30),
    "small weights": (lambda x: conv(x, W * 1e-30) * 1e-10, X * 1e30),
    "two scales": (lambda x: conv(x, W) * 1e30 * floats(16) * 1e30, X * 1e-30),
    "large data, resized": (lambda x: resized(x / 16, (40, 41), mode="cubic"), jnp.sign(X) * 3.3e38),
    "small data, resized": (lambda x: resized(x * 1e9, (3, 4)), (1 + abs(X)) * 2e-38),
    "large data in 3x3": (lambda x: conv(x, WIDE_WEIGHTS * 1e10), WIDE * 3e27),
}


@each_path
@pytest.mark.parametrize("name", IN_RANGE)
def test_nothing_leaves_its_range(name, rules):
    fn, x = IN_RANGE[name]
    expected = np.asarray(fn(x), float)  # op by op, since XLA combines constants itself
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_allclose(run(fn, x, rules=rules), expected, rtol=2e-3, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("outside", "inside"), [(1, 0), (1, 1e-6), (1e-8, 0), (1e9, 1)])
def test_winograd_keeps_a_hole_or_a_faint_patch(outside, inside):
    x = (WIDE * outside).at[:, 17:37, 13:33].multiply(inside / outside)
    fn = functools.partial(conv, w=WIDE_WEIGHTS)
    assert "use-winograd" in applied(explain(fn, x))
    with jax.enable_x64(True):
        exact = np.asarray(conv(np.float64(x), np.float64(WIDE_WEIGHTS)))
    errors, sizes = (np.linalg.norm(each, axis=-1) for each in (run(fn, x) - exact, exact))
    assert (errors <= 2e-5 * sizes).all()


def test_a_causal_filter_sees_nothing_of_later_rows():
    fn = functools.partial(conv, w=WIDE_WEIGHTS.at[2].set(0))
    np.testing.assert_array_equal(run(fn, WIDE)[:, :30], run(fn, WIDE.at[:, 30:].multiply(3))[:, :30])


def test_precision_rules_out_winograd_and_reaches_an_exported_layer():
    fn = functools.partial(conv, w=WIDE_WEIGHTS, precision="highest")
    assert equations(fn, WIDE, name="layer")[0].params["op"].anchor.weight_arrays == ("blocks",)
    assert "HIGHEST" in jax.export.export(jax.jit(optimize(fn)), platforms=["cuda"])(WIDE).mlir_module()
    with jax.default_matmul_precision("float32"):
        assert "use-winograd" not in applied(explain(functools.partial(conv, w=WIDE_WEIGHTS), WIDE))


LONG_SUMS = {
    "matmul": (lambda x: x @ np.ones((2**20, 16), np.float32), (4, 2**20), 2**20),
    "shorter matmul": (lambda x: x @ np.ones((8000, 16), np.float32), (4, 8000), 8000),
    "convolution": (lambda x: conv(x, np.ones((9, 9, 999, 16), np.float32), "VALID"), (1, 9, 12, 999), 80919),
    "depthwise row": (lambda x: depthwise(x, np.ones((1, 50_000, 1, 16))), (1, 1, 50_004, 16), 50_000),
    "depthwise column": (lambda x: depthwise(x, np.ones((50_000, 1, 1, 16))), (1, 50_004, 1, 16), 50_000),
    "global pool": (
        lambda x: conv(x, np.eye(16, dtype="f4")[None, None]).sum((1, 2)),
        (1, 2, 4096, 16),
        8192,
    ),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_keep_their_digits(name):
    fn, shape, terms = LONG_SUMS[name]
    x = np.full(shape, 0.1, np.float32)
    assert equations(fn, x, name="layer")
    np.testing.assert_allclose(run(fn, x), terms * np.float64(x.flat[0]), rtol=5e-6)


def test_powers_in_float64_keep_their_digits():
    with jax.enable_x64(True):
        x = np.linspace(1, 9, 64).reshape(1, 8, 8, 1)
        result = run(lambda x: resized(x, (16, 16), mode="nearest") ** 300.5, x)
    np.testing.assert_allclose(result[:, ::2, ::2], x**300.5, rtol=1e-15)


ANCHORS = {
    "convolution": lambda x: conv(x, W),
    "resize": lambda x: resized(x[:, :9], (16, 16)),
    "between layers": lambda x: max_pool(conv(x, W), "SAME", (1, 1, 1, 1)),
    "dequantization": lambda x: x.astype("int8") * 0.5,
}
VIEWS = {
    "broadcast": lambda c: lax.broadcast_in_dim(c, X.shape, (2, 1)),
    "to unit axes": lambda c: lax.broadcast_in_dim(c, (1, 16, 16, 1), (2, 1)),
    "then an op": lambda c: jnp.tanh(lax.broadcast_in_dim(c, X.shape, (3, 1))),
    "reshape": lambda c: lax.reshape(c, (1, 16, 16, 1), (1, 0)),
}


@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("view", VIEWS)
def test_an_operand_through_a_transposing_view(anchor, view):
    def fn(x, c):
        return conv(ANCHORS[anchor](x) + VIEWS[view](c), W), ANCHORS[anchor](x) * VIEWS[view](floats(16, 16))

    args = X * 9, floats(16, 16, seed=1)
    chex.assert_trees_all_close(jax.jit(optimize(fn))(*args), jax.jit(fn)(*args), atol=2e-4)


@pytest.mark.parametrize("anchor", ANCHORS)
def test_data_through_a_transposing_view(anchor):
    check(lambda x: lax.broadcast_in_dim(ANCHORS[anchor](x), X.shape, (0, 3, 2, 1)) * floats(16), X * 9)


def test_constants_of_a_dequantization_through_a_transposing_view():
    scales = abs(floats(16, 16))

    def fn(q):
        real = jaxops.dequantize(QTensor(q, QParams(scales[0], 0, "int8", 2))).reshape(2, 4, 4, 16)
        return lax.broadcast_in_dim(real, (2, 4, 4, 16), (0, 2, 1, 3))

    check(fn, integers(2, 16, 16))


NORMALISATIONS = {
    "by hand": lambda q: (q - MEAN) / STD,
    "QTensor": lambda q: jaxops.dequantize(QTensor(q, QParams(0.0173, 3.3, "uint8"))),
    "fake_quantize": lambda q: jaxops.fake_quantize(q / 99 + 0.001, -0.3, 2.9, -0.3, 2.9),
    "bfloat16": lambda q: (q.astype("bfloat16") - 123.7) / 58.4,
}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_every_reader_sees_one_rounding(name):
    def fn(photos):
        y = NORMALISATIONS[name](photos)
        least, doubled = y.min((1, 2), keepdims=True), resized(y, (16, 16), mode="nearest")
        return jnp.sqrt(y - least).min((1, 2)), doubled[:, ::2, ::2] - y, y[:, ::-1][:, ::-1] - y

    assert not any(np.any(each) for each in jax.jit(optimize(fn))(PHOTOS))


def test_a_scale_with_another_reader_stays_before_a_resize():
    def fn(q):
        y = q / 41
        return resized(y, (16, 16), mode="area") - y[:, ::2, ::2]

    assert not run(fn, jnp.repeat(jnp.repeat(integers(1, 16, 16, 3), 2, 1), 2, 2)).any()


@pytest.mark.parametrize("anchor", ["convolution", "resize"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_result_with_no_derivative_has_a_symbolic_zero(anchor, wrap):
    def f(x, other):
        return x * 2, lax.stop_gradient(jax.nn.relu(ANCHORS[anchor](x))), jax.nn.relu(ANCHORS[anchor](other))

    def derivatives(f):
        def product(x):
            a, b, c = f(x, X)
            return a * jnp.sqrt(b) * jnp.sqrt(c)

        return jax.jit(lambda x: (jax.jvp(product, [x], [x]), jax.grad(lambda x: product(x).sum())(x)))(X)

    chex.assert_trees_all_close(derivatives(wrap(optimize(f))), derivatives(f), atol=2e-3)


@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("extra", [jnp.float32([-1, 1]), jnp.ones((1,) * 5), jnp.ones(0), jax.random.key(0)])
def test_an_argument_that_only_the_backward_pass_reads(anchor, extra):
    clipped = jax.custom_vjp(lambda x, extra: x)
    clipped.defvjp(lambda x, extra: (x, extra), lambda extra, g: (g.clip(-0.1, 0.1 + extra.size), None))
    check(lambda x: conv(jnp.tanh(clipped(ANCHORS[anchor](x), extra)), W), X)
