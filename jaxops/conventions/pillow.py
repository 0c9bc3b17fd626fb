"""Pillow's `Image.resize`, to the byte."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.conventions import planning, tables
from jaxops.conventions.pillow_reduction import Cells, Reduction, reduced
from jaxops.conventions.tables import single
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.casting import is_integer
from jaxops.core.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.filters import Filter
from jaxops.resizing.limits import require_short
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling, TableArray, TapTable
from layouts.arrays import as_array, pillow_modes

WEIGHT_BITS = 22
Span = tuple[float, float]  # where the box starts along one axis, and its extent
Box = tuple[float, ...]  # left, upper, right, lower
_NOWHERE = (-1, -1, -1, -1)


def _hamming(distance: TableArray) -> TableArray:
    # Pillow writes the window's two constants in float32.
    return np.sinc(distance) * (single(0.54) + single(0.46) * np.cos(np.pi * distance))


def _magic_kernel_sharp(name: str, sharpening: Sequence[float]) -> Filter:
    """Costella's filters: a quadratic B-spline, convolved with a few taps that sharpen it."""

    def spline(offset: TableArray) -> TableArray:
        distance = abs(offset)
        return np.where(distance < 0.5, 0.75 - distance**2, 0.5 * np.minimum(distance - 1.5, 0) ** 2)

    reach = len(sharpening) // 2

    def profile(distance: TableArray) -> TableArray:
        return sum(tap * spline(distance - at) for at, tap in enumerate(sharpening, -reach)) / sum(sharpening)

    return Filter(name, reach + 2, profile)


_BOX = Filter("box", 1, np.ones_like)
_FILTERS = {
    "lanczos": filters.lanczos(3),
    "bilinear": filters.TRIANGLE,
    "bicubic": filters.cubic(-0.5),
    "box": _BOX,
    "hamming": Filter("hamming", 1, _hamming),
    "mks2013": _magic_kernel_sharp("mks2013", (-1, 6, -1)),
    "mks2021": _magic_kernel_sharp("mks2021", (-1, 6, -35, 204, -35, 6, -1)),
}
# How far Pillow takes each filter to reach. The Magic Kernels end half a pixel inside their whole radius.
_SUPPORTS: dict[str, float] = {name: each.radius for name, each in _FILTERS.items()}
_SUPPORTS |= {"box": 0.5, "mks2013": 2.5, "mks2021": 4.5}
_CONSTANTS = dict(enumerate(("nearest", *_FILTERS)))
_NAMES = {name: name for name in _CONSTANTS.values()}


class _Plan(NamedTuple):
    reduction: Reduction  # empty unless `reducing_gap` calls for one
    resampling: Resampling
    has_alpha: bool  # whether to weight colour by alpha around both


def pillow_resize(
    image: Any,
    size: Sequence[int],
    resample: Any = "bicubic",
    box: Sequence[float] | None = None,
    reducing_gap: float | None = None,
    *,
    alpha: bool | None = None,
    width_first: bool = False,
) -> jax.Array:
    """Pillow's `Image.resize`. uint8 results are Pillow's bytes.

    >>> pillow_resize(photos, (320, 240), "lanczos")  # (N, H, W, 3) to (N, 240, 320, 3)

    Args:
      image: a Pillow image, a list of them, or an array of shape (H, W) or (..., H, W, C) with at most 4
        channels; a grey batch is (N, H, W, 1). As in Pillow, booleans and palette images always use nearest.
      size: the new (width, height).
      resample: one of Pillow's constants, or its name: "nearest", "box", "bilinear", "hamming", "bicubic",
        "lanczos", "mks2013" or "mks2021".
      box: the region to resize, as (left, upper, right, lower) in pixels, which may be fractional.
      reducing_gap: if given, 1 or more. Cells of whole pixels are averaged first, as large as leave the
        filter at least this factor to shrink by. `Image.thumbnail` uses 2. Nearest has no such step.
      alpha: whether the last of 2 or 4 uint8 channels is alpha, by which colour is then weighted. By default
        a Pillow image's mode decides, and an array counts as LA or RGBA. Pass False for an array in CMYK.
      width_first: whether to filter the width first at every size, as older Pillow releases do. Pillow 13
        starts with the height if that loses over twice as many pixels. The order shows in integer results.

    Returns:
      An array of the dtype and rank of `image`. That of a palette image holds indices.
    """
    if len(modes := pillow_modes(image)) > 1:
        raise ValueError(f"image mixes the modes {sorted(modes)}; convert them all to one, such as 'RGB'")
    is_list = isinstance(image, list | tuple)
    mode, image = next(iter(modes), None), as_array("image", image, allows_palette=True)
    # Without a channel axis, a list of grey images would read as one image.
    shape = (*image.shape, 1) if mode and is_list and image.ndim == 3 else image.shape
    plan = _plan(shape, image.dtype, mode, size, resample, box, reducing_gap, alpha, width_first)
    resize = _resize_in_steps if plan.reduction or plan.has_alpha else _resize_in_one_step
    if mode == "LAB":  # Its a and b are signed bytes.
        signs = np.array([0, 128, 128], np.uint8)
        return resize(image ^ signs, plan) ^ signs
    return resize(image, plan)


def _resize_in_one_step(image: jax.Array, plan: _Plan) -> jax.Array:
    return apply_resampling(image, plan.resampling)


@functools.partial(jax.jit, static_argnums=1)
def _resize_in_steps(image: jax.Array, plan: _Plan) -> jax.Array:
    if plan.has_alpha:
        image = _premultiplied(image)
    if plan.reduction:
        image = reduced(image, plan.reduction)
    image = apply_resampling(image, plan.resampling)
    return _unpremultiplied(image) if plan.has_alpha else image


def _premultiplied(image: jax.Array) -> jax.Array:
    wide = image.astype(np.uint16)
    product = wide * wide[..., -1:] + 128
    is_alpha = np.arange(image.shape[-1]) == image.shape[-1] - 1
    return jnp.where(is_alpha, image, ((product + (product >> 8)) >> 8).astype(np.uint8))


def _unpremultiplied(image: jax.Array) -> jax.Array:
    """Holds each pixel as one word, since XLA does not vectorize a division along so short an axis."""
    if any(map(jax.export.is_symbolic_dim, image.shape)):  # An export cannot regroup bytes into words.
        colours, alpha = image[..., :-1], image[..., -1:]
        return jnp.concatenate([_divided(colours, alpha).astype(np.uint8), alpha], axis=-1)
    word = np.dtype(f"i{image.shape[-1]}")
    pixels = jax.lax.bitcast_convert_type(image, word).astype(np.int32)
    *shifts, alpha_shift = range(0, 8 * word.itemsize, 8)
    alpha = (pixels >> alpha_shift) & 255
    result = alpha << alpha_shift
    for shift in shifts:
        result |= _divided((pixels >> shift) & 255, alpha) << shift
    return jax.lax.bitcast_convert_type(result.astype(word), np.uint8)


def _divided(colour: jax.Array, alpha: jax.Array) -> jax.Array:
    """A transparent pixel keeps its colour, as an opaque one does."""
    reciprocal = 1 / jnp.where(alpha == 0, 255, alpha).astype(np.float32)
    # The added half keeps the quotient clear of whole numbers, so float32 floors it exactly.
    quotient = (colour.astype(np.float32) * 255 + 0.5) * reciprocal
    return jnp.minimum(quotient, 255).astype(np.int32)


@remembered
def _plan(
    shape: Shape,
    dtype: np.dtype,
    mode: str | None,
    size: Any,
    resample: Any,
    box: Any,
    reducing_gap: Any,
    alpha: Any,
    width_first: Any,
) -> _Plan:
    rows, columns = planning.image_axes("image", shape)
    size = arguments.counted("size", arguments.lengths("size", size), 2, "(width, height)")
    width, height = planning.positive("size", size)
    planning.require_known("pillow_resize", shape[rows], shape[columns], width, height)
    require_short("size", max(size))
    name = arguments.named("resample", "bicubic" if resample is None else resample, _NAMES, _CONSTANTS)
    if dtype == np.bool_ or mode in ("P", "PA"):
        name = "nearest"
    box = _checked_box(box, shape[columns], shape[rows])
    gap = _checked_gap(reducing_gap)
    width_first = arguments.flag("width_first", width_first)
    is_unchanged = size == (shape[columns], shape[rows]) and box == (0, 0, *size)
    has_alpha = _ends_in_alpha(shape, dtype, mode, alpha) and name != "nearest" and not is_unchanged

    reduction: Reduction = ()
    if gap and name != "nearest":
        left, upper, right, lower = box
        across = Cells.around(left, right, shape[columns], width, gap, _SUPPORTS[name])
        down = Cells.around(upper, lower, shape[rows], height, gap, _SUPPORTS[name])
        reduces = across.factor > 1 or down.factor > 1
        if reduces and not (across.lengths.size and down.lengths.size):
            name, box = "nearest", _NOWHERE  # Pillow resizes an image of no pixels, and gets zeros.
        elif reduces:
            reduction = (rows, down), (columns, across)
            box = across.position(left), down.position(upper), across.position(right), down.position(lower)
            shape = (*shape[:rows], len(down.lengths), len(across.lengths), *shape[columns + 1 :])
    return _Plan(reduction, _resampling(shape, dtype, size, name, box, width_first), has_alpha)


def _resampling(
    shape: Shape, dtype: np.dtype, size: Shape, name: str, box: Box, width_first: bool
) -> Resampling:
    rows, columns = planning.image_axes("image", shape)
    width, height = size
    left, upper, right, lower = np.array(box, np.float32)
    across, down = (float(left), float(right - left)), (float(upper), float(lower - upper))
    axes = [(columns, width, across), (rows, height, down)]
    rows_lost, columns_lost = shape[rows] - height, shape[columns] - width
    if not width_first and rows_lost > max(2 * columns_lost, 0):
        axes.reverse()
    is_cut_out = all(start.is_integer() and extent == length for _, length, (start, extent) in axes)
    axes = [
        (axis, length, span) for axis, length, span in axes if (length, *span) != (shape[axis], 0, length)
    ]

    if name == "nearest" or is_cut_out:
        passes = [
            Pass(axis, Sampling(pillow_nearest, shape[axis], length, (span, dtype != np.uint16)))
            for axis, length, span in axes
        ]
        return planning.resampling(passes, dtype, dtype, copies=True)
    is_bytes = dtype == np.uint8
    build = pillow_fixed_point if is_bytes else pillow_filtered
    rounding = Rounding(WEIGHT_BITS if is_bytes else 0, dtype) if is_integer(dtype) else None
    passes = [
        Pass(axis, Sampling(build, shape[axis], length, (_FILTERS[name], span)), rounding)
        for axis, length, span in axes
    ]
    if is_bytes:
        return Resampling(tuple(passes), np.dtype(np.int32), dtype)
    resampling = planning.resampling(passes, dtype, dtype, copies=False)
    # In float32, one 16-bit result in a hundred would round the other way.
    return replace(resampling, accumulator=np.dtype(np.float64)) if is_integer(dtype) else resampling


def _ends_in_alpha(shape: Shape, dtype: np.dtype, mode: str | None, alpha: Any) -> bool:
    has_room = dtype == np.uint8 and len(shape) > 2 and shape[-1] in (2, 4)
    if alpha is None:
        return has_room and mode in (None, "LA", "RGBA")
    if arguments.flag("alpha", alpha) and not has_room:
        raise ValueError(
            f"alpha=True needs uint8 with 2 or 4 channels, got {dtype} of shape {shape}; leave it out"
        )
    return bool(alpha)


def _checked_gap(reducing_gap: Any) -> float | None:
    if reducing_gap is None:
        return None
    gap = arguments.real("reducing_gap", reducing_gap, finite=False)
    if not gap >= 1:
        raise ValueError(f"{reducing_gap=} is invalid; pass 1 or more, or None to resize in one step")
    return gap


def _checked_box(box: Any, width: int, height: int) -> Box:
    if box is None:
        return 0, 0, width, height
    box = arguments.counted("box", arguments.reals("box", box), 4, "(left, upper, right, lower)")
    with np.errstate(over="ignore"):
        left, upper, right, lower = np.array(box, np.float32)
    if not (0 <= left <= right <= width and 0 <= upper <= lower <= height):
        raise ValueError(
            f"{box=} is not a region of the image; keep it in order and within {(0, 0, width, height)}"
        )
    return box


def pillow_nearest(input_length: int, output_length: int, span: Span, adds_steps: bool) -> TapTable:
    """Rounding errors settle the ties, and Pillow adds up its steps except in 16-bit images."""
    start, step = span[0], span[1] / output_length
    if adds_steps:
        centres = np.cumsum(np.append(start + step / 2, np.full(output_length - 1, step)))
    else:
        centres = step * (np.arange(output_length) + 0.5) + start
    return TapTable.picking(input_length, centres.astype(np.int64))


def pillow_filtered(
    input_length: Length, output_length: Length, filter: Filter, span: Span | None = None
) -> TapTable:
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    start, extent = span or (0, before)
    width = tables.at_least_one(extent / after)
    centres = (start + (outputs + 0.5) * (extent / after))[:, None]
    indices = tables.window(input_length, centres[:, 0] - 0.5, filter.radius, width)
    offsets = (indices - centres + 0.5) * (1 / width)
    weights = filter(offsets)
    if filter == _BOX:
        # The box has hard edges, so the rounding of both of Pillow's tests on them shows.
        first, stop = xp.trunc(centres - width / 2 + 0.5), xp.trunc(centres + width / 2 + 0.5)
        weights *= (first <= indices) & (indices < stop) & (offsets > -0.5) & (offsets <= 0.5)
    return TapTable(input_length, indices[:, 0], weights).without_overhang().normalized()


def pillow_fixed_point(input_length: int, output_length: int, filter: Filter, span: Span) -> TapTable:
    return tables.in_fixed_point(pillow_filtered(input_length, output_length, filter, span), WEIGHT_BITS)
