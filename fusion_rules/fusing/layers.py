"""Reads a convolution, matmul or pool equation as a `Layer`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusion_rules.fusing.frames import CHANNELS_LAST, Frame
from fusion_rules.graph.equations import nested_equations
from fusion_rules.graph.graph import Node
from jaxops.core.post_ops import PostOps
from jaxops.layers.layer import Layer, Slide

_POOLS = {"reduce_window_max": "max", "reduce_window_min": "min", "reduce_window_sum": "sum"}
# The logical axes that a pool's input may have, by rank, the likeliest first
_POOL_AXES: dict[int, list[tuple[int, ...]]] = {
    3: [(0, 3, 1), (2, 3, 1), (0, 1, 3), (1, 2, 3)],
    4: [(0, 2, 3, 1), (0, 1, 2, 3)],
}
_MATMUL_AXES: dict[int, tuple[int, ...]] = {1: (1,), 2: (3, 1), 3: (0, 3, 1), 4: (0, 2, 3, 1)}
_MAX_POOL_SIDE = 4096  # kernels sum each row in order, which would lose accuracy beyond this
REDUCTIONS = {"reduce_max": "max", "reduce_min": "min", "reduce_sum": "sum"}
INTEGER_NAMES = ("integer_convolution", "integer_matmul")
ANCHOR_NAMES = ("conv_general_dilated", "dot_general", *_POOLS, *INTEGER_NAMES, "integer_pool")


class Anchor(NamedTuple):
    """A layer with no post-ops yet, and how the equation's arrays map onto it."""

    layer: Layer
    source: Frame
    result: Frame
    weight_axes: tuple[int, ...] = ()  # the transpose that puts the weights in the layer's order


def as_anchor(node: Node) -> Anchor | str:
    """The anchor, or the reason why no kernel computes this equation."""
    if not all(type(length) is int for value in (*node.inputs, node.output) for length in value.shape):
        return "its shape is symbolic"
    if node.name in ("conv_general_dilated", "integer_convolution"):
        anchor = _convolution(node)
    else:
        anchor = _matmul(node) if node.name in ("dot_general", "integer_matmul") else _pool(node)
    if isinstance(anchor, Anchor) and (anchor.source.order is None or anchor.result.order is None):
        return "its data is neither channels first nor channels last"
    return anchor


def global_pool(node: Node, source: Frame) -> Anchor | None:
    """A reduction over exactly the height and the width."""
    reduced = {source.axes[axis] for axis in node.params["axes"] if source.lengths[axis] != 1}
    kept = tuple(each for axis, each in enumerate(source.axes) if axis not in node.params["axes"])
    spatial = {2, 3}.intersection(source.long_axes)
    if not reduced or reduced != spatial or max(source.shape[2:]) > _MAX_POOL_SIDE:
        return None
    slides = [Slide(length) for length in source.shape[2:]]
    return _anchor(node, REDUCTIONS[node.name], source, Frame(node.output.shape, kept), slides)


def _anchor(
    node: Node, kind: Any, source: Frame, result: Frame, slides: Sequence[Slide], **fields: Any
) -> Anchor:
    down, across = (Slide(), Slide(), *slides)[-2:]
    types = node.inputs[0].dtype, PostOps((node.output.dtype,))
    fields["zero_point"] = node.params.get("zero_point", 0)
    fields["precision"] = node.params.get("precision")
    layer = Layer(
        kind, source.shape, result.shape[1], (down, across), *types, CHANNELS_LAST, CHANNELS_LAST, **fields
    )
    return Anchor(layer, source, result)


def _convolution(node: Node) -> Anchor | str:
    params, (x, weights) = node.params, node.inputs
    data_spec, (outputs, inputs, *window), result_spec = params["dimension_numbers"]
    if not 1 <= len(window) <= 2:
        return f"it has {len(window)} spatial axes, and kernels have one or two"
    if set(params["lhs_dilation"]) != {1}:
        return "it is a transposed convolution"
    if params["batch_group_count"] != 1:
        return "it has batch groups"

    def frame(lengths: tuple[int, ...], spec: Sequence[int]) -> Frame:
        logical = dict(zip(spec, (0, 1, *(2, 3)[-len(window) :]), strict=True))
        return Frame(lengths, tuple(map(logical.get, range(len(lengths)))))

    moves = zip(window, params["window_strides"], params["rhs_dilation"], params["padding"], strict=True)
    slides = [Slide(weights.shape[axis], *map(int, (step, gap, *pads))) for axis, step, gap, pads in moves]
    is_outputs_last = outputs == weights.ndim - 1
    anchor = _anchor(
        node,
        "convolution",
        frame(x.shape, data_spec),
        frame(node.output.shape, result_spec),
        slides,
        groups=params["feature_group_count"],
        weights_order="HWIO" if is_outputs_last else "OIHW",
    )
    return anchor._replace(
        weight_axes=(*window, inputs, outputs) if is_outputs_last else (outputs, inputs, *window)
    )


def _matmul(node: Node) -> Anchor | str:
    (x, weights), ((summed, weights_summed), (batch, _)) = node.inputs, node.params["dimension_numbers"]
    if batch or tuple(summed) != (x.ndim - 1,) or weights.ndim != 2 or x.ndim > 4:
        return "it is not the last axis of an array times a matrix"
    axes = _MATMUL_AXES[x.ndim]
    order = "HWIO" if tuple(weights_summed) == (0,) else "OIHW"
    frames = Frame(x.shape, axes), Frame(node.output.shape, axes)
    return _anchor(node, "convolution", *frames, [], weights_order=order)._replace(weight_axes=(0, 1))


def _pool(node: Node) -> Anchor | str:
    pool, rank = node.eqn, node.output.ndim
    if node.name == "integer_pool":
        pool = next(
            eqn for eqn in nested_equations(pool.params["jaxpr"].jaxpr) if eqn.primitive.name in _POOLS
        )
    params, kind = pool.params, _POOLS[pool.primitive.name]
    if set(params["base_dilation"]) - {1}:
        return "it dilates its input"
    moves = zip(
        params["window_dimensions"],
        params["window_strides"],
        params["window_dilation"],
        params["padding"],
        strict=True,
    )
    slides = [Slide(*map(int, (size, step, gap, *pads))) for size, step, gap, pads in moves]
    if max(params["window_dimensions"], default=0) > _MAX_POOL_SIDE:
        return f"its window is over {_MAX_POOL_SIDE} long"
    moving = {axis for axis, slide in enumerate(slides) if slide != Slide()}
    # Libraries add axes of length 1 around a pool, which say nothing about its layout.
    spare = [axis for axis in range(rank) if axis not in moving and node.output.shape[axis] == 1]
    kept = [axis for axis in range(rank) if axis not in spare[: max(rank - 4, 0)]]
    for reading in _POOL_AXES.get(len(kept), ()):
        logical = dict(zip(kept, reading, strict=True))
        if all(logical[axis] > 1 for axis in moving):
            axes = tuple(map(logical.get, range(rank)))
            frames = Frame(node.inputs[0].shape, axes), Frame(node.output.shape, axes)
            return _anchor(node, kind, *frames, [slides[axis] for axis in kept if logical[axis] > 1])
    return "its window does not move along one or two spatial axes of an image"
