import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxops
from benchmarks import models
from fusion_rules import DEFAULT_RULES, explain, optimize
from fusion_rules.fusing.planning import blocked_layout
from fusion_rules.graph.equations import nested_equations
from tests.fusion_rules.checks import (
    assert_close,
    check,
    conv,
    equations,
    floats,
    gradient,
    kind_of,
    max_pool,
    refused,
)
from tests.meshes import KINDS, collectives, kernel_count, mesh_of, shared, split

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="layer kernels are for CPUs")

X, W, POINTWISE = floats(2, 12, 10, 32), floats(3, 3, 32, 32) / 17, floats(1, 1, 32, 32) / 6
LAYOUTS = ["byxf", "b_fs_yx_fsv4", "nChw8c", "b_fs_yx_fsv16", "b_fs_yx_fsv32", "fs_b_yx_fsv32"]


def two_layers(x, w=W):
    return conv(jax.nn.relu(conv(x, w) + 1), w)


def layers(fn, *args):
    return [eqn.params["op"].anchor for eqn in equations(fn, *args, name="layer")]


def reasons(report):
    return "\n".join(each.reason for each in report.decisions if each.rule == "choose-layout")


def everything(ops, x):
    """A first layer, a residual block, squeeze-and-excite, a pool, a resize and a concatenation."""
    x = ops.relu(ops.norm(ops.conv(x, "stem", 32, 3, 2), "stem.bn"))
    y = ops.silu(ops.norm(ops.conv(ops.relu6(ops.conv(x, "expand", 40)), "dw", 40, 3, 1, 40), "dw.bn"))
    y = ops.multiply(y, ops.sigmoid(ops.conv(ops.mean(y), "gate", 40, bias=True)))
    x = ops.add(x, ops.conv(y, "project", 32))
    deep = ops.conv(ops.max_pool(x), "grouped", 32, 3, 1, 4)
    return ops.conv(ops.concatenate(ops.double(deep), x), "head", 21, 3, bias=True)


def network(order):
    return functools.partial(everything, models.JaxOps({}, order)), floats(
        *({"N": 2, "C": 3}.get(a, 24) for a in order)
    )


@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_whole_network_is_one_region_with_reorders_only_at_its_edge(order):
    fn, x = network(order)
    report = check(fn, x)
    gate_size = 2 * 40
    names = [eqn.primitive.name for eqn in equations(fn, x) if eqn.invars[0].aval.size > gate_size]
    assert not {"conv_general_dilated", "reduce_window_max", "reduce_sum", "transpose"} & set(names)
    assert names.count("reorder") == reasons(report).count("reorder of") == (order == "NCHW")
    assert reasons(report).count(f"their results in {blocked_layout()}") == 1
    assert sum(bool(eqn.params["op"].loads) for eqn in equations(fn, x, name="layer")) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_that_a_user_can_ask_for(layout):
    fn, x = network("NCHW")
    optimized = optimize(fn, layout=layout)
    assert_close(jax.jit(optimized)(x), jax.jit(fn)(x))
    assert f"their results in {layout.replace('nChw8c', 'b_fs_yx_fsv8')}" in reasons(explain(optimized, x))


def test_asking_for_fsv32_sets_the_network_flag():
    a = floats(3, 32, 4, 4, dtype="float16")
    report = explain(optimize(lambda a, b: (a + b) * 2, layout="fs_b_yx_fsv32"), a, a)
    assert ("fuse-scale", "float16-eltwise") in refused(report)


@pytest.mark.parametrize("layout", ["fsv17", "bfyx", "b_fs_zyx_fsv16", 16])
def test_a_layout_that_cannot_hold_a_region(layout):
    with pytest.raises(ValueError, match=r"layout=.*use one of 'byxf'"):
        optimize(two_layers, layout=layout)


def test_the_rule_can_be_dropped_and_obeys_the_backend():
    assert len(layers(two_layers, X)) == 2
    assert "layer[" not in str(
        jax.make_jaxpr(optimize(two_layers, rules=DEFAULT_RULES.without("choose-layout")))(X)
    )
    with jaxops.backend("xla"):
        assert not layers(two_layers, X)


def test_intermediates_that_are_outputs_or_are_read_outside_survive():
    def fn(x):
        y = conv(x, W)
        z = jax.nn.relu(conv(y, POINTWISE))
        return y, jnp.cumsum(z, axis=1), conv(z * y, W), max_pool(z)[:, 1:]

    assert reasons(check(fn, X)).count("reorder of") == len(equations(fn, X, name="reorder"))


def test_spare_lanes_reach_nothing():
    w, scale = floats(3, 3, 32, 17), floats(17)

    def fn(x):
        y = conv(x, w) / scale  # NaN in the spare lanes
        z = jaxops.resize(y + y, (15, 9), axes=(1, 2))
        return (
            conv(jnp.concatenate([z, z], -1), floats(3, 3, 34, 8)),
            conv(z, floats(1, 1, 17, 8)),
            y.max((1, 2)),
        )

    check(fn, X, rules=DEFAULT_RULES.without("fold-batch-norm"), layout="b_fs_yx_fsv16")


def test_closed_over_weights_are_packed_once_and_arguments_in_every_call():
    assert not equations(two_layers, X, name="reorder")
    fast = jax.jit(optimize(two_layers))
    for w in (W, W[::-1] * 2):
        assert_close(fast(X, w), two_layers(X, w))
    bound = jax.jit(functools.partial(optimize(two_layers), w=W))
    assert "reorder" not in {eqn.primitive.name for eqn in nested_equations(bound.trace(X).jaxpr.jaxpr)}


def test_layers_that_share_weights_share_the_packed_copy():
    traced = jax.jit(
        optimize(lambda x: conv(max_pool(conv(conv(x, POINTWISE), POINTWISE)), POINTWISE))
    ).trace(X)
    assert sum(np.size(each) >= POINTWISE.size for each in traced.jaxpr.consts) == 1


def test_the_mean_of_a_very_long_signal_stays_accurate():
    x, w = jnp.full((1, 1, 1_000_000, 2), 1.1), np.full((1, 1, 2, 4), 0.5, np.float32)
    np.testing.assert_allclose(jax.jit(optimize(lambda x: conv(x, w).mean((1, 2))))(x), 1.1, rtol=1e-5)


def test_equal_layers_share_their_code():
    text = (
        jax.jit(optimize(lambda x: conv(conv(conv(conv(x, W), -W), W * 2), W))).lower(X).compile().as_text()
    )
    kernels = re.findall(r"backend_config={kernel = (-?\d+)", text)
    assert (len(kernels), len(set(kernels))) == (4, 3)


def test_winograd_applies_to_large_3x3_layers_and_can_be_dropped():
    x, w = floats(1, 32, 32, 64), floats(3, 3, 64, 64) / 24
    check(functools.partial(conv, w=w), x)
    assert "transforms" in layers(functools.partial(conv, w=w), x)[0].weight_arrays
    without = optimize(functools.partial(conv, w=w), rules=DEFAULT_RULES.without("use-winograd"))
    assert "use-winograd" not in {each.rule for each in explain(without, x).decisions}


@pytest.mark.parametrize("fill", [-9999, 1e9, 1e35])
def test_winograd_keeps_a_fill_value_in_its_window(fill):
    x, fn = floats(1, 32, 32, 64), functools.partial(conv, w=floats(3, 3, 64, 64) / 24)
    filled = jax.jit(optimize(fn))(x.at[0, 9, 9].set(fill))
    assert_close(filled.at[0, 8:11, 8:11].set(0), fn(x).at[0, 8:11, 8:11].set(0))


def test_a_window_that_lies_mostly_in_the_padding_stays_with_xla():
    report = explain(lambda x: conv(x, W, rhs_dilation=(4096, 4096)), X)
    assert ("choose-layout", "is-a-layer") in refused(report)


def test_an_nnx_module_in_training_keeps_its_state_updates():
    nnx = pytest.importorskip("flax.nnx")
    norms = [nnx.BatchNorm(32, rngs=nnx.Rngs(0)) for _ in range(2)]
    for norm, wrap in zip(norms, (optimize, lambda f: f), strict=True):
        nnx.jit(wrap(lambda norm, x: norm(x)))(norm, X + 1)
    assert norms[0].mean[...].all()
    assert_close(*(norm.mean[...] for norm in norms))


def test_derivatives_are_those_of_the_original_program():
    def fn(x, w):
        return two_layers(jax.nn.relu(conv(x, w)), w)

    check(fn, X, W)
    traced = jax.make_jaxpr(jax.grad(lambda x: optimize(fn)(x, W).sum()))(X)
    assert "layer" not in {kind_of(eqn) for eqn in nested_equations(traced.jaxpr)}
    assert_close(gradient(jax.jit(optimize(fn)), X, W), gradient(fn, X, W))
    linear = functools.partial(conv, w=W)
    assert_close(*(jax.linear_transpose(each, X)(X) for each in (optimize(linear), linear)))


@pytest.mark.parametrize("in_axes", [(0, None, None), (0, 0, None), (None, 0, None), (0, None, 0)])
def test_vmap(in_axes):
    def fn(x, residual, w):
        return conv(jax.nn.relu(conv(x, w) + residual), w)

    args = [
        each if axis is None else jnp.stack([each, -each, each * 2])
        for each, axis in zip((X, X[:1], W), in_axes, strict=True)
    ]
    assert_close(jax.jit(jax.vmap(optimize(fn), in_axes))(*args), jax.vmap(fn, in_axes)(*args))


def test_eager_scan_and_export():
    assert_close(optimize(two_layers)(X), two_layers(X))
    looped = lambda x: lax.scan(lambda x, _: (two_layers(x), None), x, length=2)[0]  # noqa: E731
    check(looped, X)
    assert len(layers(looped, X)) == 2
    assert_close(jax.export.export(jax.jit(optimize(two_layers)))(X).call(X), two_layers(X))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 12, 10, 32"), X.dtype)
    assert_close(jax.export.export(jax.jit(optimize(two_layers)))(any_batch).call(X), two_layers(X))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_each_device_runs_the_kernels_on_its_part_of_the_batch(kind, order):
    fn, x = network(order)
    sharded, placed = shared(kind, fn), split(kind, x)
    compiled = jax.jit(optimize(sharded)).lower(placed).compile()
    assert not collectives(compiled)
    assert (
        kernel_count(compiled)
        == sum(op.runs_as == "a generated kernel" for op in explain(sharded, placed).ops)
        == 10
    )
    assert_close(compiled(placed), jax.jit(fn)(x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_rows_of_a_matmul_also_under_vmap_and_export(kind):
    w, x = np.asarray(floats(64, 48)), floats(3, 16, 64)

    def dense(x):
        return jnp.tanh(x @ w + 1)

    for fn, placed in (
        (optimize(dense), split(kind, x[0])),
        (jax.vmap(optimize(dense), 1, 1), split(kind, x, 1)),
    ):
        compiled = jax.jit(fn).lower(placed).compile()
        assert not collectives(compiled) and (kernel_count(compiled) == 1 or placed.ndim == 3)
        assert_close(compiled(placed), dense(np.asarray(placed)))
    assert_close(jax.jit(jax.vmap(optimize(dense)))(split(kind, x, 1)), dense(x))
    with jax.set_mesh(mesh_of(kind)):
        assert_close(
            jax.export.export(jax.jit(optimize(dense)))(split(kind, x[0])).call(split(kind, x[0])),
            dense(x[0]),
        )


def test_vmap_around_a_matmul_gathers_no_batch():
    w, x = np.asarray(floats(64, 48)), split("auto", floats(3, 8, 16, 64), 1)
    compiled = jax.jit(jax.vmap(optimize(lambda x: jnp.tanh(x @ w)))).lower(x).compile()
    assert not collectives(compiled)
    assert_close(compiled(x), jnp.tanh(x @ w))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_layer_with_sharded_channels_stays_with_xla(kind):
    def wide(x, w):
        return jnp.tanh(jnp.dot(x, w))

    args = split(kind, floats(16, 64), None), split(kind, floats(64, 48), 1)
    compiled = jax.jit(optimize(wide, layout="byxf")).lower(*args).compile()
    assert not collectives(compiled) and not kernel_count(compiled)
    assert "several devices" in reasons(explain(optimize(wide, layout="byxf"), *args))
    assert_close(compiled(*args), wide(*args))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats(dtype):
    fn, x = functools.partial(two_layers, w=W.astype(dtype)), X.astype(dtype)
    check(fn, x, tolerance=2e-2)
    assert len(layers(fn, x)) == 2


@pytest.mark.parametrize(("order", "shape"), [("NWC", (2, 50, 32)), ("NCW", (2, 32, 50))])
def test_one_spatial_axis(order, shape):
    def fn(x):
        y = lax.conv_general_dilated(x, W[0], (2,), "SAME", None, (1,), (order, "WIO", order))
        window = [3 if axis == "W" else 1 for axis in order]
        return lax.reduce_window(jnp.tanh(y), 0.0, lax.add, window, window, "SAME") / 3

    check(fn, floats(*shape))
    assert len(layers(fn, floats(*shape))) == 2


@pytest.mark.parametrize("shape", [(32,), (9, 32), (3, 9, 32), (2, 5, 6, 32)])
def test_matmul_with_closed_over_weights(shape):
    up, down = floats(32, 600) / 6, floats(40, 600) / 25

    def fn(x):
        return jnp.einsum("...k,nk->...n", jax.nn.gelu(x @ up + 1), down)

    check(fn, floats(*shape))
    assert len(layers(fn, floats(*shape))) == 2


def test_a_flax_model():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(32, (3, 3))(x)))
            x = nn.avg_pool(nn.hard_swish(nn.Conv(32, (3, 3), feature_group_count=32)(x)), (2, 2), (2, 2))
            return nn.Dense(100)(nn.gelu(nn.Conv(24, (1, 1))(x)).mean((1, 2)))

    x = floats(2, 16, 16, 3)
    fn = functools.partial(Net().apply, Net().init(jax.random.key(0), x))
    check(fn, x)
    assert len(layers(fn, x)) == 6 and not equations(fn, x, name="reorder")


@pytest.mark.parametrize("batched", ["no", "inside", "outside"])
def test_an_equinox_model(batched):
    nn = pytest.importorskip("equinox").nn
    keys, relu = jax.random.split(jax.random.key(0)), nn.Lambda(jax.nn.relu)
    net = nn.Sequential(
        [nn.Conv2d(3, 32, 3, key=keys[0]), relu, nn.MaxPool2d(2, 2), nn.Conv2d(32, 16, 3, key=keys[1])]
    )
    x = floats(3, 18, 18) if batched == "no" else floats(4, 3, 18, 18)
    plain = jax.jit(lambda x: net(x) if batched == "no" else jax.vmap(net)(x))
    fast = jax.vmap(optimize(lambda x: net(x))) if batched == "outside" else optimize(plain)
    assert_close(jax.jit(fast)(x), plain(x))
    names = [kind_of(eqn) for eqn in nested_equations(jax.make_jaxpr(fast)(x).jaxpr)]
    assert (names.count("layer"), names.count("reorder")) == (3, 1)


STEPS = {
    "conv": lambda ops, x, n: ops.conv(x, f"c{n}", 8 * (n % 5 + 1), 3, bias=True),
    "strided": lambda ops, x, n: ops.conv(x, f"c{n}", 17, 1, 2),
    "depthwise": lambda ops, x, n: ops.conv(x, f"c{n}", ops.channels(x), 3, 1, ops.channels(x)),
    "one channel": lambda ops, x, n: ops.multiply(x, ops.conv(x, f"c{n}", 1)),
    "residual": lambda ops, x, n: ops.add(x, ops.conv(ops.silu(x), f"c{n}", ops.channels(x))),
    "norm": lambda ops, x, n: ops.norm(x, f"n{n}"),
    "pool": lambda ops, x, n: ops.max_pool(x),
    "excite": lambda ops, x, n: ops.multiply(ops.sigmoid(ops.mean(x)), x),
    "resize": lambda ops, x, n: ops.silu(ops.double(x)),
    "join": lambda ops, x, n: ops.concatenate(x, jnp.tanh(x)),
    "stack": lambda ops, x, n: jnp.concatenate([x, -x]),
    "where": lambda ops, x, n: jnp.where(x > 100, 0.0, x * floats(*x.shape[2:])),
    "no code": lambda ops, x, n: jnp.sin(x),
    "swap": lambda ops, x, n: x.swapaxes(1, 2),
    "unit axis": lambda ops, x, n: jnp.tanh(x[None])[0],
}


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=7).filter(lambda s: s.count("resize") < 3),
    st.sampled_from(["NHWC", "NCHW"]),
    st.sampled_from([None, *LAYOUTS]),
    st.sampled_from([(1, 9, 9, 9), (2, 16, 16, 16), (2, 3, 5, 1)]),
    st.integers(0, 7),
)
def test_any_network(steps, order, layout, shape, also_returned):
    ops = models.JaxOps({}, order)

    def fn(x):
        values = [STEPS["conv"](ops, x, 99)]
        for number, step in enumerate(steps):
            values.append(STEPS[step](ops, values[-1], number))
        return values[-1], values[also_returned % len(values)]

    assert_close(jax.jit(optimize(fn, layout=layout))(floats(*shape)), jax.jit(fn)(floats(*shape)), 5e-5)
