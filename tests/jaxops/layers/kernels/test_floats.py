"""Every anchor on seeded random geometries, between guard pages, against lax in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from jaxops.codegen import compiler
from jaxops.codegen.targets import TARGETS, host_target, host_targets
from jaxops.core.post_ops import PostOps
from jaxops.layers.definition import as_operand, compute
from jaxops.layers.kernels.kernel import as_one_row, layer_kernel, write_kernel
from jaxops.layers.kernels.plan import best_plan
from jaxops.layers.layer import Layer, Slide
from jaxops.layers.primitive import apply_layer
from jaxops.layers.weights import pack_weights
from layouts import Layout
from layouts.definition import real_lanes, to_logical, to_physical
from tests.jaxops.resizing.kernels.problems import post_ops_of
from tests.jaxops.runtime.guarded import run_guarded

VECTOR_LAYOUTS = [
    "byxf",
    "b_fs_yx_fsv16",
    "b_fs_yx_fsv8",
    "b_fs_yx_fsv4",
    "fs_b_yx_fsv32",
    "bs_fs_yx_bsv16_fsv16",
]
POST_OPS = [lambda y, other: jnp.maximum(y + other, 0), lambda y, other: jax.nn.silu(y) * other]
SAME_3X3 = (Slide(3, 1, 1, 1, 1),) * 2
each_target = pytest.mark.parametrize("target", host_targets().values(), ids=list(host_targets()))


def make_layer(kind, shape, features, slides, source="b_fs_yx_fsv16", target=None, dtype="float32", **fields):
    dtype = jnp.dtype(dtype)
    layouts = Layout(source), Layout(target or source)
    return Layer(kind, shape, features, slides, dtype, PostOps((dtype,)), *layouts, **fields)


class Case:
    """A layer with random data, its arguments, and what lax makes of them."""

    def __init__(self, layer, post_op=None, holes=False):
        rng, self.layer = np.random.default_rng(0), layer

        def noise(*shape):
            return rng.standard_normal(shape).astype(layer.input_dtype)

        x, scale = noise(*layer.shape), noise(*layer.shape[:2])
        if holes:
            x.flat[[0, x.size // 2]] = np.nan, np.inf
        weights = noise(layer.features, layer.terms // layer.taps, *(each.size for each in layer.slides))
        operands = [noise(*shape) for shape in layer.operand_shapes]
        data = to_physical(x, layer.source)
        if (mask := real_lanes(layer.source, layer.shape)) is not None:
            data = np.where(mask, data, np.asarray(np.nan, x.dtype))
        ordered = weights if layer.weights_order == "OIHW" else weights.transpose(2, 3, 1, 0)
        self.arguments = [
            data,
            *(pack_weights(layer, ordered) if layer.kind == "convolution" else ()),
            *[scale] * layer.is_scaled,
            *(as_operand(each, layer.target) for each in operands),
        ]
        with jax.enable_x64(True):
            x, scale, weights, *operands = (each.astype(float) for each in (x, scale, weights, *operands))
            result = self._by_lax(x * scale[..., None, None] if layer.is_scaled else x, weights)
            self.expected = np.asarray(post_op(result, *operands) if post_op else result)

    def _by_lax(self, x, weights):
        layer = self.layer
        sizes, strides, dilations, *padding = zip(*layer.slides, strict=True)
        start, reducer = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min)}.get(layer.kind, (0.0, lax.add))
        x = lax.pad(x, start, [(0, 0, 0)] * 2 + [(*pair, 0) for pair in zip(*padding, strict=True)])
        if layer.kind == "convolution":
            # XLA's own grouped convolution spreads a NaN to other groups.
            pairs = zip(
                np.split(np.asarray(x), layer.groups, 1), np.split(weights, layer.groups), strict=True
            )
            return np.hstack(
                [lax.conv_general_dilated(*pair, strides, "VALID", None, dilations) for pair in pairs]
            )
        return lax.reduce_window(
            x, start, reducer, (1, 1, *sizes), (1, 1, *strides), "VALID", None, (1, 1, *dilations)
        )

    def check(self, physical):
        layer = self.layer
        actual = np.asarray(to_logical(physical, layer.target, layer.output_shape), float)
        tolerance = 5e-6 if layer.input_dtype == np.float32 else 3e-2
        np.testing.assert_allclose(
            actual, self.expected, rtol=tolerance, atol=3 * tolerance * layer.terms**0.5
        )

    def check_kernel(self, kernel):
        layer = self.layer
        shape, real = (
            layer.target.physical_shape(layer.output_shape),
            real_lanes(layer.target, layer.output_shape),
        )
        self.check(run_guarded(kernel, shape, layer.post_ops.dtype, *self.arguments, defined=real))


@st.composite
def cases(draw, kinds):
    def one_of(*options):
        return draw(st.sampled_from(options))

    def slide():
        return Slide(
            one_of(1, 1, 2, 3, 3, 5, 7, 13),
            one_of(1, 1, 2, 3),
            one_of(1, 1, 2),
            one_of(0, 0, 1, 3, -1),
            one_of(0, 1, 4, -1),
        )

    kind, channels = one_of(*kinds), one_of(1, 3, 8, 16, 24, 33, 64)
    groups, features = 1, one_of(1, 5, 16, 24, 48, 70)
    if kind == "grouped":
        groups = one_of(2, 3, 8)
        channels, features = groups * one_of(1, 2, 4, 16), groups * one_of(2, 3, 4, 16, 32)
    elif kind != "dense":
        groups, features = channels if kind == "depthwise" else 1, channels
    slides = one_of((slide(), slide()), (Slide(), Slide()), SAME_3X3)
    shape = (one_of(1, 2, 3), channels, one_of(1, 4, 9, 14, 23), one_of(1, 7, 16, 37))
    layer = make_layer(
        kind if kind in ("max", "min", "sum") else "convolution",
        shape,
        features,
        slides,
        target=one_of(*VECTOR_LAYOUTS),
        dtype=one_of("float32", "float32", "float32", "bfloat16"),
        groups=groups,
        weights_order=one_of("OIHW", "HWIO"),
    )
    sources = VECTOR_LAYOUTS if layer.is_lanewise else ["bfyx", *VECTOR_LAYOUTS]
    assume(
        0 not in layer.output_shape
        and all(
            n + s.before + s.after > 0 and n + min(s[3:]) > 0 for n, s in zip(shape[2:], slides, strict=True)
        )
    )
    post_op = one_of(*POST_OPS)
    layer = replace(
        layer,
        source=Layout(one_of(*sources)),
        is_scaled=layer.kind == "convolution" and one_of(False, False, True),
        post_ops=post_ops_of(post_op, layer.input_dtype, layer.input_dtype),
        operand_shapes=(tuple(one_of(1, length) for length in layer.output_shape),),
    )
    return Case(layer, post_op)


@each_target
@pytest.mark.parametrize(
    "kinds", [["dense"], ["grouped"], ["depthwise"], ["max", "min", "sum"]], ids="-".join
)
@settings(max_examples=12)
@given(data=st.data())
def test_any_geometry(target, kinds, data):
    case = data.draw(cases(kinds))
    plan = best_plan(as_one_row(case.layer), target)
    lengths = zip(plan.layer.output_shape[2:], plan.pixels, strict=True)
    box = tuple(min(length, step * data.draw(st.integers(1, 3))) for length, step in lengths)
    case.check_kernel(write_kernel(data.draw(st.sampled_from([plan, replace(plan, box=box)]))))


@settings(max_examples=15)
@given(cases(["dense", "grouped", "depthwise", "max", "sum"]))
def test_the_equation_and_its_definition(case):
    case.check(apply_layer(case.layer, *case.arguments))
    case.check(jax.jit(compute, static_argnums=0)(case.layer, *case.arguments))


@each_target
@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(
    ("shape", "features", "source", "holes"),
    [
        ((2, 32, 13, 30), 40, "b_fs_yx_fsv16", False),
        ((1, 16, 1, 3), 16, "byxf", False),
        ((1, 48, 41, 70), 20, "bfyx", True),
    ],
)
def test_winograd(target, tile, shape, features, source, holes):
    order = "HWIO" if source == "byxf" else "OIHW"
    layer = make_layer(
        "convolution", shape, features, SAME_3X3, source, "byxf", winograd=tile, weights_order=order
    )
    Case(layer, holes=holes).check_kernel(layer_kernel(layer, target))


@pytest.mark.parametrize(
    ("kind", "groups"), [("convolution", 1), ("convolution", 8), ("convolution", 32), ("max", 1)]
)
def test_nan_and_infinity_stay_in_their_windows_and_groups(kind, groups):
    layer = make_layer(kind, (1, 32, 9, 11), 32, SAME_3X3, groups=groups)
    Case(layer, holes=True).check_kernel(layer_kernel(layer, host_target()))


def test_the_mean_of_a_large_image_is_accurate():
    layer = make_layer("sum", (1, 16, 600, 600), 16, (Slide(600), Slide(600)))
    result = apply_layer(layer, np.full((1, 1, 600, 600, 16), 0.1, np.float32))
    np.testing.assert_allclose(result, 0.1 * 600**2, rtol=2e-5)


@pytest.mark.parametrize("fields", [{}, {"groups": 32}, {"winograd": 4}])
def test_compiles_for_arm(fields):
    kernel = layer_kernel(make_layer("convolution", (1, 32, 14, 14), 32, SAME_3X3, **fields), TARGETS["neon"])
    assert "\tfmla\t" in compiler.assembly(kernel.source, kernel.target.machine)
