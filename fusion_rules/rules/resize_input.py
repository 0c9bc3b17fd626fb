"""Lets a resize read narrow data itself: a cast before it is dropped, and a scale or shift moves after it.

A resize is linear, so `resize(x * s) == resize(x) * s` if `s` is the same along each resized axis.
A shift moves likewise if each output's weights sum to one. What has moved then fuses as a post-op.
But moving a shift leaves the sums' rounding error behind it. Where that shows, the resize shifts on load.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fusion_rules.analysis.dequantization import Dequantization, as_dequantization
from fusion_rules.analysis.recognition import Affine, Scaled, as_scaled
from fusion_rules.analysis.resize_facts import has_sums, keeps_offsets
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import RESHAPES
from fusion_rules.graph.shapes import shape_with
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.graph.views import before_retyping, holds_every_value, is_reshape, is_retyping, moved_axes
from fusion_rules.rewriting.patterns import op, recognised
from fusion_rules.rewriting.rules import Stage, guard, rule
from fusion_rules.rules.quantized.move_guards import constant_parameters, same_along_resized_axes
from jaxops.core.casting import is_float, is_integer, saturating_cast

_MAX_AFFINE_STEPS = 8
_MAX_SCALE = 2**32
# Relative to a shift. If no integer is this near it, shifted data is thousands of times the sums' error.
_MIN_GAP = 2**-12
_ROUNDING = 2**-22  # of the constants that a shift is made of


@guard
def value_preserving(x: Value, cast: Node) -> str | None:
    """The cast is to a float type that holds every value."""
    if not holds_every_value(x.dtype, cast.output.dtype):
        return f"the cast from {x.dtype} to {cast.output.dtype} is not to a float type that holds every value"
    return None


@guard
def rounds_once(resize: Node) -> str | None:
    """The resize does not round between its passes."""
    resampling = resize.resampling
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
    """A cast before a resize is dropped, and the kernel converts on load."""
    return resize.rebind(x)


def _affine_chain(value: Value) -> tuple[Value, list[Affine]]:
    """What `value` is before its last few scales and shifts, and those."""
    steps: list[Affine] = []
    while len(steps) < _MAX_AFFINE_STEPS and (found := as_scaled(value)):
        value, steps = found.data, [found.affine, *steps]
    return value, steps


def _narrow_source(value: Value) -> Value | None:
    """The integers, if `value` is those, cast without loss and then at most scaled and shifted."""
    start, steps = _affine_chain(value)
    cast = start.producer
    if not cast or cast.name != "convert_element_type" or len(steps) == _MAX_AFFINE_STEPS:
        return None
    (source,) = cast.inputs
    return source if not is_float(source.dtype) and holds_every_value(source.dtype, start.dtype) else None


def _zero_point_of(steps: list[Affine]) -> np.ndarray | None:
    """The number that these steps take to zero, if they are constant."""
    level = np.zeros(())
    for step in reversed(steps):
        if step.constant is None:
            return None
        with np.errstate(all="ignore"):
            level = level / step.constant if step.scales else level + step.constant
    return level


def _shift_on_load(zero_point: np.ndarray | None, source: Value, resize: Node) -> np.ndarray | None:
    """`zero_point`, if data can be so near it that an error relative to the unshifted sums would show."""
    if zero_point is None or not np.any(zero_point) or not has_sums(resize):
        return None
    low, high = (0, 1) if source.dtype == bool else (np.iinfo(source.dtype).min, np.iinfo(source.dtype).max)
    nearest = np.rint(zero_point).clip(low, high)
    gaps, sizes = abs(zero_point - nearest), abs(zero_point)
    if not np.any(gaps < _MIN_GAP * sizes):
        return None
    return np.where(gaps < _ROUNDING * sizes, nearest, zero_point)


def _follows_resize(value: Value) -> bool:
    """Whether a scale on `value` fuses into an earlier resize, so that moving it on would gain nothing."""
    start, steps = _affine_chain(value)
    return len(steps) == _MAX_AFFINE_STEPS or (start.producer is not None and start.producer.name == "resize")


def can_read_through(value: Value) -> bool:
    """Whether the op that computes `value` is of a kind that these rules take into a resize."""
    found = as_scaled(value)
    is_dequantized = value.producer is not None and value.producer.name == "jaxops.dequantize"
    return is_dequantized or bool(_narrow_source(value) or (found and found.affine.scales))


def _affine_move(scaled: Scaled, resize: Node) -> dict[str, Any] | None:
    x, affine, value = scaled.data, scaled.affine, scaled.nodes[0].output
    narrow, chain = _narrow_source(value), _affine_chain(value)[1]
    # Shifting floats later could lose the digits that the shift was meant to expose.
    if not narrow and not (affine.scales and value.only_user and not _follows_resize(x)):
        return None
    steps, constants, zero_point = [affine], [affine.constant], None
    if narrow and not affine.scales:
        constants.append(level := _zero_point_of(chain))
        if (zero_point := _shift_on_load(level, narrow, resize)) is not None:
            x, steps = narrow, [each for each in chain if each.scales]
    return {
        "x": x,
        "step": value.producer,
        "zero_point": zero_point,
        "moved": [(each, each.operand.constant) for each in steps],
        "constants": [*constants, *(each.constant for each in steps)],
        "scales": [each.constant for each in steps if each.scales],
        "shifts": not affine.scales,
        "is_narrow": narrow is not None,
    }


@guard
def weights_sum_to_one(shifts: bool, resize: Node) -> str | None:
    """A shift moves only if each output's weights sum to one."""
    if shifts and not keeps_offsets(resize):
        return "a shift cannot move past this resize, whose weights are not known to sum to one"
    return None


@guard
def one_zero_point(zero_point: np.ndarray | None) -> str | None:
    """If the data can equal its shift, that is one number, which the kernel subtracts on load."""
    if zero_point is not None and np.any(zero_point != zero_point.flat[0]):
        return "the data can equal its shift, which varies, so zeros would come out as rounding errors"
    return None


@guard
def modest_scale(scales: list[np.ndarray], resize: Node) -> str | None:
    """Each scale is positive, and within a factor of 2**32 of 1."""
    totals = (each.astype(float) * resize.resampling.gain for each in scales)
    if all(np.all((each > 1 / _MAX_SCALE) & (each < _MAX_SCALE)) for each in totals):
        return None
    return "a scale is not positive or is extreme, so zeros would change sign or sums could leave their range"


@guard
def only_resized(step: Node) -> str | None:
    """Only resizes read the result, since scaling after a sum rounds otherwise than scaling before it."""
    values = [step.output]
    for value in values:
        values += [user.output for user in value.users if is_retyping(user)]
        if value.is_output or any(user.name != "resize" and not is_retyping(user) for user in value.users):
            return f"the result of {mention(step)} is also read by an op that would round it otherwise"
    return None


_moves_after_resize = functools.partial(
    rule,
    "fuse-input",
    requires=[
        rounds_once,
        constant_parameters,
        same_along_resized_axes,
        weights_sum_to_one,
        one_zero_point,
        modest_scale,
        only_resized,
    ],
    describe=lambda step, zero_point: (
        f"{mention(step)} moved after the resize"
        if zero_point is None
        else f"the resize subtracts {zero_point.flat[0]:g} on load, for {mention(step)}"
    ),
    stage=Stage.QUANTIZE,
    keeps_derivatives=True,
    duplicates=True,
)


def _sums(x: jax.Array, resize: Node, zero_point: np.ndarray | None, gain: float = 1) -> jax.Array:
    """Unscaled values could overflow a 16-bit float, or lose digits in it that a shift then exposes."""
    is_double = np.float64 in (resize.inputs[0].dtype, resize.output.dtype)
    dtype = np.dtype(np.float64 if is_double else np.float32)
    resampling, shift = resize.resampling, 0 if zero_point is None else float(zero_point.flat[0])
    resampling = replace(resampling, dtype=dtype, zero_point=shift, gain=resampling.gain * gain)
    return resize.rebind(x, resampling=resampling)


def _as_affine_op(value: Value) -> Scaled | None:
    return as_scaled(before_retyping(value))


@_moves_after_resize(op("resize", recognised("scaled", _as_affine_op), node="resize").deriving(_affine_move))
def move_affine(
    x: jax.Array,
    moved: list[tuple[Affine, np.ndarray]],
    zero_point: np.ndarray | None,
    scales: list[np.ndarray],
    is_narrow: bool,
    resize: Node,
) -> jax.Array:
    """A scale before a resize moves after it, and so does a shift of integer data."""
    # Floats may lie at an end of their range, so the scale's power of two stays in front, where it is exact.
    gain = 1 if is_narrow or not has_sums(resize) else 2.0 ** math.floor(math.log2(scales[0].min()))
    result = _sums(x, resize, zero_point, gain)
    for affine, constant in moved:
        operand = constant.astype(result.dtype) * (gain if affine.kind == "div" else 1 / gain)
        result = affine(result, operand.reshape(operand.shape if operand.size > 1 else ()))
    return saturating_cast(result, resize.output.dtype)


def _as_dequantize_op(value: Value) -> Dequantization | None:
    return as_dequantization(value) if value.producer and value.producer.name == "jaxops.dequantize" else None


def _dequantize_move(dequantization: Dequantization, resize: Node) -> dict[str, Any]:
    return {
        "step": dequantization.nodes[-1],
        "zero_point": _shift_on_load(dequantization.zero_point, dequantization.source, resize),
        "constants": dequantization.constants,
        "scales": [dequantization.scale],
        "shifts": dequantization.has_zero_point,
    }


@_moves_after_resize(
    op("resize", recognised("dequantization", _as_dequantize_op), node="resize").deriving(_dequantize_move)
)
def move_dequantize(dequantization: Dequantization, zero_point: np.ndarray | None, resize: Node) -> jax.Array:
    """A `dequantize` before a resize moves after it."""
    resized = _sums(dequantization.source, resize, zero_point)
    if zero_point is not None:
        dequantization = dequantization._replace(zero_point=np.zeros_like(dequantization.zero_point))
    return saturating_cast(dequantization.applied_to(resized, resized.dtype), resize.output.dtype)


def _hoisted_axes(resize: Node, reshape: Node) -> dict[str, Any] | None:
    """Code for one image often adds a batch axis for the resize, and drops it before the next op."""
    axes = moved_axes(reshape)
    is_followed = any(user.post_ops or is_reshape(user) for user in reshape.output.users)
    if not (axes and is_reshape(reshape) and resize.output.only_user and is_followed):
        return None
    return {"axes": axes} if all(each.axis in axes for each in resize.resampling.passes) else None


@rule(
    "fuse-input",
    op(RESHAPES, op("resize", "x", node="resize"), node="reshape").deriving(_hoisted_axes),
    describe=lambda reshape: f"{label_of(reshape)} moved before the resize, so that what follows can fuse",
    stage=Stage.QUANTIZE,
    keeps_derivatives=True,
)
def hoist_reshape(x: jax.Array, resize: Node, reshape: Node, axes: dict[int, int]) -> jax.Array:
    """A reshape after a resize that only drops or adds unit axes moves before it."""
    resampling, lengths = resize.resampling, {axes[axis]: x.shape[axis] for axis in axes}
    passes = tuple(replace(each, axis=axes[each.axis]) for each in resampling.passes)
    shape = shape_with(lengths, reshape.output.ndim)
    return resize.rebind(x.reshape(shape), resampling=replace(resampling, passes=passes))


RULES = (fuse_cast, move_affine, move_dequantize, hoist_reshape)
