"""Small float networks, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from fusion_rules import explain
from fusion_rules.graph.equations import nested_equations
from tests.fusion_rules.checks import kind_of


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def images(count=4, seed=0, order="NHWC"):
    return noise(count, 16, 16, 3, seed=seed).transpose(["NHWC".index(axis) for axis in order])


def batches(order="NHWC"):
    return (images(seed=seed, order=order) for seed in range(1, 5))


def conv(x, features, window=3, stride=1, groups=1, seed=0, order="NHWC"):
    """With a batch norm."""
    shape = [-1 if axis == "C" else 1 for axis in order]
    weights = noise(window, window, x.shape[order.index("C")] // groups, features, seed=seed)
    weights = (weights / np.sqrt(weights[..., 0].size)).astype(x.dtype)
    y = jax.lax.conv_general_dilated(
        x, weights, (stride,) * 2, "SAME", None, None, (order, "HWIO", order), groups
    )
    mean, scale = (noise(features, seed=seed + n).reshape(shape).astype(x.dtype) for n in (1, 2))
    return (y - mean / 4) * (1 + scale / 4)


def max_pool(x, order="NHWC"):
    window, strides = ([size if axis in "HW" else 1 for axis in order] for size in (3, 2))
    return jax.lax.reduce_window(x, np.asarray(-np.inf, x.dtype), jax.lax.max, window, strides, "SAME")


def classify(x, axes=(1, 2)):
    x = x.mean(axes)
    return x @ noise(x.shape[-1], 20).astype(x.dtype)


def residual(x, order="NHWC"):
    x = max_pool(jax.nn.relu(conv(x, 16, order=order)), order)
    x = jax.nn.relu(x + conv(jax.nn.relu(conv(x, 16, seed=1, order=order)), 16, seed=2, order=order))
    return classify(conv(x, 24, 1, order=order), (order.index("H"), order.index("W")))


def inverted(x):
    x = conv(x, 24, stride=2)
    y = jax.nn.relu6(conv(jax.nn.relu6(conv(x, 40, 1)), 40, 5, groups=40))
    return conv(x + conv(y, 24, 1), 32, groups=2)


def excited(x):
    x = jax.nn.silu(conv(conv(x, 24), 24, groups=24))
    gate = jax.nn.sigmoid(conv(jax.nn.silu(conv(x.mean((1, 2), keepdims=True), 8, 1)), 24, 1))
    return conv(x * gate, 16, 1)


def u_net(x):
    skip = jax.nn.relu(conv(x, 16))
    low = jax.nn.relu(conv(max_pool(skip), 32))
    return conv(jnp.concatenate([jaxops.resize(low, scale=2, axes=(1, 2)), skip], -1), 8)


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, float) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean())


def precisions(fn, *args):
    return [layer.precision for layer in explain(fn, *args).layers]


def all_equations(fn, *args):
    return list(nested_equations(jax.make_jaxpr(fn)(*args).jaxpr))


def fused_layers(fn, *args):
    return [eqn.params["op"] for eqn in all_equations(fn, *args) if kind_of(eqn) == "layer"]


def kernels(fn, *args):
    return [op.anchor for op in fused_layers(fn, *args)]
