import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import layouts
from jaxops import QParams, QTensor, conventions
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    average_pool,
    dequantized,
    floats,
    gradient,
    integers,
    kind_of,
    max_pool,
    refused,
    resized,
)
from tests.fusion_rules.without_layers import check, equations, explain, optimize

Q = integers(2, 4, 6, 4)
SCALES, ZEROS = np.float32([0.1, 0.2, 0.05, 0.4]), np.float32([3, -0.32, 0, 7])
ROWS = [(0, 0), (1, 2), (0, 0), (0, 0)]
PLANE = [(0, 0), (1, 2), (2, 1), (0, 0)]


def shuffle(x):
    return x.reshape(2, 4, 6, 2, 2).swapaxes(3, 4).reshape(x.shape)


def depth_to_space(x):
    return x.reshape(2, 4, 6, 2, 2, 1).transpose(0, 1, 3, 2, 4, 5).reshape(2, 8, 12, 1)


# Each is the op, the primitive that must see integers, the scale and the zero point.
MOVES = {
    "resize": (lambda x: resized(x, mode="nearest"), "resize", SCALES, ZEROS),
    "interpolate": (
        lambda x: jaxops.interpolate(x, mode="nearest", scales=(2, 1.5), axes=(1, 2)),
        "resize",
        SCALES,
        ZEROS,
    ),
    "interpolate channels": (
        lambda x: jaxops.interpolate(x, mode="nearest", sizes=(8,), axes=(3,)),
        "resize",
        -0.1,
        3,
    ),
    "version 1": (
        lambda x: jaxops.interpolate_v1(x, (9,), axes=(2,), mode="nearest", align_corners=False),
        "resize",
        SCALES,
        ZEROS,
    ),
    "jax.image": (lambda x: jax.image.resize(x, (2, 8, 9, 4), "nearest"), "resize", SCALES, ZEROS),
    "torch": (lambda x: conventions.torch_interpolate(x, (9, 9)), "resize", 0.1, 3),
    "max pool": (max_pool, "reduce_window_max", SCALES, ZEROS),
    "padded max pool": (lambda x: max_pool(x, "SAME", (1, 3, 4, 1)), "reduce_window_max", SCALES, ZEROS),
    "average pool": (average_pool, None, -SCALES, ZEROS),
    "padded average pool": (lambda x: average_pool(x, "SAME", (1, 3, 4, 1)), None, SCALES, None),
    "relu": (jax.nn.relu, "max", SCALES, None),
    "jaxops relu": (lambda x: jaxops.activation(x, "relu"), "max", SCALES, None),
    "leaky relu": (jax.nn.leaky_relu, None, SCALES, None),
    "prelu": (lambda x: jaxops.prelu(x, SCALES), None, SCALES, None),
    "clamp": (lambda x: jnp.clip(x, -1.234, 2.5), None, -0.07, 3.5),
    "relu6": (lambda x: jnp.minimum(jnp.maximum(x, 0), 6), "min", 0.125, -20),
    "concatenate": (
        lambda x: jnp.concatenate([x, dequantized(x[..., :3].astype("int8"), 0.3)], 3),
        "concatenate",
        SCALES,
        ZEROS,
    ),
    "concatenate rows": (lambda x: jnp.concatenate([x, x], 1), "concatenate", SCALES, ZEROS),
    "reshape": (lambda x: x.reshape(-1, 3), "reshape", 0.1, 3),
    "reshape pixels": (lambda x: x.reshape(2, 24, 4), "reshape", SCALES, ZEROS),
    "flatten": (lambda x: x.reshape(2, -1), "reshape", SCALES[:, None, None], None),
    "transpose": (lambda x: x.transpose(3, 2, 0, 1), "transpose", 0.1, 3),
    "transpose pixels": (lambda x: x.transpose(0, 2, 1, 3), "transpose", SCALES, ZEROS),
    "strided slice": (lambda x: x[:, 1:, ::2, 1::2], None, SCALES, ZEROS),
    "slice": (lambda x: jax.lax.slice(x, (0, 1, 0, 1), x.shape, (1, 1, 2, 2)), "slice", SCALES, ZEROS),
    "dynamic slice": (lambda x: jax.lax.dynamic_slice_in_dim(x, 1, 2, 2), "dynamic_slice", SCALES, ZEROS),
    "flip": (lambda x: jnp.flip(x, (2, 3)), "rev", SCALES, ZEROS),
    "pad with zeros": (lambda x: jnp.pad(x, 1), "pad", SCALES, None),
    "pad with a zero point": (lambda x: jnp.pad(x, ROWS), "pad", SCALES, 3.5),
    "pad channels": (lambda x: jax.lax.pad(x, 5.0, [(0, 0, 0)] * 3 + [(2, -1, 1)]), "pad", SCALES, ZEROS),
    "crop": (
        lambda x: jax.lax.pad(x, 0.3, [(0, 0, 0), (-1, 0, 0), (0, -2, 0), (-1, 0, 0)]),
        "pad",
        SCALES,
        ZEROS,
    ),
    "edge": (lambda x: jnp.pad(x, PLANE, "edge"), "concatenate", SCALES, ZEROS),
    "symmetric": (lambda x: jnp.pad(x, PLANE, "symmetric"), "concatenate", SCALES, ZEROS),
    "reflect": (lambda x: jnp.pad(x, PLANE, "reflect"), "concatenate", SCALES, ZEROS),
    "depth to space": (depth_to_space, "transpose", 0.1, 3),
    "shuffle channels": (shuffle, "transpose", SCALES, ZEROS),
    "max": (lambda x: x.max((1, 2)), "reduce_max", SCALES, ZEROS),
    "min": (lambda x: x.min(1, keepdims=True), "reduce_min", SCALES, ZEROS),
    "squeeze": (lambda x: x[:, None].squeeze(1), "squeeze", SCALES, ZEROS),
    "split": (lambda x: jnp.split(x, [1], 3), "split", SCALES, ZEROS),
    "gather": (lambda x: x[:, np.array([3, 0, 0])], "gather", SCALES, ZEROS),
}


@pytest.mark.parametrize("name", MOVES)
def test_the_op_runs_on_integers(name):
    op, primitive, scale, zero_point = MOVES[name]

    def fn(q):
        return op(dequantized(q, scale, zero_point))

    report = check(fn, Q, tolerance=1e-6)
    if name != "strided slice":
        assert "move-dequantize" in applied(report) and not refused(report)
    found = [eqn for eqn in equations(fn, Q) if kind_of(eqn).removeprefix("fused_") == primitive]
    dtypes = {
        eqn.invars[0].aval.dtype
        for eqn in found
        if eqn.invars[0].aval.size > 4 or eqn.invars[-1].aval.size > 4
    }
    assert primitive is None or dtypes == {Q.dtype}


FORMS = {
    "multiply": lambda q: 0.1 * q.astype("float32"),
    "subtract": lambda q: q.astype("float32") - 3,
    "divide": lambda q: (q.astype("float32") + 3) / 7,
    "integer zero point": lambda q: (q.astype("int32") - 3).astype("float32") * SCALES,
    "bfloat16": lambda q: q.astype("bfloat16") * 0.25,
    "jaxops": lambda q: jaxops.dequantize(QTensor(q, QParams(0.1, -0.32, q.dtype))),
    "jaxops per channel": lambda q: jaxops.dequantize(
        QTensor(q, QParams(SCALES, ZEROS, q.dtype, 3)), "float16"
    ),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_each_way_to_write_it_moves_down_a_chain(name, dtype, backend):
    def fn(q):
        return max_pool(resized(FORMS[name](q), mode="nearest"))[:, 1:]

    q = integers(2, 4, 6, 4, dtype=dtype)
    assert applied(check(fn, q, tolerance=1e-6)).count("move-dequantize") == 3
    assert equations(fn, q, name="reduce_window_max")[0].invars[0].aval.dtype == dtype


def test_an_integer_shift_that_can_wrap_is_no_dequantization():
    assert "move-dequantize" not in applied(check(lambda q: max_pool(dequantized(q.astype("uint32") - 3)), Q))


def test_a_dequantization_with_other_consumers_is_duplicated():
    def fn(q):
        x = dequantized(q, SCALES, ZEROS)
        return x, max_pool(x), jnp.tanh(x)

    assert "move-dequantize" in applied(check(fn, Q))


@pytest.mark.parametrize("channels", [32, 17])
def test_blocked_data(channels, backend):
    params = QParams(np.linspace(0.01, 0.05, channels), 3, axis=1)
    q = jaxops.quantize(layouts.pack(floats(2, channels, 4, 5), "b_fs_yx_fsv16", "NCHW"), params)
    report = check(lambda q: jaxops.resize(jaxops.dequantize(q), (7, 9), mode="nearest"), q)
    assert "move-dequantize" in applied(report) and report.ops_after == 1


def test_moved_bounds_never_let_a_value_outside():
    q = jnp.arange(-128, 128, dtype="int8")
    for scale in np.linspace(0.011, 0.09, 12, dtype="float32"):
        fn = lambda q, scale=scale: jnp.clip(dequantized(q, scale, 17.3), -1, 1)  # noqa: E731
        assert "move-dequantize" in applied(explain(fn, q))
        assert abs(optimize(fn)(q)).max() <= 1


RANGES = {
    "unsigned": (0.0, 2.55, 0.0, 2.55, 256),
    "signed": (-1.28, 1.27, -1.28, 1.27, 256),
    "narrow": (-1.0, 1.0, -1.0, 1.0, 255),
    "fractional zero point": (-0.7, 1.9, -0.3, 4.0, 16),
    "per channel": (-SCALES, 3 * SCALES, -SCALES, 3 * SCALES, 256),
    "reversed input": (1.0, -1.0, 0.0, 1.0, 5),
    "binary": (0.2, 0.2, -1.0, 1.0, 2),
}


@pytest.mark.parametrize("name", RANGES)
def test_fake_quantize_is_split_and_keeps_its_gradient(name, backend):
    def fn(x):
        return max_pool(resized(jaxops.fake_quantize(x, *RANGES[name]), mode="nearest"))

    x = floats(2, 4, 6, 4)
    assert applied(check(fn, x, tolerance=1e-6)).count("move-dequantize") == 2
    pools = equations(fn, x, name="reduce_window_max")  # one is in the branch for a NaN
    assert sorted(eqn.invars[0].aval.dtype.itemsize for eqn in pools) == [1, 4]
    assert name == "binary" or np.any(gradient(optimize(fn), x)[0])


def test_a_large_fake_quantize_is_split_on_its_way_to_a_pool():
    def fn(x):
        return max_pool(jax.nn.relu(jaxops.fake_quantize(x, *RANGES["signed"])).swapaxes(1, 2))

    assert applied(check(fn, floats(2, 32, 32, 4))).count("move-dequantize") == 3


def test_and_through_the_many_ops_of_a_reflecting_pad():
    def fn(x):
        return max_pool(jnp.pad(jaxops.fake_quantize(x, *RANGES["signed"]), PLANE, "reflect"))

    assert not refused(explain(fn, floats(2, 64, 64, 8)))


def test_a_split_fake_quantize_under_every_transformation():
    weights = floats(4)

    def fn(x, w):
        y = jax.nn.relu(jaxops.fake_quantize(jnp.sin(x * w), 0.0, 1.0, 0.0, 1.0))
        return (y**2).sum(), (y > 0.5).sum()

    def run(fn):
        x = floats(3, 4)
        return (
            jax.jvp(lambda x: fn(x, weights)[0], [x], [x]),
            jax.hessian(lambda w: fn(x, w)[0])(weights),
            jax.grad(lambda x: jax.jit(fn)(x, weights)[0])(x),
            jax.vmap(jax.grad(fn, has_aux=True), (0, None))(x[None], weights),
            jax.grad(lambda w: jax.lax.scan(lambda c, _: (c + fn(x * c, w)[0], None), 1.0, length=2)[0])(
                weights
            ),
            jax.grad(lambda w: jax.jit(lambda w: optimize(lambda x: fn(x, w)[0])(x))(w))(weights),
        )

    assert "move-dequantize" in applied(explain(fn, floats(3, 4), weights))
    assert_close(run(optimize(fn)), run(fn), 1e-4)
