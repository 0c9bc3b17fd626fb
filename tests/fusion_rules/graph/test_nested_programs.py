"""The pass inside jit, loops, branches and checkpoints."""

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxops
from fusion_rules import optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    check,
    equations,
    integers,
)
from tests.fusion_rules.programs import BODIES, SCALE, W, X, block


@pytest.mark.parametrize("name", BODIES)
def test_the_pass_enters(name):
    # Both conds read the same weights, which folding would copy.
    may_fold = name != "cond" and jax.config.jax_default_matmul_precision != "highest"
    assert ("fold-batch-norm" in applied(check(BODIES[name], X))) == may_fold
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
