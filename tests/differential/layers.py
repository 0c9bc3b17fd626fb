"""Convolutions, matrix products and pools, deeper and wider than the quick tests make them."""

import math
from dataclasses import replace

import jax
import numpy as np

from jaxops.codegen.targets import host_target
from jaxops.layers.geometry import Slide, as_operand
from jaxops.layers.kernels.kernel import layer_kernel
from jaxops.layers.kernels.problem import Problem
from jaxops.layers.weights import WinogradBlocks
from layouts import Layout
from layouts.definition import to_logical, to_physical
from tests.differential.chains import ExactChain
from tests.jaxops.layers.kernels import test_floats as floats
from tests.jaxops.layers.kernels import test_integers as integers
from tests.jaxops.layers.problems import (
    IN_3D,
    SAME_3X3,
    as_op,
    filter_shape,
    guarded,
    has_inputs,
    kernel_in_small_boxes,
    make_layer,
    make_problem,
    packed,
)

_MAX_MULTIPLY_ADDS = 1e8


def _slide(draw):
    sizes = draw.one_of(1, 2, 3, 3, 4, 5, 7, 11), draw.one_of(1, 1, 2, 3, 4), draw.one_of(1, 1, 1, 2, 3)
    return Slide(*sizes, *(draw.one_of(0, 0, 1, 2, 3, 6, -1) for _ in range(2)))


def _any_layer(draw, dtype, pools, word, names):
    """A grouped layer has a multiple of `word` channels in each group."""
    while True:
        kind = draw.one_of("dense", "dense", "matmul", "grouped", "depthwise", draw.one_of(*pools))
        shape = (draw.one_of(1, 1, 2, 3, 17), draw.length(300), draw.length(130), draw.length(260))
        slides = draw.one_of((_slide(draw), _slide(draw)), (_slide(draw),) * 2, SAME_3X3, (Slide(),) * 2)
        groups, features = 1, draw.length(300)
        if kind == "matmul":
            shape, features = (1, draw.length(2100), 1, draw.length(600)), draw.length(1100)
        elif kind == "grouped":
            groups = draw.one_of(2, 3, 5, 8, 32)
            shape = (shape[0], groups * word * draw.length(32 // word), *shape[2:])
            features = groups * max(draw.length(40), 2)
        elif kind != "dense":
            groups, features = shape[1] if kind == "depthwise" else 1, shape[1]
        if draw.chance(0.2):
            shape, slides = (*shape[:2], draw.length(12), *shape[2:]), (_slide(draw), *slides)
        layer = make_layer(kind, shape, features, slides, dtype, outputs_last=draw.chance(), groups=groups)
        if has_inputs(layer) and 0 < layer.multiply_adds < _MAX_MULTIPLY_ADDS and math.prod(shape) < 1e6:
            return _with_layouts(draw, layer, names)


def _with_layouts(draw, layer, names):
    plain, *names = ["bfyx", *names] if len(layer.slides) == 2 else IN_3D.values()
    source = draw.one_of(*names, *[plain] * 2 * (not layer.is_lanewise))
    return replace(layer, source=Layout(source), target=Layout(draw.one_of(*names)))


def _any_kernel(draw, problem, target):
    if isinstance(problem.layer.weights, WinogradBlocks) or draw.chance():
        return layer_kernel(problem, target)
    return kernel_in_small_boxes(problem, target, lambda: draw.integer(1, 5))


def any_float_layer(draw):
    dtype = draw.one_of(*["float32"] * 4, "bfloat16")
    layer = _any_layer(draw, dtype, ("max", "min", "sum"), 1, floats.VECTOR_LAYOUTS)
    if dtype == "float32" and not layer.is_lanewise and layer.groups == 1 and layer.slides == SAME_3X3:
        batch, channels, *space = layer.shape
        weights = WinogradBlocks(layer.weights.outputs_last, tile=draw.one_of(2, 4))
        layer = replace(layer, shape=(batch, channels + -channels % 16, *space), weights=weights)
    post_op, operand_shape = draw.one_of(*floats.POST_OPS), draw.broadcast(layer.output_shape)
    is_gated = layer.weights and draw.chance(0.2)
    case = floats.Case(layer, post_op, (operand_shape,), is_gated, holes=draw.chance(0.2))
    draw.note(layer=vars(layer), problem=case.problem)
    if draw.chance(0.3):
        case.check(as_op(case.problem)(*case.arguments))
    else:
        case.check_kernel(_any_kernel(draw, case.problem, host_target()))


def any_integer_layer(draw):
    limits = np.iinfo(dtype := draw.one_of("uint8", "int8"))
    layer = _any_layer(draw, dtype, ("max", "min"), 4, integers.LAYOUTS)
    if layer.weights:
        layer = replace(layer, zero_point=draw.one_of(0, 37, limits.min, limits.max))
    is_gated = layer.weights and layer.source not in ("bfyx", "bfzyx") and draw.chance(0.2)
    problem = make_problem(layer, is_gated=is_gated)
    draw.note(layer=vars(layer), problem=problem)
    target = draw.one_of(host_target(), integers.without_byte_dots(host_target()))
    run = as_op(problem) if draw.chance(0.3) else guarded(problem, _any_kernel(draw, problem, target))
    integers.check(problem, run, extreme=draw.chance(0.3))


@jax.enable_x64(True)
def any_post_ops(draw):
    """After sums of small whole numbers, which are exact in any order."""
    dtype = draw.one_of("float32", "uint8", "int8")
    layer = _any_layer(draw, dtype, ("max",), 4, integers.LAYOUTS)
    draw.note(layer=vars(layer))
    weights = draw.rng.integers(-2, 3, filter_shape(layer)).astype(np.int8 if layer.is_integer else dtype)
    data = to_physical(draw.rng.integers(0, 9, layer.shape).astype(dtype), layer.source)
    arguments = [data, *packed(layer, weights)]
    sums = jax.jit(as_op(make_problem(layer)).definition())(*arguments)
    sums = to_logical(sums, layer.target, layer.output_shape)
    chain = ExactChain(draw, sums.shape, sums.dtype)
    problem = Problem(layer, chain.post_ops, tuple(map(np.shape, chain.operands)))
    arguments += [as_operand(each, layer.target) for each in chain.operands]
    result = guarded(problem, _any_kernel(draw, problem, host_target()))(*arguments)
    chain.check(to_logical(result, layer.target, layer.output_shape), sums)
