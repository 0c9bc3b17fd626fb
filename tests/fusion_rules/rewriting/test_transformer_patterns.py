"""Norms, softmax and attention, each as one pattern for the spellings of Flax, Equinox and jax.nn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion_rules import constant, either, maybe, op, reduced, rule, through_views
from tests.fusion_rules.checks import applied, check, floats, primitives

eqx, linen, nnx = map(pytest.importorskip, ("equinox", "flax.linen", "flax.nnx"))

X = floats(4, 4, 4)  # With equal lengths, no shape gives a wrong axis away.


def square(x):
    return either(op("square", x), op("integer_pow", x, params={"y": 2}))


def normalized(x, variance):
    inverse = op("rsqrt", op("add", variance, constant("epsilon")))
    return through_views(op("mul", x, maybe("mul", inverse, "scale")))


MEAN = reduced("mean", "x")
CENTRED = op("sub", "x", MEAN)
SPREAD = either(reduced("mean", square(CENTRED)), op("sub", reduced("mean", square("x")), square(MEAN)))
VARIANCE = either(SPREAD, op("_where", True, SPREAD, "nan"))  # as `jnp.var` checks its divisor
LAYER_NORM = normalized(CENTRED, maybe(("max", "clip"), VARIANCE, 0))
RMS_NORM = normalized(maybe("sub", "x", 0), reduced("mean", square("x")))


def softmax_of(x):
    powers = op("exp", op("sub", x, maybe("stop_gradient", maybe("max", reduced("max", x), -np.inf))))
    return through_views(op("div", powers, reduced("sum", powers)))


SCORES = maybe("mul", op("dot_general", "q", "k", node="scoring"), constant("scale"))
ATTENTION = either(
    op("dot_general", softmax_of(SCORES), "v", node="mixing").deriving(lambda: {"side": 0}),
    op("dot_general", "v", softmax_of(SCORES), node="mixing").deriving(lambda: {"side": 1}),
)


@rule("layer-norm", LAYER_NORM, keeps_derivatives=True)
def layer_norm(x, axes, epsilon, scale=1):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + epsilon) * scale


@rule("rms-norm", RMS_NORM, keeps_derivatives=True)
def rms_norm(x, axes, epsilon, scale=1):
    return x / jnp.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * scale


@rule("softmax", softmax_of("x"), keeps_derivatives=True)
def softmax(x, axes):
    return jnp.exp(x - jax.nn.logsumexp(x, axes, keepdims=True))


@rule("attention", ATTENTION, keeps_derivatives=True)
def attention(q, k, v, scoring, mixing, side, axes, scale=1):
    scores = (scoring.rebind(q, k) * scale).reshape(mixing.inputs[side].shape)
    weights = jnp.exp(scores - jax.nn.logsumexp(scores, axes, keepdims=True))
    return mixing.rebind(v, weights) if side else mixing.rebind(weights, v)


RULES = [layer_norm, rms_norm, softmax]


def with_weights(module):
    return jax.tree.map(lambda w: floats(*w.shape, seed=3) if eqx.is_inexact_array(w) else w, module)


def of_linen(module):
    return lambda x: module.apply(with_weights(module.init(jax.random.key(0), X)), x)


def of_nnx(kind):
    structure, state = nnx.split(kind(4, rngs=nnx.Rngs(0)))
    return lambda x: nnx.merge(structure, with_weights(state))(x)


def of_equinox(kind):
    return lambda x: jax.vmap(jax.vmap(with_weights(kind(4))))(x)


SPELLINGS = {
    "layer-norm": {
        "linen": lambda: of_linen(linen.LayerNorm()),
        "linen, two passes": lambda: of_linen(linen.LayerNorm(use_fast_variance=False)),
        "linen, other axes": lambda: of_linen(linen.LayerNorm(reduction_axes=(0, 2), use_scale=False)),
        "nnx": lambda: of_nnx(nnx.LayerNorm),
        "equinox": lambda: of_equinox(eqx.nn.LayerNorm),
        "jax.nn": lambda: lambda x: jax.nn.standardize(x, axis=1),
    },
    "rms-norm": {
        "linen": lambda: of_linen(linen.RMSNorm()),
        "nnx": lambda: of_nnx(nnx.RMSNorm),
        "equinox": lambda: of_equinox(eqx.nn.RMSNorm),
    },
    "softmax": {
        "jax.nn": lambda: jax.nn.softmax,
        "first axis": lambda: lambda x: jax.nn.softmax(x, axis=0),
        "under vmap": lambda: jax.vmap(jax.nn.softmax),
    },
}


@pytest.mark.parametrize(
    ("name", "spelling"), [(name, each) for name in SPELLINGS for each in SPELLINGS[name]]
)
def test_one_pattern_matches_every_spelling(name, spelling):
    fn = SPELLINGS[name][spelling]()
    assert applied(check(fn, X, rules=RULES)) == [name]
    assert "rsqrt" not in primitives(fn, X, rules=RULES)


def test_a_norm_of_16_bit_data_is_replaced_in_the_precision_that_it_had():
    fn = of_linen(linen.LayerNorm())
    assert applied(check(fn, X.astype("bfloat16"), rules=RULES, tolerance=1e-2)) == ["layer-norm"]


def by_hand(x, mean=lambda x: x.mean(-1, keepdims=True), spread=None):
    return (x - mean(x)) * jax.lax.rsqrt((spread or mean)((x - mean(x)) ** 2) + 1e-5)


LOOKALIKES = {
    "rows taken for columns": lambda x: by_hand(x, lambda x: x.mean(-1)[None]),
    "a variance along another axis": lambda x: by_hand(x, spread=lambda x: x.mean(0, keepdims=True)),
    "a transposed mean": lambda x: by_hand(x, lambda x: x.mean(-1).T[..., None]),
    "a transposing broadcast": lambda x: by_hand(
        x, lambda x: jax.lax.broadcast_in_dim(x.mean(-1), (4, 4, 1), (1, 0))
    ),
    "another divisor": lambda x: by_hand(x, lambda x: x.sum(-1, keepdims=True) / 3),
    "a rounded mean": lambda x: by_hand(
        x, lambda x: x.mean(-1, keepdims=True).astype("float16").astype("float32")
    ),
    "the mean of other data": lambda x: by_hand(x, lambda x: x.swapaxes(0, 1).mean(-1, keepdims=True)),
    "a sum along another axis": lambda x: (
        (e := jnp.exp(x - x.max(0, keepdims=True))) / e.sum(1, keepdims=True)
    ),
}


def test_a_norm_by_hand_matches():
    assert applied(check(by_hand, X, rules=RULES)) == ["layer-norm"]


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_means_something_else_does_not_match(name):
    assert "layer-norm" not in (names := applied(check(LOOKALIKES[name], X, rules=RULES)))
    assert "softmax" not in names


def equinox_attention(x):
    return jax.vmap(lambda x: eqx.nn.MultiheadAttention(2, 4, key=jax.random.key(0))(x, x, x))(x)


ATTENTIONS = {
    "jax.nn": lambda x: jax.nn.dot_product_attention(x, jnp.sin(x), jnp.cos(x)),
    "linen": of_linen(linen.MultiHeadDotProductAttention(2)),
    "nnx": lambda x: nnx.dot_product_attention(x, jnp.sin(x), jnp.cos(x)),
    "equinox": equinox_attention,
    "by hand": lambda x: jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x, jnp.sin(x)) * 0.5) @ x,
}


@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_one_pattern_matches_every_attention(spelling):
    assert applied(check(ATTENTIONS[spelling], X, rules=[attention])) == ["attention"]
