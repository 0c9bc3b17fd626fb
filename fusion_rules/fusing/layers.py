"""Reads a convolution, matmul or pool equation as a layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusion_rules.fusing.frames import CHANNELS_LAST, Frame
from fusion_rules.graph.equations import nested_equations
from fusion_rules.graph.graph import Node
from fusion_rules.graph.primitives import INTEGER_LAYERS, POOLS, REDUCTIONS
from jaxops.codegen.values import BF16, F16, F32
from jaxops.layers.anchors import Convolution, Matmul, Pool
from jaxops.layers.geometry import Slide
from jaxops.layers.weights import ByteWords, FloatBlocks

LAYER_DTYPES = (F32, F16, BF16)
# The logical axes that a pool's input may have, by rank, the likeliest first
_POOL_AXES: dict[int, list[tuple[int, ...]]] = {
    3: [(0, 3, 1), (2, 3, 1), (0, 1, 3), (1, 2, 3)],
    4: [(0, 2, 3, 1), (0, 1, 2, 3)],
}
_MATMUL_AXES: dict[int, tuple[int, ...]] = {1: (1,), 2: (3, 1), 3: (0, 3, 1), 4: (0, 2, 3, 1)}
_MAX_POOL_SIDE = 4096  # Kernels copy a window's whole span.


class Reading(NamedTuple):
    """A layer whose layouts are still to choose, and how the equation's arrays map onto it."""

    layer: Any  # a Convolution, Matmul or Pool
    source: Frame
    result: Frame
    weight_axes: tuple[int, ...] = ()  # the transpose that puts the weights in their format's order


def read_layer(node: Node) -> Reading | str:
    """The reading, or the reason why no kernel computes this equation."""
    if not all(type(length) is int for value in (*node.inputs, node.output) for length in value.shape):
        return "its shape is symbolic"
    if "dimension_numbers" not in node.params:
        reading = _pool(node)
    else:
        reading = _convolution(node) if "window_strides" in node.params else _matmul(node)
    if isinstance(reading, Reading) and (reading.source.order is None or reading.result.order is None):
        return "its data is neither channels first nor channels last"
    return reading


def read_global_pool(node: Node, source: Frame) -> Reading | None:
    """A reduction over exactly the height and the width."""
    reduced = {source.axes[axis] for axis in node.params["axes"] if source.lengths[axis] != 1}
    kept = tuple(each for axis, each in enumerate(source.axes) if axis not in node.params["axes"])
    spatial = {2, 3}.intersection(source.long_axes)
    if not reduced or reduced != spatial or max(source.shape[2:]) > _MAX_POOL_SIDE:
        return None
    slides = tuple(Slide(length) for length in source.shape[2:])
    pool = Pool(**_data(node, source), slides=slides, reduction=REDUCTIONS[node.name])
    return Reading(pool, source, Frame(node.output.shape, kept))


def _data(node: Node, source: Frame) -> dict[str, Any]:
    types = {"dtype": node.inputs[0].dtype, "result_dtype": node.output.dtype}
    return {"shape": source.shape, "source": CHANNELS_LAST, "target": CHANNELS_LAST, **types}


def _weighted(node: Node, source: Frame, result: Frame, outputs_last: bool) -> dict[str, Any]:
    weights = (ByteWords if node.name in INTEGER_LAYERS else FloatBlocks)(outputs_last)
    options = {"zero_point": node.params.get("zero_point", 0), "precision": node.params["precision"]}
    return {**_data(node, source), "features": result.shape[1], "weights": weights, **options}


def _planar(slides: Sequence[Slide]) -> tuple[Slide, ...]:
    """A signal is an image of one row."""
    return (Slide(), Slide(), *slides)[-2:]


def _convolution(node: Node) -> Reading | str:
    params, (x, weights) = node.params, node.inputs
    data_spec, (outputs, inputs, *window), result_spec = params["dimension_numbers"]
    if not 1 <= len(window) <= 2:
        return f"it has {len(window)} spatial axes, and regions have one or two"
    if set(params["lhs_dilation"]) != {1}:
        return "it is a transposed convolution"
    if params["batch_group_count"] != 1:
        return "it has batch groups"

    def frame(lengths: tuple[int, ...], spec: Sequence[int]) -> Frame:
        logical = dict(zip(spec, (0, 1, *(2, 3)[-len(window) :]), strict=True))
        return Frame(lengths, tuple(map(logical.get, range(len(lengths)))))

    moves = zip(window, params["window_strides"], params["rhs_dilation"], params["padding"], strict=True)
    slides = [Slide(weights.shape[axis], *map(int, (step, gap, *pads))) for axis, step, gap, pads in moves]
    frames = frame(x.shape, data_spec), frame(node.output.shape, result_spec)
    outputs_last, groups = outputs == weights.ndim - 1, params["feature_group_count"]
    fields = _weighted(node, *frames, outputs_last)
    order = (*window, inputs, outputs) if outputs_last else (outputs, inputs, *window)
    if groups == 1 and all(each.is_pointwise for each in slides):
        return Reading(Matmul(**fields), *frames, order)
    return Reading(Convolution(**fields, slides=_planar(slides), groups=groups), *frames, order)


def _matmul(node: Node) -> Reading | str:
    (x, weights), ((summed, weights_summed), (batch, _)) = node.inputs, node.params["dimension_numbers"]
    if batch or tuple(summed) != (x.ndim - 1,) or weights.ndim != 2 or x.ndim > 4:
        return "it is not the last axis of an array times a matrix"
    frames = Frame(x.shape, _MATMUL_AXES[x.ndim]), Frame(node.output.shape, _MATMUL_AXES[x.ndim])
    return Reading(Matmul(**_weighted(node, *frames, tuple(weights_summed) == (0,))), *frames, (0, 1))


def _pool(node: Node) -> Reading | str:
    pool, rank = node.eqn, node.output.ndim
    if node.is_call:
        inner = nested_equations(pool.params["jaxpr"].jaxpr)
        pool = next(eqn for eqn in inner if eqn.primitive.name in POOLS)
    if set(pool.params["base_dilation"]) - {1}:
        return "it dilates its input"
    keys = "window_dimensions", "window_strides", "window_dilation", "padding"
    moves = zip(*(pool.params[key] for key in keys), strict=True)
    slides = [Slide(*map(int, (size, step, gap, *pads))) for size, step, gap, pads in moves]
    if any(each.size > _MAX_POOL_SIDE for each in slides):
        return f"its window is over {_MAX_POOL_SIDE} long"
    moving = {axis for axis, slide in enumerate(slides) if not slide.is_pointwise}
    # Libraries add axes of length 1 around a pool, which say nothing about its layout.
    spare = [axis for axis in range(rank) if axis not in moving and node.output.shape[axis] == 1]
    kept = [axis for axis in range(rank) if axis not in spare[: max(rank - 4, 0)]]
    for guess in _POOL_AXES.get(len(kept), ()):
        logical = dict(zip(kept, guess, strict=True))
        if all(logical[axis] > 1 for axis in moving):
            axes = tuple(map(logical.get, range(rank)))
            source, spatial = Frame(node.inputs[0].shape, axes), [slides[n] for n in kept if logical[n] > 1]
            layer = Pool(**_data(node, source), slides=_planar(spatial), reduction=POOLS[pool.primitive.name])
            return Reading(layer, source, Frame(node.output.shape, axes))
    return "its window does not move along one or two spatial axes of an image"
