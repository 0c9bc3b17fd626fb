import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxops
from jaxops.core.post_ops import NotElementwise, PostOps
from jaxops.resizing.anchor import Resize
from jaxops.runtime.fused import Fused


def resize(x):
    return jaxops.resize(x, (7, 4), axes=(0, 1))


def post_ops(y, scale, skip):
    return jnp.tanh(y * scale) + skip


def fused(x, *operands, backend):
    (eqn,) = jax.make_jaxpr(resize)(x).eqns
    steps = PostOps.from_jaxpr(jax.make_jaxpr(post_ops)(eqn.outvars[0].aval, *operands))
    return Fused(Resize(eqn.params["resampling"]), steps, backend=backend)(x, *operands)


@pytest.fixture
def args(rng):
    return [jnp.asarray(rng.normal(size=shape), "float32") for shape in ((5, 6, 3), (3,), (7, 4, 3))]


def test_values_and_derivatives(args, backend):
    expected = np.tanh(np.float64(resize(args[0])) * args[1]) + args[2]
    np.testing.assert_allclose(fused(*args, backend=backend), expected, atol=1e-5)
    check_grads(lambda *args: fused(*args, backend=backend), args, order=2, eps=1e-3, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, None), (3, 0, 2), (1, None, 0)])
def test_vmap(args, in_axes, backend):
    args = [
        x if axis is None else jnp.stack([x, -2 * x], axis) for x, axis in zip(args, in_axes, strict=True)
    ]
    actual = jax.vmap(lambda *args: fused(*args, backend=backend), in_axes)(*args)
    expected = jax.vmap(lambda x, *operands: post_ops(resize(x), *operands), in_axes)(*args)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_post_ops_compare_by_content_whatever_the_shape_or_nesting():
    flat = PostOps.from_jaxpr(jax.make_jaxpr(lambda y: jnp.maximum(y, 0.0))(jnp.ones(3)))
    assert flat == PostOps.from_equation(jax.make_jaxpr(jax.nn.relu)(jnp.ones((2, 2))).eqns[0])
    assert flat != PostOps.from_jaxpr(jax.make_jaxpr(lambda y: jnp.maximum(y, -0.0))(jnp.ones(3)))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jax.nn.softmax, "reduce_max is not an elementwise op"),
        (lambda y: jnp.split(y, 2), "exactly one result"),
    ],
)
def test_what_is_not_elementwise_says_why(function, reason):
    with pytest.raises(NotElementwise, match=reason):
        PostOps.from_equation(jax.make_jaxpr(jax.jit(function))(jnp.ones(4)).eqns[0])
