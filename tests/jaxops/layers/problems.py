"""Layers from a few words, and the ways to run one."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import saturating_cast
from jaxops.core.post_ops import PostOps
from jaxops.layers.anchors import Convolution, Matmul, Pool
from jaxops.layers.geometry import Slide
from jaxops.layers.kernels.kernel import write_kernel
from jaxops.layers.kernels.plan import best_plan
from jaxops.layers.kernels.problem import Problem
from jaxops.layers.weights import ByteWords, FloatBlocks
from jaxops.runtime.fused import Fused
from layouts import Layout
from layouts.definition import real_lanes
from tests.jaxops.resizing.kernels.problems import post_ops_of
from tests.jaxops.runtime.guarded import run_guarded

SAME_3X3 = (Slide(3, 1, 1, 1, 1),) * 2
POOLS = ("max", "min", "sum")
# What each layout of images is called for volumes
IN_3D = {
    "bfyx": "bfzyx",
    "byxf": "bzyxf",
    "b_fs_yx_fsv16": "b_fs_zyx_fsv16",
    "b_fs_yx_fsv32": "b_fs_zyx_fsv32",
}


def make_layer(
    kind, shape, features, slides, dtype, source="byxf", target="byxf", outputs_last=False, **fields
):
    """`kind` is a pool's reduction, "matmul", or any other word for a convolution."""
    dtype = jnp.dtype(dtype)
    data = {"shape": shape, "dtype": dtype, "source": Layout(source), "target": Layout(target)}
    if kind in POOLS:
        return Pool(**data, result_dtype=dtype, slides=slides, reduction=kind)
    is_integer = dtype.kind in "iu"
    data |= {
        "features": features,
        "weights": ByteWords(outputs_last) if is_integer else FloatBlocks(outputs_last),
        "result_dtype": np.dtype("int32") if is_integer else dtype,
    }
    if kind == "matmul":
        return Matmul(**data, zero_point=fields.get("zero_point", 0))
    return Convolution(**data | fields, slides=slides)


def has_inputs(layer):
    """Negative padding must leave some."""
    pairs = zip(layer.shape[2:], layer.slides, strict=True)
    return all(n + min(s.before, s.after) > 0 < n + s.before + s.after for n, s in pairs)


def make_problem(layer, post_op=None, operand_shapes=(), is_gated=False):
    """A gated layer loads floats, and multiplies them by a factor for each image and channel."""
    dtypes = [layer.result_dtype] * (1 + len(operand_shapes))
    post_ops = post_ops_of(post_op, *dtypes) if post_op else PostOps((layer.result_dtype,))
    if not is_gated:
        return Problem(layer, post_ops, operand_shapes)

    def quantized(x, gate):
        return saturating_cast(x * gate + np.float32(layer.zero_point), layer.dtype)

    loads = (
        post_ops_of(quantized, "f4", "f4") if layer.is_integer else post_ops_of(jnp.multiply, *dtypes[:1] * 2)
    )
    return Problem(layer, post_ops, operand_shapes, loads, ((*layer.shape[:2], *[1] * len(layer.slides)),))


def filter_shape(layer):
    return layer.features, layer.terms // layer.taps, *layer.window


def packed(layer, filters):
    if not layer.weights:
        return []
    return layer.weights.pack(
        layer, np.moveaxis(filters, (0, 1), (-1, -2)) if layer.weights.outputs_last else filters
    )


def as_op(problem):
    return Fused(problem.layer, problem.post_ops, problem.loads)


def kernel_in_small_boxes(problem, target, draw_tiles):
    """`draw_tiles()` says how many register tiles a task takes along an axis."""
    plan = best_plan(problem.as_one_row(), target)
    lengths = zip(plan.layer.output_shape[2:], plan.pixels, strict=True)
    return write_kernel(
        replace(plan, box=tuple(min(length, step * draw_tiles()) for length, step in lengths))
    )


def guarded(problem, kernel):
    layout, shape = problem.layer.target, problem.layer.output_shape
    result = layout.physical_shape(shape), problem.post_ops.dtype
    return lambda *arguments: run_guarded(kernel, *result, *arguments, defined=real_lanes(layout, shape))
