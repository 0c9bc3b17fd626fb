"""A program holds each of its weights once, and nothing holds them afterwards."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion_rules import DEFAULT_RULES, optimize
from fusion_rules.graph.equations import nested_equations
from tests.fusion_rules.checks import assert_close, conv, floats
from tests.fusion_rules.optimizing.test_reuse import no_compilation

X, W, STEPS = floats(8, 640), floats(640, 640) / 25, 8


def constant_bytes(fn, *args):
    program = jax.make_jaxpr(fn)(*args)
    bodies = [each for eqn in nested_equations(program.jaxpr) for each in jax.tree.leaves(eqn.params)]
    return sum(np.asarray(x).nbytes for each in (program, *bodies) for x in getattr(each, "consts", ()))


UNROLLED = {
    "scaled": lambda x, n: x + 0.01 * (jnp.tanh(x) @ W),
    "transposed": lambda x, n: jnp.tanh(x @ W.T * 0.3 + 1),
    "masked": lambda x, n: jnp.tanh(x @ (W * (W > 0))),
    "other each time": lambda x, n: jnp.tanh(x @ (W * (n + 1))),
    "in a checkpoint": lambda x, n: jax.checkpoint(lambda x: jnp.tanh(x @ W.T))(x),
    "in a loop": lambda x, n: jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ W), x),
    "in a branch": lambda x, n: jax.lax.cond(x.sum() > n, jnp.tanh, lambda x: jnp.tanh(x @ W), x),
}


@pytest.mark.parametrize(
    "rules", [DEFAULT_RULES, DEFAULT_RULES.without("choose-layout")], ids=["kernels", "xla"]
)
@pytest.mark.parametrize("name", UNROLLED)
def test_steps_that_share_weights_share_their_copy(name, rules):
    def fn(x):
        for n in range(STEPS):
            x = UNROLLED[name](x, n)
        return x

    optimized = optimize(fn, rules=rules)
    assert constant_bytes(optimized, X) < 2.1 * W.nbytes
    assert name == "other each time" or abs(jax.jit(optimized)(X) - fn(X)).max() < 1e-3


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")
def test_so_do_layers_that_share_an_operand_or_int8_weights():
    w, plane, steps = floats(1, 1, 32, 32) / 6, floats(1, 64, 64, 32), jnp.rint(W * 500).clip(-127, 127) / 512

    def with_plane(x):
        for _ in range(STEPS):
            x = conv(x, w) + plane
        return x

    def in_int8(x):
        for _ in range(STEPS):
            x = (x.astype("int8") * 0.5) @ steps
        return x

    assert constant_bytes(optimize(with_plane), plane) < 2.1 * plane.nbytes
    assert constant_bytes(optimize(in_int8), X) < steps.nbytes / 2


def test_a_constant_that_grows_is_computed_when_it_is_needed():
    row, w = floats(700), floats(1, 1, 16, 16)

    def fn(x, image):
        return x @ (row[:640, None] * row), conv(image, w) + (row[:, None] * row)[None, :, :, None]

    image = floats(1, 700, 700, 16)
    assert constant_bytes(optimize(fn), X, image) < 20 * row.nbytes
    assert_close(jax.jit(optimize(fn))(X, image), fn(X, image))


def layer(x, w):
    return jnp.tanh(x @ w * 0.5 + 1)


NESTED = {
    "scan": lambda x, w: jax.lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
    "while": lambda x, w: jax.lax.while_loop(
        lambda state: (state[0] < 2) & (layer(state[1], w).max() < 2),
        lambda state: (state[0] + 1, layer(state[1], w)),
        (0, x),
    )[1],
    "cond": lambda x, w: jax.lax.cond(x.sum() < 1e9, lambda x: layer(x, w), lambda x: layer(-x, w.T), x),
    "checkpoint": lambda x, w: jax.checkpoint(lambda x: layer(x, w))(x),
    "scan in a cond": lambda x, w: jax.lax.cond(x.sum() < 1e9, lambda x: NESTED["scan"](x, w), jnp.sin, x),
}


@pytest.mark.parametrize("name", NESTED)
def test_eager_calls_with_new_weights_neither_compile_nor_keep_them(name):
    def call(w):
        return optimize(lambda x: NESTED[name](x, w))(X)

    call(W)
    w = W[::-1] * 2
    with no_compilation():
        result = call(w)
    assert_close(result, NESTED[name](X, w))
    w = weakref.ref(w)
    gc.collect()
    assert w() is None
