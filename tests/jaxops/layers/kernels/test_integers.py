"""8-bit layers on seeded random geometries, between guard pages, against NumPy in int64."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxops.codegen import compiler
from jaxops.codegen.targets import TARGETS, host_target, host_targets
from jaxops.core.casting import saturating_cast
from jaxops.layers.geometry import Slide, as_operand
from jaxops.layers.kernels.kernel import layer_kernel
from jaxops.layers.kernels.problem import Problem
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
from tests.jaxops.resizing.kernels.problems import post_ops_of

LAYOUTS = ["byxf", "b_fs_yx_fsv16", "b_fs_yx_fsv32", "b_fs_yx_fsv8", "b_fs_yx_fsv4", "fs_b_yx_fsv32"]
KINDS = [["dense", "dense", "matmul"], ["grouped"], ["depthwise"], ["max", "min"]]


def without_byte_dots(target):
    return replace(target, machine=target.machine._replace(features=TARGETS[target.name].machine.features))


VARIANTS = {
    each.machine.features: each
    for name, target in host_targets().items()
    for each in (target, without_byte_dots(target))
    if name != "avx512vbmi"
}
each_target = pytest.mark.parametrize("target", VARIANTS.values(), ids=lambda target: target.name)


def make_layer(kind, shape, features, slides, dtype="uint8", **fields):
    return problems.make_layer(kind, shape, features, slides, dtype, **fields)


def by_numpy(layer, x, weights):
    fill = {"sum": 0, "max": -1000, "min": 1000}[layer.reduction]
    margins = [(0, 0)] * 2 + [(9, 9)] * len(layer.slides)
    x = np.pad(x.astype(np.int64) - layer.zero_point, margins, constant_values=fill)
    terms = []
    for tap in itertools.product(*map(range, layer.window)):
        places = (
            9 - each.before + at * each.dilation + np.arange(length) * each.stride
            for at, each, length in zip(tap, layer.slides, layer.output_shape[2:], strict=True)
        )
        term = x[(..., *np.ix_(*places))]
        if layer.weights:
            matrices = weights[(..., *tap)].astype(np.int64).reshape(layer.groups, -1, weights.shape[1])
            grouped = term.reshape(len(x), layer.groups, weights.shape[1], -1)
            term = (matrices @ grouped).reshape(layer.output_shape)
        terms.append(term)
    if layer.weights:
        return sum(terms)
    limits = np.iinfo(layer.dtype)
    return getattr(np, layer.reduction)(terms, axis=0).clip(limits.min, limits.max)


def check(problem, run, extreme=False):
    rng, layer = np.random.default_rng(0), problem.layer

    def noise(dtype, shape):
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max + 1, shape, dtype)
        return np.where(values % 16, limits.max, limits.min).astype(dtype) if extreme else values

    x, weights = noise(layer.dtype, layer.shape), noise(np.int8, filter_shape(layer))
    data, factors = to_physical(x, layer.source), packed(layer, weights)
    if (mask := real_lanes(layer.source, layer.shape)) is not None:
        data = np.where(mask, data, noise(x.dtype, data.shape))
    if problem.loads:
        gate, limits = noise(np.uint8, *problem.load_shapes) / np.float32(128), np.iinfo(x.dtype)
        data, factors = data.astype(np.float32), [*factors, as_operand(gate, layer.source)]
        x = np.rint(x * gate + layer.zero_point).clip(limits.min, limits.max)
    actual = to_logical(np.asarray(run(data, *factors)), layer.target, layer.output_shape)
    np.testing.assert_array_equal(actual, by_numpy(layer, x, weights))


def check_on(target, problem, extreme=False):
    check(problem, guarded(problem, layer_kernel(problem, target)), extreme)


@st.composite
def any_problem(draw, kinds, rank=2):
    def one_of(*options):
        return draw(st.sampled_from(options))

    def slide():
        sizes = one_of(3, 1, 2, 4, 5, 7, 9), one_of(1, 1, 2, 3), one_of(1, 1, 2)
        return Slide(*sizes, one_of(1, 0, 3, -1), one_of(1, 0, 4, -1))

    kind, channels = one_of(*kinds), one_of(24, 1, 2, 3, 4, 7, 16, 33, 64, 100)
    groups, features = 1, one_of(24, 2, 5, 16, 48, 70)
    if kind == "grouped":
        groups = one_of(2, 3, 8)
        channels, features = groups * one_of(4, 8, 16), groups * one_of(2, 3, 16, 32)
    elif kind not in ("dense", "matmul"):
        groups, features = channels if kind == "depthwise" else 1, channels
    slides = one_of(tuple(slide() for _ in range(rank)), (Slide(),) * rank, SAME_3X3[:1] * rank)
    dtype, space = one_of("uint8", "int8"), (one_of(3, 1, 6), one_of(9, 1, 4, 23), one_of(37, 1, 7, 16))
    plain, *names = ["bfyx", *LAYOUTS] if rank == 2 else IN_3D.values()
    source = one_of(*names, *[plain] * 2 * (kind in ("dense", "grouped") and channels > 1))
    layer = make_layer(
        kind,
        (one_of(2, 1), channels, *space[-rank:]),
        features,
        slides,
        dtype,
        source=source,
        target=one_of(*names),
        groups=groups,
        outputs_last=one_of(False, True),
        zero_point=one_of(37, 0, np.iinfo(dtype).min, np.iinfo(dtype).max),
    )
    assume(0 not in layer.output_shape and has_inputs(layer))
    return make_problem(layer, is_gated=layer.weights and source != plain and one_of(False, False, True))


def check_some_kernel(problem, target, data):
    if data.draw(st.booleans()):
        check_on(target, problem)
    else:
        kernel = kernel_in_small_boxes(problem, target, lambda: data.draw(st.integers(1, 3)))
        check(problem, guarded(problem, kernel))


@each_target
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
@settings(max_examples=12)
@given(data=st.data())
def test_any_geometry(target, kinds, data):
    check_some_kernel(data.draw(any_problem(kinds)), target, data)


@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
@settings(max_examples=8)
@given(data=st.data())
def test_three_spatial_axes(kinds, data):
    check_some_kernel(data.draw(any_problem(kinds, rank=3)), host_target(), data)


@each_target
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_wide_sums_of_extreme_values_neither_saturate_nor_round(target, dtype):
    layer = make_layer("convolution", (1, 256, 8, 8), 8, SAME_3X3, dtype)
    check_on(target, make_problem(layer), extreme=True)


@each_target
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_requantizing_rounds_to_even_saturates_and_zeroes_nan(target, dtype):
    def requantize(sums, gain):
        return saturating_cast(sums.astype(np.float32) * gain + np.float32(3), np.dtype(dtype))

    layer = make_layer("convolution", (1, 1, 1, 256), 8, (Slide(), Slide()), "int8")
    problem = Problem(layer, post_ops_of(requantize, "int32", "float32"), ((1, 8, 1, 1),))
    x, gains = np.arange(-128, 128, dtype=np.int8), np.float32([0.5, 0.25, -1.5, 3, 1e30, np.inf, np.nan, 0])
    weights, limits = packed(layer, np.ones((8, 1, 1, 1), np.int8)), np.iinfo(dtype)
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(np.rint(x[:, None] * gains.astype(float) + 3)).clip(limits.min, limits.max)
    np.testing.assert_array_equal(
        guarded(problem, layer_kernel(problem, target))(x, *weights, gains)[0, 0], expected
    )


@each_target
@pytest.mark.parametrize("channels", [1, 17])
def test_one_last_channel_is_stored_as_one_byte(target, channels):
    layer = make_layer("max", (1, channels, 2, 5), channels, SAME_3X3, source="fs_b_yx_fsv32")
    check_on(target, make_problem(layer))


@pytest.mark.parametrize("source", ["byxf", "bfyx"])
@pytest.mark.parametrize("channels", [1, 3, 4, 6])
def test_few_channels_in_plain_layouts(source, channels):
    layer = make_layer("convolution", (2, channels, 5, 37), 16, SAME_3X3, source=source, zero_point=114)
    check(make_problem(layer), as_op(make_problem(layer)))


@pytest.mark.parametrize("platform", ["", "cpu"] if jax.default_backend() == "cpu" else ["cuda"])
@settings(max_examples=12)
@given(any_problem(["dense", "matmul", "grouped", "depthwise", "max"]))
def test_the_definition(platform, problem):
    check(problem, jax.jit(as_op(problem).definition(platform)))


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (TARGETS["neon"].with_byte_dots(), "sdot"),
        (TARGETS["neon"], "saddlp"),
        (TARGETS["avx2"].with_byte_dots(), "vpdpbusd"),
        (TARGETS["avx2"], "vpmaddwd"),
    ],
    ids=["neon-dots", "neon", "avx2-dots", "avx2"],
)
def test_compiles_to_the_processors_own_instruction(target, instruction, groups):
    layer = make_layer("convolution", (1, 32, 14, 14), 32, SAME_3X3, groups=groups)
    kernel = layer_kernel(make_problem(layer), target)
    assert f"\t{instruction}\t" in compiler.assembly(kernel.source, target.machine)
