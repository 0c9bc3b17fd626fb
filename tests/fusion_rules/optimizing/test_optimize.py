"""`optimize` as a transformation: what it accepts and keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.test_util import check_grads

import jaxops
import layouts
from fusion_rules import DEFAULT_RULES, explain, optimize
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
    resized,
)
from tests.fusion_rules.programs import SCALE, W, X, block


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


def test_arrays_of_other_libraries_are_traced():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return np.asarray(X)

    for x in (Tensor(), np.asarray(X).astype(">f4")):
        assert applied(explain(block, x)) == applied(explain(block, X))
        assert_close(optimize(block)(x), block(X))


def test_as_a_decorator():
    class Model:
        @optimize
        def first(self, x):
            """Its docstring."""
            return block(x)

        @optimize(rules=DEFAULT_RULES.without("Fuse-Scale"))
        def second(self, x):
            return block(x)

    assert (Model.first.__name__, Model.first.__doc__) == ("first", "Its docstring.")
    assert_close(Model().first(X), Model().second(X))
    assert "fuse-scale" in applied(explain(Model().first, X))
    assert "fuse-scale" not in applied(explain(Model().second, X))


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
        if eqn.primitive.name in ("fused", "conv_general_dilated")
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


def test_each_function_that_runs_unoptimized_warns_once(caplog):
    for fn in (optimize(lambda x: x[x > 0]), optimize(lambda x: x[x < 0])):
        fn(SCALE), fn(SCALE)
    assert caplog.text.count("ran unoptimized") == 2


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


@pytest.mark.parametrize("anchor", [resized, functools.partial(conv, w=floats(3, 3, 32, 32))])
def test_grad_around_vmap_reaches_a_custom_vjp(anchor):
    halved = jax.custom_vjp(jnp.tanh)
    halved.defvjp(lambda x: (jnp.tanh(x), None), lambda _, cotangent: (cotangent / 2,))

    def fn(x):
        return halved(anchor(x))

    x = floats(2, 1, 16, 16, 32)
    assert_close(gradient(jax.vmap(optimize(fn)), x), gradient(jax.vmap(fn), x))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxops.divide(np.float32([0]), np.float32([0])),
        lambda: jaxops.resize(np.float32([np.inf, -np.inf]), 3),
        lambda: layouts.pack(np.full((1, 3, 2, 2), np.nan, "float32"), "b_fs_yx_fsv16", "bfyx"),
        lambda: optimize(lambda x: jnp.log(resized(x) - 99))(X),
    ],
)
def test_debug_nans_finds_a_nan_in_an_eager_call(call):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        call()
