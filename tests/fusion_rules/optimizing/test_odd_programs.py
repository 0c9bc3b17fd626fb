"""Valid programs that sit at the edge of what a rule expects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from fusion_rules import explain, optimize
from jaxops.codegen.post_op_emitter import MAX_STEPS
from tests.fusion_rules.checks import applied, assert_close, check, dequantized, equations, floats, integers

X = floats(2, 6, 7, 3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.resize(x, (5, 7)) * 2,
        lambda x: jax.jit(jax.image.resize, static_argnums=(1, 2))(x, (2, 4, 4, 4), "linear") * 2,
        lambda x: jax.jit(jnp.reshape, static_argnums=1)(x * 2, -1) + 1,
    ],
)
def test_a_jitted_library_function_is_not_taken_for_the_primitive_of_its_name(fn):
    assert_close(jax.jit(optimize(fn))(X), fn(X))
    assert_close(jax.vmap(optimize(fn))(X[None])[0], fn(X))


def slopes(function):
    """It has the name of `function`."""
    return jax.jit(jax.vmap(jax.grad(function)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.jit(functools.partial(jax.lax.mul, 2.0))(x @ floats(6, 3)),
        lambda x: slopes(jax.lax.div)(x, np.full(6, 4, "float32")).max(),
        slopes(jax.nn.leaky_relu),
        lambda x: jax.jit(jnp.split, static_argnums=1)(x, 2)[1],
        lambda x: jax.jit(jnp.reshape, static_argnums=1)(x, 6),
    ],
)
def test_a_name_alone_does_not_say_what_a_call_computes(fn):
    q, optimized = integers(6), optimize(lambda q: fn(dequantized(q)))
    assert_close(optimized(q), fn(dequantized(q)))
    assert_close(jax.vmap(optimized)(q[None])[0], fn(dequantized(q)))


def test_work_on_a_matrix_that_is_an_argument_is_not_counted():
    report = explain(lambda x, w: jax.nn.relu(x @ w.T), jnp.ones((4, 8)), jnp.ones((3, 8)))
    assert (report.ops_before, report.ops_after) == (2, 1)


def test_a_scale_between_resizes_stays_with_the_first():
    def fn(x):
        return functools.reduce(lambda x, n: jaxops.resize(x, 5 + n % 2, axes=1) * 1.5, range(300), x)

    assert set(applied(explain(fn, X))) == {"fuse-scale"}


def test_a_long_step_does_not_take_a_group_past_the_limit():
    def fn(x):
        return functools.reduce(lambda y, _: jax.nn.gelu(y), range(40), jnp.tanh(jaxops.resize(x, 99)))

    (fused,) = equations(fn, floats(50), name="fused_resize")
    assert MAX_STEPS - 16 < len(fused.params["op"].post_ops.steps) <= MAX_STEPS


def test_a_divisor_that_arrives_at_run_time_may_be_zero():
    def fn(x, temperature):
        return jnp.tanh((x @ floats(3, 8)) / temperature)

    assert_close(jax.jit(optimize(fn))(X, jnp.float32(0)), fn(X, jnp.float32(0)))


def test_numpy_sizes_among_the_arguments():
    def fn(x, size):
        return jaxops.resize(x, size, axes=(1, 2)) * 2

    assert_close(optimize(fn)(X, np.array([3, 5])), fn(X, np.array([3, 5])))


def test_a_symmetric_fake_quantize_with_255_levels_needs_no_zero_point():
    report = check(lambda x: jax.nn.relu(jaxops.fake_quantize(x, -1.27, 1.27, -1.27, 1.27, levels=255)), X)
    assert "move-dequantize" in applied(report)


def test_a_broadcast_mask_after_a_resize_on_an_explicit_mesh():
    def fn(x):
        return jnp.where(np.eye(4, dtype=bool)[..., None], jaxops.resize(x, (4, 4), axes=(1, 2)), 0)

    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(np.asarray(X), P("batch"))
        assert_close(jax.jit(optimize(fn))(x), jax.jit(fn)(x))
