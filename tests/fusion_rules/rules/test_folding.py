import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import layouts
from tests.fusion_rules.checks import applied, assert_close, conv, floats, positive, refused
from tests.fusion_rules.without_layers import check, equations, explain, optimize, primitives

X, W = floats(2, 6, 7, 4), floats(3, 3, 4, 4)


def batch_norm(y, axis=-1, statistics=None):
    shape = [1] * y.ndim
    shape[axis] = count = y.shape[axis]
    statistics = statistics or (
        floats(count, seed=1),
        positive(count),
        floats(count, seed=2),
        floats(count, seed=3),
    )
    mean, variance, gamma, beta = (each.reshape(shape).astype(y.dtype) for each in statistics)
    return (y - mean) * (jax.lax.rsqrt(variance + 1e-5) * gamma) + beta


def general(x, w, numbers, **options):
    return jax.lax.conv_general_dilated(
        x, w, (1,) * (x.ndim - 2), [(1, 2)] * (x.ndim - 2), dimension_numbers=numbers, **options
    )


LAYERS = {
    "dense": (lambda x: conv(x, W) + floats(4), -1),
    "grouped": (lambda x: conv(x, floats(3, 3, 2, 6), feature_group_count=2), -1),
    "depthwise": (lambda x: conv(x, floats(3, 3, 1, 8), feature_group_count=4), -1),
    "batch groups": (lambda x: conv(x, W, batch_group_count=2), -1),
    "transposed": (lambda x: jax.lax.conv_transpose(x, W, (2, 2), "SAME", transpose_kernel=True), -1),
    "transposed and grouped": (
        lambda x: general(
            x, floats(2, 4, 3, 3), ("NHWC", "IOHW", "NCHW"), lhs_dilation=(2, 2), feature_group_count=2
        ),
        1,
    ),
    "odd order": (lambda x: general(x, floats(3, 5, 6, 3), ("HCNW", "WOIH", "CWHN")), 0),
    "1-D": (lambda x: general(x[0], floats(5, 7, 3), ("NCH", "OIH", "NCH")), 1),
    "matmul": (lambda x: x @ floats(4, 4), -1),
    "transposed matmul": (lambda x: jnp.einsum("nhwc,dc->ndhw", x, floats(4, 4)), 1),
    "weights on the left": (lambda x: floats(7, 7) @ x[0, 0], 0),
    "batched matmul": (lambda x: jnp.einsum("nhwc,hcd->nhwd", x, floats(6, 4, 6)), 1),
    "one example at a time": (jax.vmap(lambda x: conv(x[None], W)[0]), -1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_batch_norm_goes_into_the_weights(name):
    layer, axis = LAYERS[name]

    def fn(x):
        return jax.nn.relu(batch_norm(layer(x), axis))

    assert applied(check(fn, X, tolerance=1e-5)).count("fold-batch-norm") == 1
    assert not {"mul", "rsqrt", "sub"} & set(primitives(fn, X))
    assert primitives(fn, X).count("add") == 1


def test_the_folded_layer_is_convolution_bias_activation():
    assert primitives(lambda x: jax.nn.relu(batch_norm(conv(x, W))), X) == [
        "conv_general_dilated",
        "add",
        "custom_jvp_call",
    ]


@pytest.mark.parametrize(
    "scale",
    [
        lambda y: y * 0.5,
        lambda y: positive(4) * y,
        lambda y: y / positive(4),
        lambda y: jaxops.multiply(y, positive(4)),
    ],
)
def test_a_scale_alone_leaves_no_bias(scale):
    check(lambda x: scale(conv(x, W)), X)
    assert primitives(lambda x: scale(conv(x, W)), X) == ["conv_general_dilated"]


def test_gradients_reach_weights_and_statistics_that_are_arguments():
    statistics = (floats(4), positive(4), floats(4, seed=1).at[0].set(0), floats(4, seed=2))
    report = check(lambda x, w, s: batch_norm(conv(x, w), -1, s), X, W, statistics)
    assert (report.ops_before, report.ops_after) == (4, 1)


def test_weights_that_only_the_enclosing_jit_closes_over_are_folded_once():
    layer = optimize(lambda w, scale, x: conv(x, w) * scale)
    scale = positive(4)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(lambda x: layer(W, scale, x))(X).eqns] == [
        "conv_general_dilated"
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_are_not_rounded_again(dtype):
    report = check(lambda x: batch_norm(conv(x, W.astype(dtype))), X.astype(dtype), tolerance=3e-2)
    assert refused(report) == [("fold-batch-norm", "inexact-anyway")]


def test_an_activation_before_batch_norm_is_kept():
    def fn(x):
        return batch_norm(jax.nn.relu(conv(x, W)))

    report = check(fn, X)
    assert refused(report) == [("fold-batch-norm", "no-activation-between")]
    assert report.ops_after == 1


def test_folding_stops_at_an_intermediate_that_is_read():
    def fn(x):
        y = conv(x, W) * positive(4)
        return y, y * positive(4, seed=1)

    assert applied(check(fn, X)) == ["fold-batch-norm"]


def test_other_work_on_closed_over_weights_is_done_while_tracing():
    def fn(x):
        return conv(x, jnp.tanh(W).transpose(1, 0, 2, 3) / jnp.abs(W).max())

    check(fn, X)
    assert primitives(fn, X) == ["conv_general_dilated"]


def test_a_constant_that_would_grow_is_left_to_run_time():
    row = floats(300)
    assert all(
        const.size <= 300 for const in jax.make_jaxpr(optimize(lambda x: x + row[:, None] * row))(1.0).consts
    )


@pytest.mark.parametrize(
    "options", [{}, {"padding": "VALID"}, {"padding": [(1, 0), (2, 2)], "lhs_dilation": (2, 3)}]
)
def test_zero_padding_goes_into_the_convolution(options):
    def fn(x, w):
        return conv(jnp.pad(x, [(0, 0), (1, 2), (0, 3), (0, 0)]), w, **options)

    assert applied(check(fn, X, W)) == ["fold-pad"]
    assert primitives(fn, X, W) == ["conv_general_dilated"]


def test_padding_and_batch_norm_fold_into_the_same_convolution():
    report = check(lambda x: batch_norm(conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), W, "VALID")), X)
    assert applied(report) == ["fold-pad", "fold-batch-norm", "fuse-scale"]


def test_reorders_that_cancel_disappear():
    def fn(x):
        return layouts.unpack(layouts.reorder(layouts.pack(x, "b_fs_yx_fsv16", "NHWC"), "fs_b_yx_fsv32"))

    check(fn, X)
    assert primitives(fn, X) == []


def test_adjacent_reorders_merge():
    def fn(x):
        return layouts.unpack(layouts.pack(x, "b_fs_yx_fsv16", "NHWC"), "NCHW")

    assert applied(check(fn, X)) == ["merge-reorders"]
    assert primitives(fn, X) == ["reorder"]


def test_a_round_trip_through_plain_data_still_clears_spare_lanes():
    junk = layouts.Blocked(floats(1, 2, 4, 4, 16), "b_fs_yx_fsv16", (1, 17, 4, 4))

    def round_trip(x):
        return layouts.pack(layouts.unpack(x), x.layout, x.source)

    check(round_trip, junk)
    assert not np.any(optimize(round_trip)(junk).data[:, 1, :, :, 1:])

    def after_an_op(x):
        return round_trip(jaxops.add(x, 1.0))

    check(after_an_op, junk)
    assert not equations(after_an_op, junk, name="reorder")


def test_a_flax_linen_model():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            y = nn.relu(nn.BatchNorm(not train)(nn.Conv(8, (3, 3))(x)))
            y = nn.gelu(y + nn.BatchNorm(not train)(nn.Conv(8, (3, 3), feature_group_count=8)(y)))
            y = jax.image.resize(nn.max_pool(y, (2, 2), (2, 2)), y.shape, "bilinear") + y
            return nn.BatchNorm(not train)(nn.Dense(5)(y.mean((1, 2))))

    variables = jax.tree.map(
        lambda each: positive(*each.shape) / 2, jax.eval_shape(Net().init, jax.random.key(0), X)
    )
    closed, passed = check(lambda x: Net().apply(variables, x), X), check(Net().apply, variables, X)
    assert (
        applied(closed).count("fold-batch-norm")
        == refused(passed).count(("fold-batch-norm", "known-weights"))
        == 3
    )
    assert (closed.ops_before, closed.ops_after) == (passed.ops_before, passed.ops_after)
    assert all(__file__ in each.source for each in closed.decisions)

    def train(variables, x):
        return Net().apply(variables, x, train=True, mutable=["batch_stats"])

    assert_close(optimize(train)(variables, X), train(variables, X), 1e-3)
    report = explain(train, variables, X)
    assert refused(report).count(("fold-batch-norm", "inference-statistics")) == 3
    assert "fold-batch-norm" not in applied(report)


def test_a_flax_nnx_model():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
    norm.mean[...], norm.var[...] = floats(8), positive(8)
    model = nnx.Sequential(nnx.Conv(4, 8, (3, 3), rngs=rngs), norm, nnx.relu)
    assert explain(model, X).ops_after == 1
    assert "fold-batch-norm" in applied(explain(model, X))
    assert_close(optimize(model)(X), model(X))
    assert_close(optimize(lambda model, x: model(x))(model, X), model(X))


def test_an_equinox_model():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(6, 5, 3, key=keys[0]),
            eqx.nn.Lambda(lambda y: jax.nn.relu(batch_norm(y, 0)).ravel()),
            eqx.nn.MLP(50, 3, 8, 1, key=keys[1]),
        ]
    )

    def loss(model, x):
        return (jax.vmap(model)(x) ** 2).sum()

    assert "fold-batch-norm" in applied(explain(lambda x: loss(model, x), X))
    assert_close(eqx.filter_jit(optimize(loss))(model, X), loss(model, X))
    assert_close(eqx.filter_grad(optimize(loss))(model, X), eqx.filter_grad(loss)(model, X))
    assert_close(jax.vmap(optimize(model))(X), jax.vmap(model)(X))
