import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import layouts
from fusion_rules import DEFAULT_RULES
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    conv,
    floats,
    gradient,
    integers,
    kind_of,
    max_pool,
    own_equations,
    positive,
    refused,
    resized,
)
from tests.fusion_rules.without_layers import check, equations, explain, optimize, primitives

X, W = floats(2, 6, 7, 3), floats(3, 3, 3, 3)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
FLAG = ["fs_b_yx_fsv32_network"]


def preprocess(photos):
    return (jaxops.resize(photos, (24, 24), dtype="float32") - MEAN) / STD


def test_preprocessing_is_one_op(backend):
    report = check(preprocess, integers(2, 50, 60, 3, dtype="uint8"))
    assert (report.ops_before, report.ops_after) == (3, 1)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's compiled program")
def test_preprocessing_compiles_to_one_custom_call_and_no_other_pass():
    with jaxops.backend("auto"):
        text = jax.jit(optimize(preprocess)).lower(integers(2, 50, 60, 3, dtype="uint8")).compile().as_text()
    assert text.count("custom-call(") == 1
    assert " fusion(" not in text


CHAINS = {
    "relu": ("activation", jax.nn.relu),
    "silu": ("activation", jax.nn.silu),
    "bare silu": ("activation", lambda y: y * jax.lax.logistic(y)),
    "gelu": ("activation", jax.nn.gelu),
    "exact gelu": ("activation", lambda y: jax.nn.gelu(y, approximate=False)),
    "prelu": ("activation", lambda y: jnp.where(y > 0, y, STD * y)),
    "elu": ("activation", jax.nn.elu),
    "mish": ("activation", jax.nn.mish),
    "hard swish": ("activation", jax.nn.hard_swish),
    "clip": ("activation", lambda y: jnp.clip(y, -0.5, 0.25)),
    "jaxops activation": ("activation", lambda y: jaxops.activation(y, "swish")),
    "bias": ("scale", lambda y: y + MEAN),
    "scalar": ("scale", lambda y: 2 * y),
    "jaxops scale": ("scale", lambda y: jaxops.multiply(y, STD)),
    "residual": ("eltwise", lambda y: floats(*y.shape) + y),
    "jaxops maximum": ("eltwise", lambda y: jaxops.maximum(y, floats(*y.shape))),
    "quantize": ("quantize", lambda y: jaxops.quantize(y, QParams(0.25, 3))),
    "per-channel quantize": ("quantize", lambda y: jaxops.quantize(y, QParams(STD, 0, axis=3))),
    "fake_quantize": ("quantize", lambda y: jaxops.fake_quantize(y, -1, 1, -1, 1, 16)),
    "truncation": ("quantize", lambda y: y.astype("int8")),
    "cast": ("cast", lambda y: y.astype("bfloat16")),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_step_becomes_a_post_op_of_the_resize(name, backend):
    kind, step = CHAINS[name]

    def fn(x):
        return step(resized(x))

    report = check(fn, X)
    assert applied(report) == [f"fuse-{kind}"]
    assert report.ops_after == 1
    assert primitives(fn, X) == ["fused_resize"]


ANCHORS = {
    "convolution": lambda x: conv(x, W),
    "matmul": lambda x: x @ W[0, 0],
    "max pool": max_pool,
    "add": lambda x: x + x[::-1],
}


@pytest.mark.parametrize("name", ANCHORS)
def test_other_anchors_group_as_plain_jax(name):
    def fn(x):
        y = ANCHORS[name](x)
        y = jax.nn.gelu(y + MEAN) * STD + floats(*y.shape)
        return jaxops.dequantize(jaxops.quantize(y, QParams(0.25)))

    report = check(fn, X)
    assert report.ops_after == 1
    assert {f"fuse-{kind}" for kind in ("activation", "scale", "eltwise", "quantize", "dequantize")} == set(
        applied(report)
    )
    assert all("as plain JAX" in each.reason for each in report.decisions if each.applied)
    assert report.ops[-1].runs_as == "plain JAX"


def test_convolution_bias_and_activation_keep_their_equations():
    def fn(x, w, b):
        return jax.nn.relu(conv(x, w) + b)

    assert str(jax.make_jaxpr(optimize(fn))(X, W, MEAN)) == str(jax.make_jaxpr(fn)(X, W, MEAN))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic", "lanczos3", "area"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "b_fs_yx_fsv16", "fs_b_yx_fsv32"])
def test_each_channel_reads_its_own_constants(mode, layout):
    x, scale, shift = floats(2, 17, 4, 5), positive(17, 1, 1), floats(17, 1, 1)

    def fn(x, scale, shift):
        if layout == "NHWC":
            y = resized(x.transpose(0, 2, 3, 1), (7, 6), mode=mode) * scale[:, 0, 0] + shift[:, 0, 0]
            return y.transpose(0, 3, 1, 2)
        y = jaxops.resize(
            x if layout == "NCHW" else layouts.pack(x, layout, "NCHW"), (7, 6), axes=(2, 3), mode=mode
        )
        y = jaxops.add(jaxops.multiply(y, scale), shift)
        return y if layout == "NCHW" else layouts.unpack(y)

    plain = np.float64(jaxops.resize(x, (7, 6), axes=(2, 3), mode=mode))
    np.testing.assert_allclose(optimize(fn)(x, scale, shift), plain * scale + shift, atol=1e-5)
    assert applied(explain(fn, x, scale, shift)) == ["fuse-scale"] * 2


def test_a_multiply_add_fuses_whether_or_not_its_operands_are_constant(backend):
    report = check(lambda x, a, b: resized(x) * a + b, X, positive(3), floats(2, 9, 11, 3))
    assert applied(report) == ["fuse-scale", "fuse-eltwise"]


def test_junk_in_spare_lanes_reaches_nothing(backend):
    clean = layouts.pack(floats(1, 17, 4, 4), "b_fs_yx_fsv16", "NCHW")
    junk = jax.tree.map(lambda data: data.at[:, 1, :, :, 1:].set(np.nan), clean)

    def fn(x):
        return jaxops.activation(jaxops.add(jaxops.resize(x, (6, 7)), 1.0), "logistic")

    assert_close(optimize(fn)(junk), fn(clean))
    assert check(fn, clean).ops_after == 1


@pytest.mark.parametrize(
    "operand",
    [
        lambda b, y: jnp.broadcast_to(b, y.shape),
        lambda b, y: jax.lax.broadcast_in_dim(b, y.shape, (3,)).astype("bfloat16").astype("float32"),
        lambda b, y: jnp.broadcast_to(jnp.broadcast_to(b, y.shape[2:]), y.shape),
        lambda b, y: jnp.full_like(y, b[0]),
    ],
)
def test_a_broadcast_operand_is_never_materialised(operand, backend):
    def fn(x, b):
        y = resized(x)
        return jnp.maximum(y, operand(b, y))

    check(fn, X, floats(3), tolerance=1e-2)
    *others, fused = own_equations(jax.make_jaxpr(optimize(fn))(X, floats(3)))
    assert kind_of(fused) == "fused_resize"
    assert all(var.aval.size <= 3 for eqn in others for var in eqn.outvars)


def test_post_ops_cross_the_edges_of_nested_jits(backend):
    def fn(x):
        return jax.jit(lambda y: jnp.tanh(y - MEAN))(jax.jit(jax.jit(resized))(x)) * 2

    assert check(fn, X).ops_after == 1
    assert primitives(fn, X) == ["fused_resize"]


def test_post_ops_fuse_after_a_batch_axis_is_dropped(backend):
    def fn(image):
        return jax.nn.relu(resized(image[None])[0] - MEAN)

    assert check(fn, X[0]).ops_after == 1
    assert primitives(fn, X[0]) == ["fused_resize"]


@pytest.mark.parametrize(
    ("after", "in_kernel"),
    [
        (lambda y: y.transpose(0, 3, 1, 2), False),
        (lambda y: y.reshape(2, 3, 3, 11, 3).swapaxes(2, 3), False),
        (lambda y: y[:, 1:8], False),
        (lambda y: y.astype("int8").transpose(0, 3, 1, 2), True),
        (lambda y: (y, y[:, 1:8]), True),
        (lambda y: conv(y, W), True),
    ],
)
def test_post_ops_are_left_to_a_pass_that_follows_if_they_cost_less_there(after, in_kernel):
    def fn(x):
        return after(resized(x) * STD)

    with jaxops.backend("auto"):
        assert ("XLA applies its post-ops" in str(check(fn, X))) != in_kernel
        assert ("fused_resize" in primitives(fn, X)) == in_kernel


def test_a_sum_fuses_into_the_operand_with_a_kernel():
    def fn(x):
        return jax.nn.relu(resized(x[:, :3, :3], (6, 7)) + conv(x, W))

    check(fn, X)
    assert primitives(fn, X) == ["slice", "conv_general_dilated", "fused_resize"]


def test_the_chain_before_an_unsupported_op_stays_fused():
    def fn(x):
        return jax.lax.lgamma(abs(resized(x)) + 1) * 2

    assert refused(check(fn, X)) == [("fuse-activation", "kernel-support")]
    assert primitives(fn, X) == ["fused_resize", "lgamma", "mul"]


def test_an_intermediate_that_is_an_output_is_kept(backend):
    def fn(x):
        y = resized(x) + MEAN
        return y, jax.nn.relu(y)

    report = check(fn, X)
    assert (applied(report), refused(report)) == (["fuse-scale"], [("fuse-activation", "single-consumer")])
    assert "also an output" in report.decisions[1].reason


def test_integer_intermediates_are_still_rounded_and_saturated(backend):
    def fn(x):
        return resized(x, mode="cubic").astype("float32") / 255

    levels = np.asarray(optimize(fn)(integers(2, 6, 7, 3, dtype="uint8") // 128 * 255)) * 255
    np.testing.assert_allclose(levels, np.rint(levels).clip(0, 255), atol=1e-4)


def test_quantizing_around_a_linear_resize(backend):
    def fn(q):
        return jaxops.quantize(jaxops.resize(jaxops.dequantize(q), 4), q.params)

    q = QTensor(np.int8([0, 1]), QParams(1))
    np.testing.assert_array_equal(optimize(fn)(q).values, [0, 0, 1, 1])
    assert explain(fn, q).ops_after == 1


def test_quantize_ties_round_to_even_in_a_kernel(backend):
    def fn(x):
        return jaxops.quantize(jaxops.resize(x, 6, mode="nearest"), QParams(1)).values

    np.testing.assert_array_equal(optimize(fn)(np.float32([0.5, 1.5, 2.5])), [0, 0, 2, 2, 2, 2])


def eltwise_case(dtype, batch, layout, constant_shape=(32, 1, 1)):
    constant = floats(*constant_shape, dtype=dtype)

    def fn(a, b):
        return layouts.unpack(jaxops.activation(jaxops.add(jaxops.add(a, b), constant), "negative"))

    return fn, *(layouts.pack(floats(batch, 32, 4, 4, dtype=dtype, seed=s), layout, "bfyx") for s in (1, 2))


@pytest.mark.parametrize(
    ("case", "flags", "ops_after"),
    [
        (("float16", 3, "fs_b_yx_fsv32"), [], 2),
        (("float16", 3, "fs_b_yx_fsv32", (3, 32, 4, 4)), [], 2),
        (("float32", 3, "fs_b_yx_fsv32"), [], 1),
        (("float16", 1, "fs_b_yx_fsv32"), [], 1),
        (("float16", 3, "b_fs_yx_fsv16"), [], 1),
        (("float16", 3, "b_fs_yx_fsv16"), FLAG, 2),
        (("float16", 1, "b_fs_yx_fsv16"), FLAG, 1),
        (("bfloat16", 3, "b_fs_yx_fsv16"), FLAG, 1),
    ],
)
def test_a_float16_eltwise_takes_only_the_legacy_activation(case, flags, ops_after):
    report = check(*eltwise_case(*case), network_flags=flags, tolerance=2e-2)
    assert (report.ops_before, report.ops_after) == (3, ops_after)
    assert [guard for _, guard in refused(report)] == ["float16-eltwise"] * (ops_after - 1)
    assert "fuse-activation" in applied(report)


def test_the_network_flag_also_holds_for_plain_arrays_and_slopes():
    a, slope = floats(3, 8, dtype="float16"), positive(8).astype("float16")

    def fn(a, b):
        return jnp.where(a + b > 0, 1, 2), jax.nn.leaky_relu(a * b, slope)

    assert not refused(explain(fn, a, a + 1))
    assert refused(explain(optimize(fn, network_flags=FLAG), a, a + 1)) == [
        ("fuse-activation", "float16-eltwise")
    ]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("producer", [lambda q: jaxops.add(q, q), resized])
def test_an_activation_fuses_into_a_quantized_op_only_with_equal_parameters(dtype, producer):
    q = QTensor(integers(2, 6, 7, 3, dtype=dtype), QParams(0.1, 0, dtype))
    same = check(lambda q: jaxops.activation(producer(q), "relu", out=QParams(0.1, 0, dtype)), q)
    other = check(lambda q: jaxops.activation(producer(q), "relu", out=QParams(0.2, 0, dtype)), q)
    assert (same.ops_after, other.ops_after) == (1, 2)
    assert refused(other) == [("fuse-activation", "same-quantization")]


def test_an_activation_with_a_quantized_result_fuses_into_a_float_op():
    report = check(lambda x: jaxops.activation(conv(x, W), "relu", out=QParams(0.5)), X)
    assert report.ops_after == 1


RELU6 = {
    "jax.nn": (jax.nn.relu6, 0.0),
    "clip": (lambda y: jnp.clip(y, 0, 6), 0.5),
    "minimum of maximum": (lambda y: jnp.minimum(jnp.maximum(y, 0), 6), 0.5),
    "maximum of minimum": (lambda y: jnp.maximum(0.0, jnp.minimum(6.0, y)), 0.5),
    "clamp": (lambda y: jax.lax.clamp(0.0, y, 6.0), 0.0),
    "bounded_relu": (lambda y: jaxops.activation(y, "bounded_relu", 6), 0.0),
    "lu_bounded_relu": (lambda y: jaxops.activation(y, "lu_bounded_relu", 6, 0), 0.0),
}


@pytest.mark.parametrize("name", RELU6)
def test_every_relu6_is_recognised_and_keeps_its_corners(name, backend):
    relu6, corner = RELU6[name]

    def fn(x):
        return relu6(jaxops.resize(x, 10, mode="nearest"))

    x = jnp.float32([-1, 0, 3, 6, 7])
    (decision,) = check(fn, x).decisions
    assert decision.rule == "fuse-activation" and decision.reason.startswith("relu6 fused")
    slopes = jax.grad(lambda x: optimize(fn)(x).sum())(x) / 2
    np.testing.assert_array_equal(slopes, [0, corner, 1, corner, 0])


@pytest.mark.parametrize(
    "other", [lambda y: jnp.clip(y, 0, 5), lambda y: jaxops.activation(y, "lu_bounded_relu", 6, 1)]
)
def test_other_bounds_are_not_relu6(other):
    assert "relu6" not in str(explain(lambda x: other(resized(x)), X))


def test_a_rule_can_be_dropped_by_name():
    report = check(lambda x: jnp.tanh(resized(x) + 1), X, rules=DEFAULT_RULES.without("fuse-activation"))
    assert (applied(report), report.ops_after) == (["fuse-scale"], 2)


def test_a_straight_through_estimator_keeps_its_rule_as_a_post_op(backend):
    rounded = jax.custom_vjp(lambda y: jnp.round(y))
    rounded.defvjp(lambda y: (jnp.round(y), None), lambda _, cotangent: (3 * cotangent,))

    def fn(x):
        return rounded(resized(x))

    assert check(fn, X).ops_after == 1
    assert_close(gradient(optimize(fn), X), gradient(lambda x: 3 * resized(x), X))


def test_optimizing_twice_extends_the_kernel(backend):
    def fn(x):
        return jnp.tanh(optimize(lambda x: resized(x) * STD)(x) + MEAN)

    check(fn, X)
    (fused,) = equations(fn, X, name="fused_resize")
    assert repr(fused.params["op"].post_ops) == "[mul, add, tanh]"
