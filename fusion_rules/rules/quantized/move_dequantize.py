"""Turns `op(dequantize(q))` into `dequantize(op(q))`, after OpenVINO's low-precision transformations.

Integers and constants carry no derivative, so none changes, except where a `fake_quantize` is split.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.analysis import recognition
from fusion_rules.analysis.constant_moves import CONSTANT_MOVES
from fusion_rules.analysis.dequantization import Dequantization, as_dequantization
from fusion_rules.analysis.exactness import as_ratio
from fusion_rules.analysis.recognition import RELU, Bounds
from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import CLAMPS, POOLS, RESIZES
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.rewriting.patterns import Match, Pattern, op, pattern, recognised
from fusion_rules.rewriting.rules import Guard, Rule, Stage, rule
from fusion_rules.rules import upstream
from fusion_rules.rules.quantized import move_guards as guards
from fusion_rules.rules.quantized.keep_nan import nan_can_be_kept
from jaxops.core.casting import saturating_cast
from jaxops.elementwise.reals import exact_quotient
from jaxops.layers.integer_pool import integer_pool
from jaxops.resizing.primitive import resize_p

FOLLOWS = "OpenVINO's low-precision transformations"
_ALWAYS = (guards.per_channel, guards.split_pays_off, nan_can_be_kept)


def _captures(*found: Dequantization) -> dict[str, Any]:
    constants = [constant for each in found for constant in each.constants]
    return {"dequantization": found[0], "dequantizations": list(found), "constants": constants}


def _as_unmasked(value: Value) -> Dequantization | None:
    found = as_dequantization(value)
    return found if found and found.mask is None else None


def of_dequantized(names: Iterable[str], recognise: Callable[[Value], Any] = _as_unmasked) -> Pattern:
    """One of these ops, whose first operand is a dequantization."""
    first = op(names, recognised("dequantization", recognise), "*others", node="node")
    return first.deriving(lambda dequantization: _captures(dequantization))


def describe_move(node: Node, dequantization: Dequantization) -> str:
    source = mention(dequantization.nodes[-1])
    return f"{label_of(node)} runs on the {dequantization.integer_dtype} values of {source}"


_AS_WRITTEN = recognised("dequantization", as_dequantization)


@rule("move-dequantize", _AS_WRITTEN.where(lambda dequantization: not dequantization.is_rewritten))
def _for_other_readers(dequantization: Dequantization) -> jax.Array:
    """They must see the same rounding as the op that has moved."""
    return dequantization.applied_to(dequantization.integers())


def _moves(where: Pattern, *requires: Guard) -> Callable[[Callable[..., Any]], Rule]:
    make = rule(
        "move-dequantize",
        where,
        requires=[guards.constant_parameters, *requires, *_ALWAYS],
        describe=describe_move,
        stage=Stage.QUANTIZE,
        keeps_derivatives=lambda dequantizations: not any(each.is_fake for each in dequantizations),
        duplicates=True,
        follows=FOLLOWS,
    )
    return lambda replacement: replace(make(replacement), follow_up=_for_other_readers)


@_moves(
    of_dequantized(RESIZES, as_dequantization).deriving(lambda node: {"resize": node}),
    guards.nearest_only,
    guards.constant_sizes,
    guards.no_pads,
    upstream.no_align_corners,
    upstream.spatial_axes_in_v1,
    guards.same_along_resized_axes,
)
def past_resize(dequantization: Dequantization, node: Node, others: list[jax.Array]) -> Any:
    """A dequantization moves past a resize."""
    resampling = node.resampling
    fused = node.params["op"] if node.name == "fused_resize" else None
    picking = replace(resampling, dtype=dequantization.integer_dtype)
    backend = fused.backend if fused else node.params["backend"]
    picked = resize_p.bind(dequantization.integers(), resampling=picking, backend=backend)
    result = saturating_cast(dequantization.applied_to(picked), resampling.dtype)
    return fused.post_ops(result, *others) if fused else result


def _is_worth_passing(node: Node) -> bool:
    """An elementwise op broadcasts by itself, so there is nothing to gain before one."""
    return node.name != "broadcast_in_dim" or not any(user.post_ops for user in node.output.users)


@_moves(
    of_dequantized(CONSTANT_MOVES).where(_is_worth_passing),
    guards.constants_can_follow,
    guards.order_kept,
    guards.no_fill,
)
def past_selection(dequantization: Dequantization, node: Node, others: list[jax.Array]) -> list[jax.Array]:
    """A dequantization moves past a reshape, squeeze, broadcast, transpose, flip, slice, split, gather, or
    reduced max or min. So it passes channel shuffles, depth to space, crops, and padding that copies edges.
    """
    changed = {"fill_value": None} if node.name == "gather" else {}
    results = jax.tree.leaves(node.rebind(dequantization.integers(), *others, **changed))
    moves = (functools.partial(CONSTANT_MOVES[node.name], node, index) for index in range(len(results)))
    return [dequantization.with_constants(move).applied_to(x) for move, x in zip(moves, results, strict=True)]


@_moves(
    of_dequantized(["reduce_window_max", "reduce_window_min"]),
    guards.same_within_windows,
    guards.no_negative_scale,
    guards.no_fill,
)
def past_max_pool(dequantization: Dequantization, node: Node) -> jax.Array:
    """A dequantization moves past a max or min pool."""
    keys = ("window_dimensions", "window_strides", "padding", "window_dilation")
    windows = tuple(zip(*(node.params[key] for key in keys), strict=True))
    pooled = integer_pool(dequantization.integers(), windows, POOLS[node.name] == "max")
    return dequantization.applied_to(pooled)


@_moves(of_dequantized(["reduce_window_sum"]), guards.same_within_windows, guards.no_counted_padding)
def past_average_pool(dequantization: Dequantization, node: Node) -> jax.Array:
    """A dequantization moves past an average pool, whose sums are floats."""
    scale, zero_point = dequantization.constants
    sums = node.rebind(dequantization.integers().astype(scale.dtype))
    # The whole part comes off exactly, so that a large zero point takes no digits with it.
    for part in (np.rint(zero_point), zero_point - np.rint(zero_point)):
        sums = sums - part * math.prod(node.params["window_dimensions"]) if part.any() else sums
    numerator, denominator = as_ratio(scale, 256**dequantization.integer_dtype.itemsize - 1)
    result = sums * numerator
    result = result if np.all(denominator == 1) else exact_quotient(result, denominator)
    return result.astype(dequantization.dtype)


@pattern(*CLAMPS)
def _of_clamp(node: Node) -> Iterator[Match]:
    for data in node.inputs if recognition.is_plain(node) else ():
        if found := _as_unmasked(data):
            nodes = recognition.with_other_bound(node, data)
            bounds = recognition.clamp_bounds(nodes, data)
            if bounds and nodes[-1].output.dtype == data.dtype:
                captures = {"node": nodes[-1], "bounds": bounds, "data": data}
                yield Match([*found.nodes, *nodes], captures | _captures(found))


@_moves(_of_clamp.where(lambda bounds: bounds == RELU), guards.no_zero_point, guards.no_negative_scale)
def past_relu(dequantization: Dequantization, data: jax.Array) -> jax.Array:
    """A dequantization moves past relu."""
    if dequantization.integer_dtype.kind == "u":
        return data
    return dequantization.applied_to(jnp.maximum(dequantization.integers(), 0))


@_moves(_of_clamp.where(lambda bounds: bounds != RELU), guards.per_tensor, guards.bounds_survive)
def past_clamp(dequantization: Dequantization, bounds: Bounds) -> jax.Array:
    """A dequantization moves past a clamp or relu6. Bounds that fall on integers keep the data integer."""
    limits, is_exact = guards.quantized_bounds(dequantization, bounds)
    values, integers = dequantization.integers(), np.iinfo(dequantization.integer_dtype)
    if not is_exact:
        wider = jnp.clip(values.astype(limits.dtype), limits[0] - 1, limits[1] + 1)
        return jnp.clip(dequantization.applied_to(wider), *np.array(bounds, dequantization.dtype))
    whole = limits.clip(integers.min, integers.max).astype(values.dtype)
    if np.array_equal(whole, [max(limits[0], integers.min), min(limits[1], integers.max)]):
        limits = whole
    return dequantization.applied_to(jnp.clip(values.astype(limits.dtype), *limits))


def _is_prelu(node: Node) -> bool:
    if own := recognition.jaxops_op(node):
        is_prelu = getattr(own.function, "kind", "leaky_relu") == "leaky_relu"
    else:  # A jitted derivative of leaky_relu has its name too.
        steps = [step.primitive.name for step in node.post_ops.steps] if node.post_ops else []
        is_prelu = [name for name in steps if name != "convert_element_type"] == ["ge", "mul", "select_n"]
    data, result = node.inputs[0], node.output
    keeps_type = (data.shape, data.dtype) == (result.shape, result.dtype)
    return is_prelu and keeps_type and recognition.is_plain(node)


@_moves(
    of_dequantized(["leaky_relu", "jaxops.prelu", "jaxops.activation"]).where(_is_prelu),
    guards.no_zero_point,
    guards.no_negative_scale,
    guards.exact_in_float,
)
def past_prelu(dequantization: Dequantization, node: Node, others: list[jax.Array]) -> jax.Array:
    """A dequantization moves past prelu or leaky relu, which give floats."""
    unscaled = dequantization.integers().astype(dequantization.dtype)
    return dequantization.applied_to(node.rebind(unscaled, *others))


@pattern("concatenate")
def _of_concatenate(node: Node) -> Iterator[Match]:
    if found := list(filter(None, map(_as_unmasked, guards.joined_inputs(node)))):
        nodes = [part for each in found for part in each.nodes]
        yield Match([*nodes, node], {"node": node} | _captures(*found))


@_moves(_of_concatenate, guards.all_dequantized, guards.joinable)
def past_concatenate(dequantizations: list[Dequantization], node: Node) -> jax.Array:
    """A dequantization moves past a concatenation."""
    axis, parts = node.params["dimension"], [each.integers() for each in dequantizations]

    def joined(constants: Sequence[np.ndarray]) -> np.ndarray:
        if guards.are_shared(constants, axis):
            return constants[0]
        pairs = zip(constants, parts, strict=True)
        return np.concatenate([_spread(each, axis, part.shape[axis]) for each, part in pairs], axis)

    scale, zero_point = map(joined, zip(*(each.constants for each in dequantizations), strict=True))
    return dequantizations[0]._replace(scale=scale, zero_point=zero_point).applied_to(node.rebind(*parts))


def _spread(constant: np.ndarray, axis: int, length: int) -> np.ndarray:
    return np.broadcast_to(constant, (*constant.shape[:axis], length, *constant.shape[axis + 1 :]))


@_moves(of_dequantized(["pad"]), guards.whole_fill, guards.one_padded_axis)
def past_pad(dequantization: Dequantization, node: Node) -> jax.Array:
    """A dequantization moves past constant padding."""
    config, values = node.params["padding_config"], dequantization.integers()
    fill = views.uniform_value(node.inputs[1]) if guards.padded_axes(node) else 0

    def padded(constant: np.ndarray, filler: int, matters: bool) -> np.ndarray:
        for axis, (low, _, interior) in enumerate(config):
            if constant.shape[axis] > 1 or (matters and axis in guards.padded_axes(node)):
                places = low + np.arange(values.shape[axis]) * (interior + 1)
                kept = np.flatnonzero((places >= 0) & (places < node.output.shape[axis]))
                old = np.moveaxis(_spread(constant, axis, values.shape[axis]), axis, 0)
                new = np.full((node.output.shape[axis], *old.shape[1:]), filler, old.dtype)
                new[places[kept]] = old[kept]
                constant = np.moveaxis(new, 0, axis)
        return constant

    # The new elements get zero point 0 and scale 1, so that the integer fill stands for itself.
    moved = dequantization._replace(
        scale=padded(dequantization.scale, 1, guards.needs_own_scale(dequantization, fill)),
        zero_point=padded(dequantization.zero_point, 0, dequantization.has_zero_point),
    )
    return moved.applied_to(node.rebind(values, np.asarray(fill, values.dtype)))


RULES = (
    past_resize,
    past_selection,
    past_max_pool,
    past_average_pool,
    past_relu,
    past_clamp,
    past_prelu,
    past_concatenate,
    past_pad,
)
