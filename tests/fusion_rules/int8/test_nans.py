"""NaN comes out where the float function has it, and everything else keeps its int8 value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion_rules import to_int8
from tests.fusion_rules.int8 import networks
from tests.fusion_rules.int8.networks import batches, conv, images, noise, precisions, relative_error

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")

FIRST, SECOND = noise(32, 32) / 6, noise(32, 16) / 6


def spoiled(x, index, value=np.nan):
    x = x.copy()
    x[index] = value
    return x


def leaky(x):
    y = conv(x, 16, stride=2)
    return conv(jax.nn.elu(conv(jnp.where(y > 0, y, y / 8), 16, groups=16)), 16, 1)


def channels_first(x):
    return conv(conv(x.transpose(0, 3, 1, 2), 16, order="NCHW"), 16, order="NCHW")


@pytest.mark.parametrize(
    "fn", [networks.residual, networks.inverted, networks.excited, networks.u_net, leaky, channels_first]
)
def test_a_nan_reaches_what_it_reaches_in_float(fn):
    fast, x = to_int8(fn, batches()), images(2)
    bad = spoiled(x, (1, 2, 3, 0))
    with jax.disable_jit():  # XLA can lose a NaN in a fused max.
        expected = np.where(np.isnan(fn(bad)), np.nan, 0)
    np.testing.assert_array_equal(fast(bad), expected + fast(x))
    assert np.isnan(expected[1]).any() and not np.isnan(expected[0]).any()


def mlp(x):
    return jax.nn.relu(x @ FIRST) @ SECOND


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap, lambda f: jax.vmap(f, 1, 1)])
def test_only_the_row_with_the_fault_changes(value, wrap):
    fast, x = wrap(to_int8(mlp, [noise(8, 4, 32)])), noise(3, 5, 32)
    np.testing.assert_array_equal(fast(spoiled(x, (1, 2, 7), value)), spoiled(np.array(fast(x)), (1, 2)))


@pytest.mark.parametrize("inside", [jnp.log, jnp.sqrt, lambda y: y / jax.nn.relu(y)])
def test_a_nan_that_arises_between_layers(inside):
    def fn(x):
        return (x[:, 1:2] * inside(8 + x @ abs(FIRST))) @ SECOND

    fast, x = to_int8(fn, [noise(64, 32)]), noise(4, 32) / 2
    bad = spoiled(x, 2, -3)
    assert precisions(fast, x) == ["int8"] * 2 and np.isnan(fn(bad)[2]).all()
    np.testing.assert_array_equal(fast(bad), spoiled(np.array(fast(x)), 2))


@pytest.mark.parametrize(
    "ending", [jnp.nan_to_num, jnp.isnan, lambda y: y.argmax(-1), lambda y: jnp.where(y > 0, y, 0)]
)
def test_the_function_can_still_handle_a_nan_itself(ending):
    def fn(x):
        return ending(mlp(x))

    fast, bad = to_int8(fn, [noise(64, 32)]), spoiled(noise(4, 32), (1, 0))
    assert precisions(fast, bad) == ["int8"] * 2
    np.testing.assert_array_equal(fast(bad)[1], fn(bad)[1])


def test_an_infinity_that_a_pool_drops_does_no_harm():
    def fn(x):
        is_kept = np.arange(16)[:, None] % 2 == 0
        return conv(networks.max_pool(jnp.where(is_kept, conv(x, 16), -np.inf)), 16)

    assert 1e-4 < relative_error(to_int8(fn, batches())(images()), fn(images())) < 0.05


def test_bytes_need_no_check():
    def fn(x):
        return mlp(x / 255)

    x = np.random.default_rng(0).integers(0, 256, (64, 32), np.uint8)
    assert "stablehlo.case" not in jax.jit(to_int8(fn, [x])).lower(x).as_text()


@pytest.mark.parametrize("max_error", [0, 100])
def test_folding_overflows_no_float16_layer(max_error):
    def fn(x):
        return jax.nn.sigmoid((x @ np.ones((64, 32), np.float16) - 700) * 100)

    x = np.random.default_rng(0).uniform(10, 12, (64, 64)).astype(np.float16)
    actual = to_int8(fn, [x], max_error=max_error)(x)
    assert np.isfinite(actual).all() and relative_error(actual, fn(x)) < 0.5


def test_a_layer_that_stays_in_float_keeps_its_exact_sums():
    def fn(x):
        ones = np.ones((7, 7, 1, 1), np.float32)
        return (
            jax.lax.conv_general_dilated(x, ones, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")) / 49
        )

    x = np.ones((1, 32, 32, 1), np.float32)
    np.testing.assert_array_equal(to_int8(fn, [x])(x), jax.jit(fn)(x))
