"""Seeded random programs of every shape must agree with their unoptimized selves, gradients included.

Ops that jump, such as quantize, can land one step away after a reassociation, so a few elements may differ.
`test_random_values` is the strict test of single elements.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import layouts
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import conv, gradient

PROGRAMS = int(os.getenv("JAXOPS_RANDOM_PROGRAMS", "16"))
LAYOUTS = ["b_fs_yx_fsv4", "b_fs_yx_fsv16", "fs_b_yx_fsv32", "bs_fs_yx_bsv16_fsv16", "yxfb"]


class Program:
    """Draws its ops while it is traced, from a generator that restarts at each call. All data is NHWC."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, x, q):
        self.rng = np.random.default_rng(self.seed)
        self.values, self.q = [x], q
        for _ in range(self.rng.integers(3, 10)):
            x = self.step(x if self.rng.random() < 0.85 else self.pick(self.values))
            self.values.append(x)
        return x, [value for value in self.values[1:-1] if self.rng.random() < 0.15]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, x, *, positive=False):
        """A scalar, or one number per channel, row or element."""
        shape = self.pick([(), (), x.shape[3:], (1, 1, 1, x.shape[3]), (x.shape[1], 1, 1), x.shape])
        choices = [0.5, 1.5, 0.75, 2] if positive or self.rng.random() < 0.6 else [-1, 0.25, -0.5, 0]
        constant = np.asarray(self.rng.choice(choices, shape), x.dtype)
        return jnp.broadcast_to(constant, x.shape) if self.rng.random() < 0.15 else constant

    def step(self, x):
        ops = [self.resize] * 3 + [self.affine] * 3 + [self.activation, self.rearrange] * 2
        ops += [self.layer, self.dequantize] * 2 + [self.residual, self.blocked, self.nested, self.cast]
        return self.pick(ops)(x)

    def resize(self, x):
        size = tuple(self.rng.integers(1, 10, 2).tolist())
        mode = self.pick(["nearest", "nearest", "linear", "cubic"])
        pads = (0, self.pick([0, 1]), 0, 0)
        return self.pick(
            [
                lambda: jaxops.resize(
                    x, size, axes=(1, 2), mode=mode, align_corners=self.pick([False, True])
                ),
                lambda: jaxops.interpolate(x, mode=mode, sizes=size, axes=(1, 2), pads_begin=pads),
                lambda: jax.image.resize(x, (x.shape[0], *size, x.shape[3]), mode),
                lambda: jax.vmap(lambda one: jax.nn.relu(jax.image.resize(one, (*size, x.shape[3]), mode)))(
                    x
                ),
            ]
        )()

    def affine(self, x):
        if self.rng.random() < 0.2:
            return x / self.constant(x, positive=True)
        function = self.pick([jnp.add, jnp.subtract, jnp.multiply, jaxops.add, jaxops.multiply])
        return function(*(x, self.constant(x))[:: self.pick([1, 1, -1])])

    def activation(self, x):
        functions = [
            jax.nn.relu,
            jax.nn.relu6,
            jax.nn.gelu,
            jax.nn.silu,
            jax.nn.leaky_relu,
            jnp.tanh,
            jnp.negative,
        ]
        functions += [
            lambda x: jnp.clip(x, -0.7, 1.1),
            lambda x: jnp.minimum(jnp.maximum(x, 0), 6),
            lambda x: jnp.where(x > 0, x, x * self.constant(x)),
            lambda x: jaxops.activation(x, self.pick(["relu", "hard_swish", "elu"])),
            jax.lax.stop_gradient,
        ]
        return self.pick(functions)(x)

    def rearrange(self, x):
        axis, window = int(self.rng.integers(4)), (1, 2, 3, 1)
        pads = [self.pick([(0, 0), (0, 0), (1, 2)]) if each else (0, 0) for each in range(4)]
        return self.pick(
            [
                lambda: x.transpose(self.rng.permutation(4)),
                lambda: x.reshape(self.rng.permutation(x.shape)),
                lambda: x[:, None].squeeze(1),
                lambda: jnp.flip(x, axis),
                lambda: jnp.array_split(x, min(2, x.shape[axis]), axis)[-1],
                lambda: jnp.take(x, np.array([0, x.shape[axis] - 1, 0]), axis, mode="clip"),
                lambda: jnp.concatenate([x, self.dequantize(x)], axis),
                lambda: jnp.pad(x, pads, self.pick(["constant", "edge", "symmetric"])),
                lambda: jnp.pad(x, pads, constant_values=2),
                lambda: x.max(axis, keepdims=True),
                lambda: jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "SAME"),
                lambda: jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, "SAME") / 4,
            ]
        )()

    def layer(self, x):
        channels = x.shape[3]
        groups, size = self.pick([1, channels]), self.pick([1, 3])
        w = np.asarray(
            self.rng.normal(size=(size, size, channels // groups, groups * self.pick([1, 2]))) / 3, x.dtype
        )
        if self.rng.random() < 0.3:
            y = x @ np.asarray(self.rng.normal(size=(channels, 3)), x.dtype)
        else:
            y = conv(jnp.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)]), w, feature_group_count=groups)
        return self.affine(self.affine(y))

    def dequantize(self, x):
        scale = self.pick([0.0317, np.linspace(0.021, 0.043, x.shape[3], dtype="float32")])
        zero_point, dtype = self.pick([(0, "int8"), (0, "int8"), (3.3, "int8"), (128, "uint8"), (0, "int16")])
        params = QParams(scale, zero_point, dtype, 3)
        if x.shape == self.q.shape and self.rng.random() < 0.5:
            return jaxops.dequantize(QTensor(self.q, QParams(scale, 100, "uint8", 3)), x.dtype)
        return self.pick(
            [
                lambda: jaxops.dequantize(jaxops.quantize(x, params), x.dtype),
                lambda: ((jaxops.quantize(x, params).values.astype("float32") - zero_point) * -scale).astype(
                    x.dtype
                ),
                lambda: jaxops.fake_quantize(x, -1.03, 2.01, self.pick([0.0, -1.03]), 60 * scale),
            ]
        )()

    def residual(self, x):
        other = self.pick([value for value in [x, *self.values] if value.shape == x.shape])
        return self.pick([jnp.add, jnp.multiply, jaxops.subtract])(x, other.astype(x.dtype))

    def blocked(self, x):
        y = layouts.reorder(layouts.pack(x, self.pick(LAYOUTS), "NHWC"), self.pick(LAYOUTS))
        if self.rng.random() < 0.4:
            y = jaxops.dequantize(jaxops.quantize(y, QParams(0.0317, 2)), x.dtype)
        if self.rng.random() < 0.7:
            y = jaxops.resize(y, (5, 4), mode=self.pick(["nearest", "linear"]))
            y = jaxops.activation(jaxops.add(y, np.arange(x.shape[3], dtype=x.dtype)[:, None, None]), "tanh")
        return layouts.unpack(y)

    def nested(self, x):
        seed = self.rng.integers(2**31)

        def body(x):
            y = Program(seed)
            y.rng, y.values, y.q = np.random.default_rng(seed), [x], self.q
            return y.step(y.step(x))

        return self.pick(
            [
                lambda: jax.jit(body)(x),
                lambda: jax.checkpoint(body)(x),
                lambda: jax.lax.map(body, x[None])[0],
                lambda: jax.lax.cond(self.q.max() > 0, body, lambda x: -body(x), x),
            ]
        )()

    def cast(self, x):
        return x.astype("float32")


def share_that_differs(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = np.float64(actual), np.float64(expected)
    return np.mean(~(abs(actual - expected) <= tolerance * max(1, abs(expected).max())))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed):
    rng = np.random.default_rng([seed, 1])
    shape = (rng.integers(1, 4), *rng.integers(3, 8, 2), rng.choice([1, 3, 5, 17]))
    dtype = rng.choice(["float32"] * 6 + ["float16", "bfloat16"])
    args = jnp.asarray(rng.normal(size=shape), dtype), jnp.asarray(rng.integers(0, 256, shape), "uint8")
    program = Program(seed)
    with jaxops.backend("xla"):
        values, gradients = jax.jit(program)(*args), gradient(program, *args)
    for backend in ("auto", "xla"):
        with jaxops.backend(backend):
            report = explain(program, *args)
            assert not {"traces", "same-type"} & {each.guard for each in report.decisions}, report
            pairs = [(jax.jit(optimize(program))(*args), values)]
            # In 16 bits, values tie so often that the gradient of a maximum depends on each rounding.
            if dtype == "float32" and backend == "auto":
                pairs.append((gradient(optimize(program), *args), gradients))
        for actual, expected in zip(*map(jax.tree.leaves, zip(*pairs, strict=True)), strict=True):
            assert share_that_differs(actual, expected, 1e-4 if dtype == "float32" else 6e-2) <= 0.01, report


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_explain_lists_the_kernels_that_are_lowered(seed):
    """On arrays large enough for every kind of kernel. The rerun for a NaN is a second program."""
    shape = (2, 32, 33, [3, 20][seed % 2])
    args = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct(shape, "uint8")
    assert_explained_as_lowered(optimize(Program(seed), rules=DEFAULT_RULES.without("keep-nan")), *args)


@pytest.mark.parametrize("count", [1, 52])
def test_explain_lists_independent_quantizes(count):
    def fn(x):
        return [jaxops.quantize(x, QParams(1.0 + each)) for each in range(count)]

    assert_explained_as_lowered(optimize(fn), jax.ShapeDtypeStruct((2, 20, 32, 33), "float32"))


def assert_explained_as_lowered(fast, *args):
    lowered = jax.jit(fast).lower(*args).compiler_ir("hlo").as_hlo_text()
    report = explain(fast, *args)
    kernels = sum(op.runs_as.startswith("a generated kernel") for op in report.ops)
    assert kernels == lowered.count('custom_call_target="jaxops'), report
