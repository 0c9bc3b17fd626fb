"""Lets a resize read narrow data itself: a cast before it is dropped, and a scale or shift moves after it.

A resize is linear, so `resize(x * s) == resize(x) * s` if `s` is the same along each resized axis.
A shift moves likewise if each output's weights sum to one. What has moved then fuses as a post-op.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from fusion_rules.definitions import Stage, guard, rule
from fusion_rules.graph import Node, Value
from fusion_rules.patterns import Match, op, pattern
from fusion_rules.rules.dequantization import Dequantization, affine_before, as_dequantization
from fusion_rules.rules.move_guards import constant_parameters, same_along_resized_axes
from fusion_rules.rules.recognition import Affine
from fusion_rules.rules.resize_facts import keeps_offsets
from fusion_rules.shapes import shape_with
from fusion_rules.sources import label_of, mention
from fusion_rules.views import before_retyping, is_reshape, moved_axes
from jaxops.casting import is_float, is_integer, saturating_cast

_MAX_AFFINE_STEPS = 8


def _holds_every_value(source: np.dtype, target: np.dtype) -> bool:
    if not is_float(target) or source.kind == "c":
        return False
    if is_float(source):
        return source == target or 1 < source.itemsize < target.itemsize
    return source.kind == "b" or (
        source.kind in "iu" and np.iinfo(source).bits <= jax.numpy.finfo(target).nmant + 1
    )


@guard
def value_preserving(x: Value, cast: Node) -> str | None:
    if not _holds_every_value(x.dtype, cast.output.dtype):
        return f"the cast from {x.dtype} to {cast.output.dtype} is not to a float type that holds every value"
    return None


@guard
def rounds_once(resize: Node) -> str | None:
    resampling = resize.params["resampling"]
    if resampling.is_ordered or (resampling.accumulator and is_integer(resampling.accumulator)):
        return "this resize rounds between its passes"
    return None


@rule(
    "fuse-input",
    op("resize", op("convert_element_type", "x", node="cast"), node="resize"),
    requires=[value_preserving, rounds_once],
    describe=lambda x, cast: f"the resize reads {x.dtype} and converts it to {cast.output.dtype} on load",
    stage=Stage.QUANTIZE,
    keeps_derivatives=True,
    duplicates=True,
)
def fuse_cast(x: jax.Array, resize: Node) -> jax.Array:
    return resize.rebind(x)


def _is_widened(value: Value) -> bool:
    """Whether `value` is narrow data, cast and then at most scaled and shifted."""
    for _ in range(_MAX_AFFINE_STEPS):
        node = value.producer
        if node and node.name == "convert_element_type":
            source = node.inputs[0].dtype
            return not is_float(source) and _holds_every_value(source, value.dtype)
        if not (found := affine_before(value)):
            break
        value = found[0]
    return False


def _follows_resize(value: Value) -> bool:
    """Whether a scale on `value` fuses into an earlier resize, so that moving it on would gain nothing."""
    for _ in range(_MAX_AFFINE_STEPS):
        if not (found := affine_before(value)):
            return value.producer is not None and value.producer.name == "resize"
        value = found[0]
    return True


def can_read_through(value: Value) -> bool:
    """Whether the op that computes `value` is of a kind that these rules take into a resize."""
    found = affine_before(value)
    is_dequantized = value.producer is not None and value.producer.name == "jaxops.dequantize"
    return is_dequantized or _is_widened(value) or bool(found and found[1].scales)


@pattern("resize")
def resize_of_affine(resize: Node) -> Iterator[Match]:
    value = before_retyping(resize.inputs[0])
    if value.producer and (found := affine_before(value)):
        x, affine = found
        # Shifting floats later could lose the digits that the shift was meant to expose.
        if _is_widened(x) or (affine.scales and value.only_user and not _follows_resize(x)):
            captures = {"x": x, "affine": affine, "resize": resize, "step": value.producer}
            captures |= {
                "constants": [affine.constant],
                "operand": affine.operand.constant,
                "shifts": not affine.scales,
            }
            yield Match([value.producer, resize], captures)


@guard
def weights_sum_to_one(shifts: bool, resize: Node) -> str | None:
    if shifts and not keeps_offsets(resize):
        return "a shift cannot move past this resize, whose weights are not known to sum to one"
    return None


_moves_after_resize = functools.partial(
    rule,
    "fuse-input",
    requires=[rounds_once, constant_parameters, same_along_resized_axes, weights_sum_to_one],
    describe=lambda step: f"{mention(step)} moved after the resize",
    stage=Stage.QUANTIZE,
    keeps_derivatives=True,
    duplicates=True,
)


def _resized_as(dtype: np.dtype, x: jax.Array, resize: Node) -> jax.Array:
    return resize.rebind(x, resampling=replace(resize.params["resampling"], dtype=dtype))


def _sum_dtype(resize: Node) -> np.dtype:
    """Unscaled values could overflow a 16-bit float, or lose digits in it that a shift then exposes."""
    return np.dtype(np.float64 if np.float64 in (resize.inputs[0].dtype, resize.output.dtype) else np.float32)


@_moves_after_resize(resize_of_affine)
def move_affine(x: jax.Array, affine: Affine, operand: np.ndarray, resize: Node) -> jax.Array:
    dtype = _sum_dtype(resize)
    operand = operand.astype(dtype).reshape(operand.shape if operand.size > 1 else ())
    return saturating_cast(affine(_resized_as(dtype, x, resize), operand), resize.output.dtype)


@pattern("resize")
def resize_of_dequantize(resize: Node) -> Iterator[Match]:
    step = resize.inputs[0].producer
    if step and step.name == "jaxops.dequantize" and (found := as_dequantization(step.output)):
        captures = {"dequantization": found, "resize": resize, "step": step}
        yield Match([step, resize], captures | {"constants": found.constants, "shifts": found.has_zero_point})


@_moves_after_resize(resize_of_dequantize)
def move_dequantize(dequantization: Dequantization, resize: Node) -> jax.Array:
    resized = _resized_as(_sum_dtype(resize), dequantization.source, resize)
    return saturating_cast(dequantization.applied_to(resized, resized.dtype), resize.output.dtype)


@pattern("reshape", "squeeze", "broadcast_in_dim")
def reshape_of_resize(reshape: Node) -> Iterator[Match]:
    """Code for one image often adds a batch axis for the resize, and drops it before the next op."""
    resize, axes = reshape.inputs[0].producer, moved_axes(reshape)
    if not (resize and resize.name == "resize" and resize.output.only_user and is_reshape(reshape) and axes):
        return
    is_followed = any(user.post_ops or is_reshape(user) for user in reshape.output.users)
    if is_followed and all(each.axis in axes for each in resize.params["resampling"].passes):
        captures = {"x": resize.inputs[0], "resize": resize, "reshape": reshape, "axes": axes}
        yield Match([resize, reshape], captures)


@rule(
    "fuse-input",
    reshape_of_resize,
    describe=lambda reshape: f"{label_of(reshape)} moved before the resize, so that what follows can fuse",
    stage=Stage.QUANTIZE,
    keeps_derivatives=True,
)
def hoist_reshape(x: jax.Array, resize: Node, reshape: Node, axes: dict[int, int]) -> jax.Array:
    resampling, lengths = resize.params["resampling"], {axes[axis]: x.shape[axis] for axis in axes}
    passes = tuple(replace(each, axis=axes[each.axis]) for each in resampling.passes)
    shape = shape_with(lengths, reshape.output.ndim)
    return resize.rebind(x.reshape(shape), resampling=replace(resampling, passes=passes))


RULES = (fuse_cast, move_affine, move_dequantize, hoist_reshape)
