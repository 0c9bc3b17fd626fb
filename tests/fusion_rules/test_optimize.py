"""`optimize` as a transformation: what it accepts, enters and keeps."""

import contextlib
import functools
import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    check,
    conv,
    equations,
    floats,
    gradient,
    integers,
    max_pool,
    positive,
)

X, W, SCALE = floats(2, 6, 7, 3), floats(3, 3, 3, 3) / 5, positive(3)


def block(x, w=W, scale=SCALE):
    """Keeps its shape, and has one thing to fold and one to fuse."""
    small = jax.nn.relu(conv(x, w) * scale - 0.1)[:, ::2, ::2]
    return jnp.tanh(jaxops.resize(small, x.shape[1:3], axes=(1, 2)) * scale) + x


BODIES = {
    "jit": jax.jit(block),
    "jit with a sharding": jax.jit(block, out_shardings=X.sharding),
    "scan": lambda x: jax.lax.scan(lambda c, s: (block(c) * s, c.sum()), x, SCALE),
    "fori_loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, c: block(c), x),
    "cond": lambda x: (
        jax.lax.cond(x.sum() > 0, jnp.sin, block, x) + jax.lax.cond(x.sum() > 0, block, jnp.sin, x)
    ),
    "switch": lambda x: jax.lax.switch((x[0, 0, 0, 0] > -9).astype(int), [jnp.sin, block, jnp.cos], x),
    "checkpoint": jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable),
    "checkpoint with a flag per argument": lambda x: jax.checkpoint(
        lambda x, y: block(x) * y, prevent_cse=(True, False)
    )(x, x),
    "platform_dependent": lambda x: jax.lax.platform_dependent(x, tpu=jnp.sin, default=block),
    "nested": lambda x: jax.lax.scan(jax.checkpoint(lambda c, _: (jax.jit(block)(c), None)), x, length=2)[0],
}


@pytest.mark.parametrize("name", BODIES)
def test_the_pass_enters(name):
    assert "fold-batch-norm" in applied(check(BODIES[name], X))
    assert equations(BODIES[name], X, name="fused_resize")
    assert not [eqn for eqn in equations(BODIES[name], X, name="mul") if eqn.outvars[0].aval.shape == W.shape]
    assert_close(optimize(BODIES[name])(X), BODIES[name](X))


def test_the_pass_enters_both_parts_of_a_while_loop():
    def fn(x):
        return jax.lax.while_loop(
            lambda s: (block(s[1]).sum() < 1e9) & (s[0] < 3), lambda s: (s[0] + 1, block(s[1])), (0, x)
        )

    assert_close(jax.jit(optimize(fn))(X), fn(X))
    assert len(equations(fn, X, name="fused_resize")) == 2


def test_weights_that_change_in_a_loop_are_not_taken_for_constants():
    def fn(x):
        def step(carry, w):
            return (block(carry[0], w, carry[1]), carry[1] * 2), None

        return jax.lax.scan(step, (x, SCALE), jnp.stack([W, -W]))[0]

    check(fn, X)


def test_odd_loops():
    check(lambda x: jax.lax.scan(lambda c, _: (block(c), c), x, length=0), X)

    def requantize(q, _):
        y = block(jaxops.dequantize(QTensor(q[0], QParams(q[1]))))
        return (jaxops.quantize(y, QParams(q[1] * 2)).values, q[1] * 2), y

    check(lambda q, s: jax.lax.scan(requantize, (q, s), length=1)[1], integers(*X.shape), jnp.float32(0.01))


def test_a_gradient_program_keeps_its_rematerialisation():
    fn = jax.grad(lambda x: (jax.checkpoint(block)(x) ** 2).sum())
    assert_close(jax.jit(optimize(fn))(X), fn(X))
    assert [eqn.params["differentiated"] for eqn in equations(fn, X, name="remat2")] == [True]


def test_a_checkpoint_name_still_steers_the_policy():
    def fn(x):
        return jnp.sin(checkpoint_name(jaxops.resize(x, (9, 9)) * 2, "kept"))

    assert "name=kept" in str(jax.make_jaxpr(jax.grad(lambda x: optimize(fn)(x).sum()))(X))


def test_transformations_of_an_optimized_function(backend):
    def smooth(x, scale):
        return jnp.tanh(jaxops.resize(conv(x, W) * scale, (9, 4)) * scale)

    check_grads(optimize(smooth), (X, SCALE), order=2, atol=3e-2, rtol=3e-2, eps=1e-3)
    for in_axes in [(0, None), (None, 0), (2, 1)]:
        args = [
            x if a is None else jnp.stack([x, 2 * x], a) for x, a in zip((X, SCALE), in_axes, strict=True)
        ]
        assert_close(jax.vmap(optimize(smooth), in_axes)(*args), jax.vmap(smooth, in_axes)(*args))

    def linear(x):
        return jaxops.resize(x, (9, 4)) * SCALE

    assert_close(*(jax.linear_transpose(f, X)(linear(X)) for f in (optimize(linear), linear)))
    with jax.disable_jit():
        assert_close(optimize(block)(X), block(X))


def test_a_custom_derivative_is_a_unit():
    doubled = jax.custom_vjp(lambda x: block(x))
    doubled.defvjp(lambda x: (block(x), None), lambda _, cotangent: (2 * cotangent,))
    check(lambda x: block(doubled(x)), X)
    assert_close(gradient(optimize(doubled), X), gradient(lambda x: 2 * x, X))


def test_export_with_symbolic_shapes():
    def fn(photos):
        n, h, w, _ = photos.shape
        x = conv(jnp.pad(photos / 255, [(0, 0), (1, 1), (1, 1), (0, 0)]), W, "VALID") * SCALE
        y = jax.image.resize(photos / 255 - 0.5, (n, 2 * h, 2 * w, 3), "linear")
        z = jaxops.resize(photos * 0.5, scale=2, axes=(1, 2), mode="nearest")
        return jax.nn.relu(jaxops.resize(x, scale=2, axes=(1, 2)) - SCALE) + y + z, (photos * SCALE).reshape(
            n, -1
        )

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, 3"), "uint8")
    photos = integers(2, 5, 4, 3, dtype="uint8")
    assert_close(jax.export.export(jax.jit(optimize(fn)))(shape).call(photos), fn(photos))
    assert "the shape is symbolic" in str(explain(fn, shape))


def test_pytrees_and_other_leaves_pass_through():
    def fn(inputs, mode, *, activation, scale=None, flip=False):
        y = activation(jaxops.resize(inputs["x"][0], inputs["size"], mode=mode))
        return {"y": y[::-1] if flip else y, "mode": mode, "others": (None, 3, activation, inputs["key"])}

    inputs = {"x": [np.asarray(X)[:, ::-1]], "size": (np.int64(9), 4), "key": jax.random.key(0)}
    actual, expected = (f(inputs, "cubic", activation=jax.nn.relu, flip=True) for f in (optimize(fn), fn))
    assert_close(actual["y"], expected["y"])
    assert (actual["mode"], actual["others"]) == ("cubic", (None, 3, jax.nn.relu, inputs["key"]))


def test_as_a_decorator():
    class Model:
        @optimize
        def first(self, x):
            """Its docstring."""
            return block(x)

        @optimize(rules=DEFAULT_RULES.without("Fold-Batch-Norm"))
        def second(self, x):
            return block(x)

    assert (Model.first.__name__, Model.first.__doc__) == ("first", "Its docstring.")
    assert_close(Model().first(X), Model().second(X))
    assert "fold-batch-norm" in applied(explain(Model().first, X))
    assert "fold-batch-norm" not in applied(explain(Model().second, X))


def test_weak_types_are_kept():
    def fn(x):
        return (
            jax.image.resize(x, (5,), "nearest") * 2,
            jax.image.resize(x, (5,), "linear") + 1,
            x + 1,
            2.0 * x[0],
        )

    x = jnp.broadcast_to(jnp.asarray(1.0), (3,))
    check(fn, x)
    assert_close(optimize(fn)(x), fn(x))


def test_name_scopes_are_kept():
    @jax.jit
    def inner(x):
        with jax.named_scope("layer"):
            return block(x)

    names = {
        str(eqn.source_info.name_stack)
        for eqn in equations(jax.named_scope("model")(inner), X)
        if eqn.primitive.name in ("fused_resize", "conv_general_dilated")
    }
    assert names == {"model/jit(inner)/layer"}


def test_a_folded_convolution_keeps_its_own_scope():
    def fn(x):
        return jax.named_scope("norm")(lambda y: y * SCALE + 1)(jax.named_scope("conv")(conv)(x, W))

    scopes = {eqn.primitive.name: str(eqn.source_info.name_stack) for eqn in equations(fn, X)}
    assert (scopes["conv_general_dilated"], scopes["add"]) == ("conv", "norm")


def test_constant_results_are_jax_arrays():
    def fn(x):
        return x.sum(), (SCALE * 2, jnp.asarray(1.0))

    constants = jax.grad(optimize(fn), has_aux=True)(X)[1]
    assert all(isinstance(each, jax.Array) for each in constants)
    assert_close(constants, fn(X)[1])


def test_effects_keep_their_order():
    seen = []

    def fn(x):
        y = jaxops.resize(x, (9, 9)) + 1
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)

        def step(carry, index):
            io_callback(lambda i: seen.append(int(i)), None, index, ordered=True)
            return block(carry), None

        return jax.lax.scan(step, jnp.tanh(y), jnp.arange(2))[0]

    for run in (optimize(fn), jax.jit(optimize(fn))):
        seen.clear()
        result = run(X)
        jax.effects_barrier()
        assert sorted(seen, key=str) == [(2, 9, 9, 3), 0, 1] and seen.index(0) < seen.index(1)
        assert_close(result, fn(X))
        jax.effects_barrier()


def test_mutable_arrays():
    def fn(total, x):
        local = jax.new_ref(x)
        before = local[...]
        y = jaxops.resize(x[:, :3], (6, 7), axes=(1, 2))
        local[...] = block(x)
        total[...] += (y * before + local[...]).sum()
        return jax.freeze(local)

    totals = [jax.new_ref(jnp.float32(1)) for _ in range(3)]
    expected = fn(totals[0], X)
    for total, run in zip(totals[1:], (optimize(fn), jax.jit(optimize(fn))), strict=True):
        assert_close((run(total, X), total[...]), (expected, totals[0][...]))


def test_unknown_primitives_and_random_keys_pass_through():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x, table: x)
    mystery.def_impl(lambda x, table: x * table[0])

    def fn(x, key):
        noise = jax.random.normal(key, x.shape) + jax.random.uniform(jax.random.key(1), (3,))
        return block(mystery.bind(block(x) + noise, table=(2,))), jax.random.split(key)[::-1]

    with pytest.raises(NotImplementedError):
        jax.jit(fn)(X, jax.random.key(0))
    assert_close(optimize(fn)(X, jax.random.key(0))[0], fn(X, jax.random.key(0))[0])


def test_a_function_that_reads_values_runs_as_it_is():
    def fn(x):
        return block(x) if x.sum() > 0 else x[x > 0]

    assert_close(optimize(fn)(abs(X)), fn(abs(X)))
    assert_close(optimize(fn)(-abs(X)), fn(-abs(X)))
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(optimize(fn))(X)


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "checkpoint", "nested"])
def test_repeated_eager_calls_do_not_compile(name):
    optimize(BODIES[name])(X)
    with no_compilation():
        optimize(BODIES[name])(X)


@pytest.mark.parametrize("name", ["jit", "scan"])
@pytest.mark.parametrize("transform", [jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_repeated_eager_transformations_do_not_compile(name, transform):
    inner = optimize(jax.jit(BODIES[name]))
    run = transform(lambda x: jax.tree.leaves(inner(x))[0].sum())
    run(X)
    with no_compilation():
        run(X)


def test_each_call_sees_the_weights_as_they_are_now():
    state = {"w": np.array(W), "offset": 1.0}

    def fn(x):
        return (
            jax.lax.fori_loop(0, 1, lambda _, x: block(x, state["w"]), block(x, state["w"])) + state["offset"]
        )

    optimized = optimize(fn)
    for change in ({}, {"w": -state["w"]}, {"offset": 2.0}):
        state.update(change)
        assert_close(optimized(X), fn(X))
    state["w"] *= 2
    assert_close(optimized(X), fn(X))


def test_new_weights_reuse_the_executable_and_are_not_kept_alive():
    optimize(functools.partial(block, w=W))(X)
    w = W * 2
    with no_compilation():
        optimize(functools.partial(block, w=w))(X)
    w = weakref.ref(w)
    gc.collect()
    assert w() is None


def test_folded_weights_do_not_wait_for_the_garbage_collector():
    w, scale = floats(512, 512), positive(512)
    optimized = optimize(lambda x: x @ w * scale)
    optimized(w[:1])
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            optimized(w[:1]).block_until_ready()
        assert tracemalloc.get_traced_memory()[0] < 3 * w.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_no_tracer_leaks():
    def fn(x, w):
        return max_pool(jaxops.fake_quantize(optimize(lambda x: block(x, w))(x), 0.0, 1.0, 0.0, 1.0))

    with jax.checking_leaks():
        assert_close(gradient(optimize(fn), X, W), gradient(fn, X, W))


def test_strict_settings():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_checks(True):
        scale = SCALE.reshape(1, 1, 1, 3)
        check(lambda x: block(max_pool(jax.nn.relu(x.astype("float32") * 0.5)), W, scale), integers(*X.shape))


def test_float64():
    with jax.enable_x64(True):
        x, w = floats(2, 6, 7, 3, dtype="float64"), floats(3, 3, 3, 3, dtype="float64")
        check(
            lambda x: jax.image.resize(block(x / 3, w, w[0, 0, 0]), (2, 4, 9, 3), "cubic") / 7,
            x,
            tolerance=1e-12,
        )


def test_a_long_chain_needs_no_recursion():
    def fn(x):
        scale = SCALE
        for _ in range(1500):
            x, scale = jnp.sin(x), -scale
        return conv(x, W) * scale

    report = explain(fn, X)
    assert (report.ops_before, report.ops_after) == (1502, 2)
    assert jax.eval_shape(optimize(fn), X).shape == X.shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optimize(X), TypeError, "fn must be callable"),
        (lambda: optimize(None), TypeError, "fn must be callable"),
        (lambda: explain(3, X), TypeError, "fn must be callable"),
        (lambda: optimize(block, rules=["fold-pad"]), TypeError, "DEFAULT_RULES.only"),
        (lambda: optimize(block, rules=None), TypeError, "sequence of rules"),
        (lambda: optimize(block, network_flags=["fast"]), ValueError, "fs_b_yx_fsv32_network"),
        (lambda: DEFAULT_RULES.without("fuse"), ValueError, "'fuse-activation'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


several_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("batch",), axis_types=(axis_type,), devices=jax.devices()[:2])


def pipeline(photos, x, w=W):
    y = jax.image.resize(max_pool(photos * 0.5) / 127, x.shape, "linear")
    return block(x, w) + jnp.where(y > 1, y, jnp.zeros_like(y) + SCALE)


@several_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sets_mesh", [False, True])
def test_a_sharded_batch_stays_sharded(axis_type, sets_mesh):
    mesh = mesh_of(axis_type)
    args = jax.device_put((integers(2, 8, 8, 3, dtype="uint8"), X), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        report = check(pipeline, *args)
        compiled = jax.jit(optimize(pipeline)).lower(*args).compile()
        assert_close(optimize(pipeline)(*args), compiled(*args))
    assert {"replace-image-resize", "fold-batch-norm", "move-dequantize"} <= set(applied(report))
    assert compiled(*args).sharding.is_equivalent_to(args[1].sharding, 4)
    assert "all-gather" not in compiled.as_text()
    assert "several devices" in str(report) and "generated kernel" not in str(report)


@several_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(axis_type, check_vma):
    mesh = mesh_of(axis_type)
    args = jax.device_put((integers(2, 8, 8, 3, dtype="uint8"), X), NamedSharding(mesh, P("batch")))

    def mapped(body):
        return jax.shard_map(
            body, mesh=mesh, in_specs=(P("batch"), P("batch"), P()), out_specs=P("batch"), check_vma=check_vma
        )

    def body(photos, x, w):
        return pipeline(photos, x, w) * jax.lax.pmean(x.mean(), "batch") + block(x)

    with jax.set_mesh(mesh):
        report = check(mapped(body), *args, W)
        assert_close(gradient(mapped(optimize(body)), *args, W), gradient(mapped(body), *args, W))
    assert {"replace-image-resize", "fold-batch-norm", "move-dequantize"} <= set(applied(report))
    assert "several devices" not in str(report)
