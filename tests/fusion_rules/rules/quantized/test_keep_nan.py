"""A split `fake_quantize` gives NaN wherever the function as written does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    check,
    conv,
    dequantized,
    equations,
    floats,
    integers,
    max_pool,
    refused,
    resized,
)

X = floats(2, 8, 8, 16)
SPOILED = X.at[1, 2, 3, 4].set(np.nan)
STEPS = np.asarray(dequantized(integers(3, 3, 16, 16), 2**-10))


def fake(x):
    return jaxops.fake_quantize(x, -1.0, 1.55, -1.0, 1.55)


def nearest(x):
    return resized(fake(x), mode="nearest")


def in_shard_map(body):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ["batch"]), jax.P("batch")
    return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)


PROGRAMS = {
    "nearest": nearest,
    "pad, then a second result": lambda x: (jnp.pad(fake(x * 2), 1, "edge"), jnp.asarray(2.0)),
    "loop": lambda x: jax.lax.map(nearest, x[None]),
    "shard_map": in_shard_map(nearest),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_nan_stays_a_nan(name):
    fn = PROGRAMS[name]
    assert {"move-dequantize", "keep-nan"} <= set(applied(check(fn, X)))
    assert_close(jax.jit(optimize(fn))(SPOILED), jax.jit(fn)(SPOILED))
    assert np.isnan(jax.tree.leaves(optimize(fn)(SPOILED))[0]).any()


def test_vmap_still_runs_one_branch():
    batch, mapped = jnp.stack([X, SPOILED]), jax.vmap(optimize(nearest))
    assert_close(jax.jit(mapped)(batch), jax.vmap(nearest)(batch))
    assert equations(mapped, batch, name="cond", rules=[])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")
def test_a_network_checks_only_its_input():
    def fn(x):
        y = fake(jax.nn.gelu(conv(fake(x), STEPS) + 0.1))
        z = jax.nn.silu(conv(y, STEPS)) + y
        return conv(fake(z * jax.nn.hard_sigmoid(z.mean((1, 2), keepdims=True))), STEPS)

    rules = applied(explain(fn, X))
    assert (rules.count("move-dequantize"), rules.count("keep-nan")) == (3, 1)
    np.testing.assert_array_equal(np.isnan(jax.jit(optimize(fn))(SPOILED)), np.isnan(fn(SPOILED)))


@pytest.mark.parametrize(
    ("before", "is_checked"),
    [
        (lambda q: (q / 255 - 0.5).T, False),
        (lambda q: q / (q + 200.0), False),
        (lambda q: q / (q + 3.0), True),
        (lambda q: jnp.log(q * 1.0), True),
        (lambda q: (q.astype("float16") * 1000 * 0).astype("float32"), True),
    ],
)
def test_only_what_is_provably_finite_goes_unchecked(before, is_checked):
    rules = applied(explain(lambda q: max_pool(fake(before(q))), integers(*X.shape)))
    assert "move-dequantize" in rules and ("keep-nan" in rules) == is_checked


def test_no_split_beside_a_collective():
    fn = in_shard_map(lambda x: jax.lax.ppermute(nearest(x), "batch", [(0, 0)]))
    assert ("move-dequantize", "nan-can-be-kept") in refused(explain(fn, X))


def test_the_check_can_be_left_out():
    assert not equations(nearest, X, name="cond", rules=DEFAULT_RULES.without("keep-nan"))


def test_an_infinite_input_range_is_not_split():
    report = check(lambda x: jaxops.fake_quantize(x, -np.inf, 1.0, 0.0, 1.0).T, X)
    assert "move-dequantize" not in applied(report)
