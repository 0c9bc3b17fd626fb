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
from jaxops.layers.geometry import Slide, as_operand
from jaxops.layers.kernels.kernel import layer_kernel
from jaxops.layers.weights import WinogradBlocks
from layouts import Layout
from layouts.definition import real_lanes, to_logical, to_physical
from tests.jaxops.layers import problems
from tests.jaxops.layers.problems import (
    IN_3D,
    SAME_3X3,
    as_op,
    filter_shape,
    guarded,
    has_inputs,
    kernel_in_small_boxes,
    make_problem,
    packed,
)

VECTOR_LAYOUTS = [
    "byxf",
    "b_fs_yx_fsv16",
    "b_fs_yx_fsv8",
    "b_fs_yx_fsv4",
    "fs_b_yx_fsv32",
    "bs_fs_yx_bsv16_fsv16",
]
POST_OPS = [lambda y, other: jnp.maximum(y + other, 0), lambda y, other: jax.nn.silu(y) * other]
KINDS = [["dense", "dense", "matmul"], ["grouped"], ["depthwise"], ["max", "min", "sum"]]
each_target = pytest.mark.parametrize("target", host_targets().values(), ids=list(host_targets()))


def make_layer(kind, shape, features, slides, source="b_fs_yx_fsv16", target=None, dtype="float32", **fields):
    return problems.make_layer(kind, shape, features, slides, dtype, source, target or source, **fields)


class Case:
    """A layer with random data, its arguments, and what lax makes of them."""

    def __init__(self, layer, post_op=None, operand_shapes=(), is_gated=False, holes=False):
        rng, self.layer = np.random.default_rng(0), layer
        self.problem = make_problem(layer, post_op, operand_shapes, is_gated)

        def noise(shape):
            return rng.standard_normal(shape).astype(layer.dtype)

        x, weights = noise(layer.shape), noise(filter_shape(layer))
        if holes:
            x.flat[[0, x.size // 2]] = np.nan, np.inf
        gates, operands = list(map(noise, self.problem.load_shapes)), list(map(noise, operand_shapes))
        data = to_physical(x, layer.source)
        if (mask := real_lanes(layer.source, layer.shape)) is not None:
            data = np.where(mask, data, np.asarray(np.nan, x.dtype))
        self.arguments = [
            data,
            *packed(layer, weights),
            *(as_operand(each, layer.source) for each in gates),
            *(as_operand(each, layer.target) for each in operands),
        ]
        with jax.enable_x64(True):
            x, weights, *operands = (each.astype(float) for each in (x, weights, *operands))
            result = self._by_lax(x * gates[0].astype(float) if gates else x, weights)
            self.expected = np.asarray(post_op(result, *operands) if post_op else result)

    def _by_lax(self, x, weights):
        layer = self.layer
        sizes, strides, dilations, *padding = zip(*layer.slides, strict=True)
        start, reducer = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}[
            layer.reduction
        ]
        x = lax.pad(x, start, [(0, 0, 0)] * 2 + [(*pair, 0) for pair in zip(*padding, strict=True)])
        if layer.weights:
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
        tolerance = 5e-6 if layer.dtype == np.float32 else 3e-2
        np.testing.assert_allclose(
            actual, self.expected, rtol=tolerance, atol=3 * tolerance * layer.terms**0.5
        )

    def check_kernel(self, kernel):
        self.check(guarded(self.problem, kernel)(*self.arguments))

    def check_on(self, target):
        self.check_kernel(layer_kernel(self.problem, target))


@st.composite
def cases(draw, kinds, rank=2):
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
    elif kind not in ("dense", "matmul"):
        groups, features = channels if kind == "depthwise" else 1, channels
    slides = one_of(tuple(slide() for _ in range(rank)), (Slide(),) * rank, SAME_3X3[:1] * rank)
    space = one_of(1, 2, 6), one_of(1, 4, 9, 14, 23), one_of(1, 7, 16, 37)
    names = VECTOR_LAYOUTS if rank == 2 else [IN_3D[each] for each in VECTOR_LAYOUTS[:2]]
    layer = make_layer(
        kind,
        (one_of(1, 2, 3), channels, *space[-rank:]),
        features,
        slides,
        one_of(*names),
        one_of(*names),
        dtype=one_of("float32", "float32", "float32", "bfloat16"),
        groups=groups,
        outputs_last=one_of(False, True),
    )
    assume(0 not in layer.output_shape and has_inputs(layer) and layer.multiply_adds < 1e8)
    if not layer.is_lanewise and one_of(False, False, False, True):
        layer = replace(layer, source=Layout("bfyx" if rank == 2 else "bfzyx"))
    operand_shape = tuple(one_of(1, length) for length in layer.output_shape)
    return Case(layer, one_of(*POST_OPS), (operand_shape,), layer.weights and one_of(False, False, True))


def check_some_kernel(case, target, data):
    if data.draw(st.booleans()):
        case.check_on(target)
    else:
        case.check_kernel(kernel_in_small_boxes(case.problem, target, lambda: data.draw(st.integers(1, 3))))


@each_target
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
@settings(max_examples=12)
@given(data=st.data())
def test_any_geometry(target, kinds, data):
    check_some_kernel(data.draw(cases(kinds)), target, data)


@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
@settings(max_examples=8)
@given(data=st.data())
def test_three_spatial_axes(kinds, data):
    check_some_kernel(data.draw(cases(kinds, rank=3)), host_target(), data)


@settings(max_examples=15)
@given(st.sampled_from([2, 2, 3]), st.data())
def test_the_equation_and_its_definition(rank, data):
    case = data.draw(cases(["dense", "matmul", "grouped", "depthwise", "max", "sum"], rank))
    case.check(as_op(case.problem)(*case.arguments))
    case.check(jax.jit(as_op(case.problem).definition())(*case.arguments))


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
    weights = WinogradBlocks(outputs_last=source == "byxf", tile=tile)
    layer = make_layer("convolution", shape, features, SAME_3X3, source, "byxf", weights=weights)
    Case(layer, holes=holes).check_on(target)


@pytest.mark.parametrize(
    ("kind", "groups"), [("convolution", 1), ("convolution", 8), ("convolution", 32), ("max", 1)]
)
def test_nan_and_infinity_stay_in_their_windows_and_groups(kind, groups):
    layer = make_layer(kind, (1, 32, 9, 11), 32, SAME_3X3, groups=groups)
    Case(layer, holes=True).check_on(host_target())


def test_the_mean_of_a_large_image_is_accurate():
    layer = make_layer("sum", (1, 16, 600, 600), 16, (Slide(600), Slide(600)))
    result = as_op(make_problem(layer))(np.full((1, 1, 600, 600, 16), 0.1, np.float32))
    np.testing.assert_allclose(result, 0.1 * 600**2, rtol=2e-5)


@pytest.mark.parametrize("fields", [{}, {"groups": 32}, {"weights": WinogradBlocks()}])
def test_compiles_for_arm(fields):
    layer = make_layer("convolution", (1, 32, 14, 14), 32, SAME_3X3, **fields)
    kernel = layer_kernel(make_problem(layer), TARGETS["neon"])
    assert "\tfmla\t" in compiler.assembly(kernel.source, kernel.target.machine)
