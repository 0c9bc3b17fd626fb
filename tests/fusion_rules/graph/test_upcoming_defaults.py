"""JAX's announced defaults record custom derivatives and checkpoints in a new way. No result may change."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxops
from fusion_rules import DEFAULT_RULES, explain, op, optimize, rule, to_int8
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    check,
    conv,
    equations,
    floats,
    gradient,
    resized,
)
from tests.fusion_rules.int8 import networks

FLAGS = [name for name in ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3") if name in jax.config.values]
X, W = floats(2, 12, 12, 16), floats(3, 3, 16, 16) / 12


@contextlib.contextmanager
def flags_on(names):
    before = {name: jax.config.values[name] for name in FLAGS}
    try:
        for name in FLAGS:
            jax.config.update(name, name in names)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


# JAX reads some flags when a function is decorated, so these decorate on each call.


def steep(x):
    """tanh, with a slope of 3."""
    function = jax.custom_jvp(jnp.tanh)
    function.defjvp(lambda primals, tangents: (function(*primals), 3 * tangents[0]))
    return function(x)


def clipped(x):
    """A scale by 2, with a clipped gradient and a static argument."""
    function = jax.custom_vjp(lambda factor, x: factor * x, nondiff_argnums=(0,))
    function.defvjp(lambda factor, x: (factor * x, None), lambda factor, _, g: (jnp.clip(g, -0.5, 0.5),))
    return function(2.0, x)


def hidden_resize(x):
    function = jax.custom_vjp(lambda x: resized(x, (12, 12 * 2)))
    function.defvjp(lambda x: (function(x), None), lambda _, g: (g[:, :, ::2],))
    return function(x)


def checkpointed(x):
    policy = jax.checkpoint_policies.dots_saveable
    return jax.checkpoint(lambda x: jax.nn.relu6(resized(x) * 2), policy=policy)(x)


PROGRAMS = {
    "library": lambda x: jax.nn.softplus(jax.nn.relu6(jax.nn.relu(resized(x)) * 3) - 1),
    "custom rules": lambda x: clipped(steep(resized(x))),
    "under vmap": jax.vmap(lambda x: jax.nn.relu(clipped(steep(resized(x[None]))))),
    "layers": lambda x: clipped(conv(jax.nn.relu(conv(x, W) + 1), W)),
    "ops of jaxops": lambda x: jaxops.fake_quantize(jaxops.prelu(resized(x), 0.1), 0.0, 2.0, 0.0, 2.0, 256),
    "checkpoint": checkpointed,
    "checkpoint name": lambda x: jnp.sin(checkpoint_name(resized(x) * 2, "kept")),
    "checkpointed layers": lambda x: jax.checkpoint(lambda x: steep(conv(conv(x, W) * 2, W)))(x),
    "not entered": lambda x: hidden_resize(x) + 1,
}


def outcome(program, flags):
    with flags_on(flags):
        optimized = optimize(lambda x: program(x))  # a new function, so that no cache has a trace of it
        report = explain(optimized, X)
        arrays = jax.jit(optimized)(X), gradient(optimized, X)
    decisions = [(each.rule, each.guard, each.reason) for each in report.decisions]
    kernels = [each.runs_as for each in report.ops]
    return (decisions, kernels, report.ops_before, report.ops_after), arrays


def assert_flags_change_nothing(program, flags):
    (decisions, arrays), (new_decisions, new_arrays) = outcome(program, []), outcome(program, flags)
    assert new_decisions == decisions
    assert_close(new_arrays, arrays)


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_same_decisions_values_and_derivatives(program):
    assert_flags_change_nothing(program, FLAGS)


@pytest.mark.parametrize("flag", FLAGS)
def test_each_flag_alone(flag):
    assert_flags_change_nothing(lambda x: jax.checkpoint(lambda x: steep(clipped(resized(x))))(x), [flag])


def test_vmap_of_the_optimized_function():
    def fn(x):
        return steep(clipped(checkpointed(x))) + clipped(resized(x))

    expected = jax.vmap(fn)(X[None]), gradient(jax.vmap(fn), X[None])
    with flags_on(FLAGS):
        mapped = jax.vmap(optimize(fn))
        assert_close((jax.jit(mapped)(X[None]), gradient(mapped, X[None])), expected)
        assert len(equations(fn, X, name="remat2")) == 1


def test_a_gradient_program():
    with flags_on(FLAGS):
        report = check(jax.grad(lambda x: (checkpointed(x) ** 2).sum() + steep(resized(x)).sum()), X)
    assert "fuse-activation" in applied(report)


def test_a_user_rule_finds_relu_and_keeps_the_derivatives():
    @rule("relu-as-abs", op("relu", "x"))
    def relu_as_abs(x):
        """relu(x) is (x + |x|) / 2"""
        return (x + abs(x)) / 2

    with flags_on(FLAGS):
        report = check(lambda x: jax.nn.relu(clipped(x.round())), X, rules=[relu_as_abs, *DEFAULT_RULES])
    assert "relu-as-abs" in applied(report)


def test_eager_calls_compile_once(caplog):
    with flags_on(FLAGS):
        optimized = optimize(lambda x: clipped(steep(checkpointed(x))))
        optimized(X)
        with jax.log_compiles():
            optimized(X)
    assert "Compiling" not in caplog.text


def test_to_int8_enters_a_checkpoint():
    def quantized():
        model = to_int8(lambda x: jax.checkpoint(networks.inverted)(x), networks.batches())
        return networks.kernels(model, networks.images()), model(networks.images())

    with flags_on([]):
        kernels, result = quantized()
    with flags_on(FLAGS):
        new_kernels, new_result = quantized()
    assert list(map(repr, new_kernels)) == list(map(repr, kernels))
    assert_close(new_result, result)
