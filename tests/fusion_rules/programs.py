"""A small program with something to fold and to fuse, alone and inside each kind of nested program."""

import jax
import jax.numpy as jnp

import jaxops
from tests.fusion_rules.checks import (
    conv,
    floats,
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
