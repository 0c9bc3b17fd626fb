"""8-bit layers on seeded random geometries, between guard pages, against NumPy in int64."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxops.codegen import compiler
from jaxops.codegen.targets import TARGETS, host_targets
from jaxops.core.casting import saturating_cast
from jaxops.core.post_ops import PostOps
from jaxops.layers.definition import compute
from jaxops.layers.kernels.kernel import as_one_row, layer_kernel, write_kernel
from jaxops.layers.kernels.plan import best_plan
from jaxops.layers.layer import Layer, Slide
from jaxops.layers.primitive import apply_layer
from jaxops.layers.weights import pack_weights
from layouts import Layout
from layouts.definition import real_lanes, to_logical, to_physical
from tests.jaxops.resizing.kernels.problems import post_ops_of
from tests.jaxops.runtime.guarded import run_guarded

LAYOUTS = ["byxf", "b_fs_yx_fsv16", "b_fs_yx_fsv32", "b_fs_yx_fsv8", "b_fs_yx_fsv4", "fs_b_yx_fsv32"]
SAME_3X3 = (Slide(3, 1, 1, 1, 1),) * 2
# Each instruction set with and without its instruction for bytes
VARIANTS = {
    f"{name}{'-dots' * dots}": replace(target, dots_bytes=dots)
    for name, target in host_targets().items()
    for dots in sorted({False, target.dots_bytes})
    if name != "avx512vbmi"
}
each_target = pytest.mark.parametrize("target", VARIANTS.values(), ids=list(VARIANTS))


def make_layer(kind, shape, features, slides, dtype="uint8", source="byxf", target="byxf", **fields):
    sums = PostOps((np.dtype("int32" if kind == "convolution" else dtype),))
    return Layer(
        kind, shape, features, slides, np.dtype(dtype), sums, Layout(source), Layout(target), **fields
    )


def by_numpy(layer, x, weights):
    fill = {"convolution": 0, "max": -1000, "min": 1000}[layer.kind]
    x = np.pad(x.astype(np.int64) - layer.zero_point, [(0, 0), (0, 0), (9, 9), (9, 9)], constant_values=fill)
    terms = []
    for tap in itertools.product(*(range(each.size) for each in layer.slides)):
        rows, columns = (
            9 - each.before + at * each.dilation + np.arange(length) * each.stride
            for at, each, length in zip(tap, layer.slides, layer.output_shape[2:], strict=True)
        )
        term = x[:, :, rows[:, None], columns]
        if layer.kind == "convolution":
            matrices = weights[(..., *tap)].astype(np.int64).reshape(layer.groups, -1, weights.shape[1])
            grouped = term.reshape(len(x), layer.groups, weights.shape[1], -1)
            term = (matrices @ grouped).reshape(layer.output_shape)
        terms.append(term)
    if layer.kind == "convolution":
        return sum(terms)
    limits = np.iinfo(layer.input_dtype)
    return getattr(np, layer.kind)(terms, axis=0).clip(limits.min, limits.max)


def check(layer, run, extreme=False):
    rng = np.random.default_rng(0)

    def noise(dtype, *shape):
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max + 1, shape, dtype)
        return np.where(values % 16, limits.max, limits.min).astype(dtype) if extreme else values

    x = noise(layer.input_dtype, *layer.shape)
    weights = noise(np.int8, layer.features, layer.terms // layer.taps, *(each.size for each in layer.slides))
    data = to_physical(x, layer.source)
    if (mask := real_lanes(layer.source, layer.shape)) is not None:
        data = np.where(mask, data, noise(x.dtype, *data.shape))
    ordered = weights if layer.weights_order == "OIHW" else weights.transpose(2, 3, 1, 0)
    factors = pack_weights(layer, ordered) if layer.kind == "convolution" else []
    if layer.is_scaled:
        scale, limits = noise(np.uint8, *layer.shape[:2]) / np.float32(128), np.iinfo(x.dtype)
        data, factors = data.astype(np.float32), [*factors, scale]
        x = np.rint(x * scale[..., None, None] + layer.zero_point).clip(limits.min, limits.max)
    result = run(data, *factors)
    actual = to_logical(np.asarray(result), layer.target, layer.output_shape)
    np.testing.assert_array_equal(actual, by_numpy(layer, x, weights))


def guarded(layer, kernel):
    shape, real = (
        layer.target.physical_shape(layer.output_shape),
        real_lanes(layer.target, layer.output_shape),
    )
    return lambda *arguments: run_guarded(kernel, shape, layer.post_ops.dtype, *arguments, defined=real)


@st.composite
def layers(draw, kinds):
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
    elif kind != "dense":
        groups, features = channels if kind == "depthwise" else 1, channels
    slides, dtype = one_of((slide(), slide()), (Slide(), Slide()), SAME_3X3), one_of("uint8", "int8")
    shape = (one_of(2, 1), channels, one_of(9, 1, 4, 23), one_of(37, 1, 7, 16))
    is_pool = kind in ("max", "min")
    layer = make_layer(
        kind if is_pool else "convolution",
        shape,
        features,
        slides,
        dtype,
        one_of(*LAYOUTS, *["bfyx"] * 2 * (kind in ("dense", "grouped"))),
        one_of(*LAYOUTS),
        groups=groups,
        weights_order=one_of("OIHW", "HWIO"),
        zero_point=0 if is_pool else one_of(37, 0, np.iinfo(dtype).min, np.iinfo(dtype).max),
    )
    layer = replace(layer, is_scaled=not is_pool and layer.source != "bfyx" and one_of(False, False, True))
    assume(0 not in layer.output_shape)
    assume(all(n + min(s[3:]) > 0 and n + sum(s[3:]) > 0 for n, s in zip(shape[2:], slides, strict=True)))
    return layer


@each_target
@pytest.mark.parametrize("kinds", [["dense"], ["grouped"], ["depthwise"], ["max", "min"]], ids="-".join)
@settings(max_examples=12)
@given(data=st.data())
def test_any_geometry(target, kinds, data):
    layer = data.draw(layers(kinds))
    plan = best_plan(as_one_row(layer), target)
    lengths = zip(plan.layer.output_shape[2:], plan.pixels, strict=True)
    box = tuple(min(length, step * data.draw(st.integers(1, 3))) for length, step in lengths)
    check(layer, guarded(layer, write_kernel(data.draw(st.sampled_from([plan, replace(plan, box=box)])))))


@each_target
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_wide_sums_of_extreme_values_neither_saturate_nor_round(target, dtype):
    layer = make_layer("convolution", (1, 256, 8, 8), 8, SAME_3X3, dtype)
    check(layer, guarded(layer, layer_kernel(layer, target)), extreme=True)


@each_target
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_requantizing_rounds_to_even_saturates_and_zeroes_nan(target, dtype):
    def requantize(sums, gain):
        return saturating_cast(sums.astype(np.float32) * gain + np.float32(3), np.dtype(dtype))

    layer = replace(
        make_layer("convolution", (1, 1, 1, 256), 8, (Slide(), Slide()), "int8"),
        post_ops=post_ops_of(requantize, np.dtype("int32"), np.dtype("float32")),
        operand_shapes=((1, 8, 1, 1),),
    )
    x, gains = np.arange(-128, 128, dtype=np.int8), np.float32([0.5, 0.25, -1.5, 3, 1e30, np.inf, np.nan, 0])
    weights, limits = pack_weights(layer, np.ones((8, 1, 1, 1), np.int8)), np.iinfo(dtype)
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(np.rint(x[:, None] * gains.astype(float) + 3)).clip(limits.min, limits.max)
    np.testing.assert_array_equal(
        guarded(layer, layer_kernel(layer, target))(x, *weights, gains)[0, 0], expected
    )


@each_target
@pytest.mark.parametrize("channels", [1, 17])
def test_one_last_channel_is_stored_as_one_byte(target, channels):
    layer = make_layer("max", (1, channels, 2, 5), channels, SAME_3X3, source="fs_b_yx_fsv32")
    check(layer, guarded(layer, layer_kernel(layer, target)))


@pytest.mark.parametrize("source", ["byxf", "bfyx"])
@pytest.mark.parametrize("channels", [1, 3, 4, 6])
def test_few_channels_in_plain_layouts(source, channels):
    layer = make_layer("convolution", (2, channels, 5, 37), 16, SAME_3X3, source=source, zero_point=114)
    check(layer, lambda *arguments: apply_layer(layer, *arguments))


@pytest.mark.parametrize("sums_in_float64", [False, True] if jax.default_backend() == "cpu" else [True])
@settings(max_examples=12)
@given(layers(["dense", "grouped", "depthwise", "max"]))
def test_the_definition(sums_in_float64, layer):
    check(layer, jax.jit(lambda *arguments: compute(layer, *arguments, sums_in_float64=sums_in_float64)))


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
    kernel = layer_kernel(make_layer("convolution", (1, 32, 14, 14), 32, SAME_3X3, groups=groups), target)
    assert f"\t{instruction}\t" in compiler.assembly(kernel.source, target.machine)
