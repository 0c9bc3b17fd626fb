"""Convolutions, matrix products and pools, deeper and wider than the quick tests make them."""

import math
from dataclasses import replace

import jax
import numpy as np

from jaxops.codegen.targets import host_target
from jaxops.layers.definition import as_operand, compute
from jaxops.layers.kernels.kernel import as_one_row, write_kernel
from jaxops.layers.kernels.plan import best_plan
from jaxops.layers.layer import Slide
from jaxops.layers.primitive import apply_layer
from jaxops.layers.weights import pack_weights
from layouts import Layout
from layouts.definition import to_logical, to_physical
from tests.differential.chains import ExactChain
from tests.jaxops.layers.kernels import test_floats as floats
from tests.jaxops.layers.kernels import test_integers as integers
from tests.jaxops.resizing.kernels.problems import post_ops_of

_MAX_MULTIPLY_ADDS = 1e8


def _slide(draw):
    sizes = draw.one_of(1, 2, 3, 3, 4, 5, 7, 11), draw.one_of(1, 1, 2, 3, 4), draw.one_of(1, 1, 1, 2, 3)
    return Slide(*sizes, *(draw.one_of(0, 0, 1, 2, 3, 6, -1) for _ in range(2)))


def _any_layer(draw, make_layer, pools, word, **fields):
    """A grouped layer has a multiple of `word` channels in each group."""
    while True:
        kind = draw.one_of("dense", "dense", "matmul", "grouped", "depthwise", draw.one_of(*pools))
        shape = (draw.one_of(1, 1, 2, 3, 17), draw.length(300), draw.length(130), draw.length(260))
        slides = draw.one_of(
            (_slide(draw), _slide(draw)), (_slide(draw),) * 2, floats.SAME_3X3, (Slide(),) * 2
        )
        groups, features = 1, draw.length(300)
        if kind == "matmul":
            shape, slides = (1, draw.length(2100), 1, draw.length(600)), (Slide(), Slide())
            features = draw.length(1100)
        elif kind == "grouped":
            groups = draw.one_of(2, 3, 5, 8, 32)
            shape = (shape[0], groups * word * draw.length(32 // word), *shape[2:])
            features = groups * max(draw.length(40), 2)
        elif kind != "dense":
            groups, features = shape[1] if kind == "depthwise" else 1, shape[1]
        layer = make_layer(
            kind if kind in pools else "convolution", shape, features, slides, groups=groups, **fields
        )
        has_inputs = all(n + min(s[3:]) > 0 < n + sum(s[3:]) for n, s in zip(shape[2:], slides, strict=True))
        if has_inputs and 0 < layer.multiply_adds < _MAX_MULTIPLY_ADDS and math.prod(shape) < 1e6:
            return replace(layer, weights_order=draw.one_of("OIHW", "HWIO"))


def _with_layouts(draw, layer, names):
    source = draw.one_of(*names, *["bfyx"] * 2 * (not layer.is_lanewise))
    return replace(layer, source=Layout(source), target=Layout(draw.one_of(*names)))


def _any_kernel(draw, layer, target):
    plan = best_plan(as_one_row(layer), target)
    if not layer.winograd and draw.chance():
        lengths = zip(plan.layer.output_shape[2:], plan.pixels, strict=True)
        plan = replace(plan, box=tuple(min(length, step * draw.integer(1, 5)) for length, step in lengths))
    draw.note(tile=(plan.pixels, plan.vectors), box=plan.box)
    return write_kernel(plan)


def any_float_layer(draw):
    dtype = draw.one_of(*["float32"] * 4, "bfloat16")
    layer = _any_layer(draw, floats.make_layer, ("max", "min", "sum"), 1, dtype=dtype)
    post_op = draw.one_of(*floats.POST_OPS)
    layer = replace(
        _with_layouts(draw, layer, floats.VECTOR_LAYOUTS),
        is_scaled=layer.kind == "convolution" and draw.chance(0.2),
        post_ops=post_ops_of(post_op, layer.input_dtype, layer.input_dtype),
        operand_shapes=(draw.broadcast(layer.output_shape),),
    )
    if dtype == "float32" and not layer.is_lanewise and layer.groups == 1 and layer.slides == floats.SAME_3X3:
        batch, channels, *space = layer.shape
        layer = replace(layer, shape=(batch, channels + -channels % 16, *space), winograd=draw.one_of(2, 4))
    draw.note(layer=vars(layer))
    case = floats.Case(layer, post_op, holes=draw.chance(0.2))
    if draw.chance(0.3):
        case.check(apply_layer(layer, *case.arguments))
    else:
        case.check_kernel(_any_kernel(draw, layer, host_target()))


def any_integer_layer(draw):
    limits = np.iinfo(dtype := draw.one_of("uint8", "int8"))
    layer = _any_layer(draw, integers.make_layer, ("max", "min"), 4, dtype=dtype)
    layer = _with_layouts(draw, layer, integers.LAYOUTS)
    if layer.kind == "convolution":
        zero_point = draw.one_of(0, 37, limits.min, limits.max)
        layer = replace(layer, zero_point=zero_point, is_scaled=layer.source != "bfyx" and draw.chance(0.2))
    draw.note(layer=vars(layer))
    if draw.chance(0.3):
        integers.check(layer, lambda *arguments: apply_layer(layer, *arguments), extreme=draw.chance(0.3))
    else:
        target = draw.one_of(host_target(), replace(host_target(), dots_bytes=False))
        integers.check(
            layer, integers.guarded(layer, _any_kernel(draw, layer, target)), extreme=draw.chance(0.3)
        )


@jax.enable_x64(True)
def any_post_ops(draw):
    """After sums of small whole numbers, which are exact in any order."""
    dtype = draw.one_of("float32", "uint8", "int8")
    kind = floats if dtype == "float32" else integers
    layer = _with_layouts(draw, _any_layer(draw, kind.make_layer, ("max",), 4, dtype=dtype), integers.LAYOUTS)
    layer = replace(layer, weights_order="OIHW")
    draw.note(layer=vars(layer))
    arguments = [to_physical(draw.rng.integers(0, 9, layer.shape).astype(dtype), layer.source)]
    if layer.kind == "convolution":
        shape = layer.features, layer.terms // layer.taps, *(each.size for each in layer.slides)
        weights = draw.rng.integers(-2, 3, shape).astype(np.int8 if layer.is_integer else dtype)
        arguments += pack_weights(layer, weights)
    sums = to_logical(jax.jit(compute, static_argnums=0)(layer, *arguments), layer.target, layer.output_shape)
    chain = ExactChain(draw, sums.shape, sums.dtype)
    layer = replace(layer, post_ops=chain.post_ops, operand_shapes=tuple(map(np.shape, chain.operands)))
    arguments += [as_operand(each, layer.target) for each in chain.operands]
    result = integers.guarded(layer, _any_kernel(draw, layer, host_target()))(*arguments)
    chain.check(to_logical(result, layer.target, layer.output_shape), sums)
