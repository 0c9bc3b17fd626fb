"""Pillow's `Image.resize`, to the byte."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import arguments
from jaxops.arguments import Length
from jaxops.casting import is_integer
from jaxops.conventions import planning, tables
from jaxops.conventions.planning import Shape
from jaxops.conventions.tables import single
from jaxops.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.filters import Filter
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling, TableArray, TapTable
from layouts.arrays import as_array, pillow_modes

WEIGHT_BITS = 22
Span = tuple[float, float]  # where the box starts along one axis, and its extent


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
_CONSTANTS = dict(enumerate(("nearest", *_FILTERS)))
_NAMES = {name: name for name in _CONSTANTS.values()}


def pillow_resize(
    image: Any,
    size: Sequence[int],
    resample: Any = "bicubic",
    box: Sequence[float] | None = None,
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
    resampling, has_alpha = _plan(shape, image.dtype, mode, size, resample, box, alpha, width_first)
    if mode == "LAB":  # Its a and b are signed bytes.
        signs = np.array([0, 128, 128], np.uint8)
        return apply_resampling(image ^ signs, resampling) ^ signs
    return (_resize_with_alpha if has_alpha else apply_resampling)(image, resampling)


@functools.partial(jax.jit, static_argnums=1)
def _resize_with_alpha(image: jax.Array, resampling: Resampling) -> jax.Array:
    return _unpremultiplied(apply_resampling(_premultiplied(image), resampling))


def _premultiplied(image: jax.Array) -> jax.Array:
    wide = image.astype(np.uint16)
    product = wide * wide[..., -1:] + 128
    is_alpha = np.arange(image.shape[-1]) == image.shape[-1] - 1
    return jnp.where(is_alpha, image, ((product + (product >> 8)) >> 8).astype(np.uint8))


def _unpremultiplied(image: jax.Array) -> jax.Array:
    """Holds each pixel as one word, since XLA does not vectorize a division along so short an axis."""
    word = np.dtype(f"i{image.shape[-1]}")
    pixels = jax.lax.bitcast_convert_type(image, word).astype(np.int32)
    *shifts, alpha_shift = range(0, 8 * word.itemsize, 8)
    alpha = (pixels >> alpha_shift) & 255
    reciprocal = 1 / jnp.maximum(alpha, 1).astype(np.float32)
    result = alpha << alpha_shift
    for shift in shifts:
        # The added half keeps the quotient clear of whole numbers, so float32 floors it exactly.
        quotient = (((pixels >> shift) & 255).astype(np.float32) * 255 + 0.5) * reciprocal
        result |= jnp.minimum(quotient, 255).astype(np.int32) << shift
    return jax.lax.bitcast_convert_type(jnp.where(alpha == 0, pixels, result).astype(word), np.uint8)


@remembered
def _plan(
    shape: Shape,
    dtype: np.dtype,
    mode: str | None,
    size: Any,
    resample: Any,
    box: Any,
    alpha: Any,
    width_first: Any,
) -> tuple[Resampling, bool]:
    """The resize, and whether to weight colour by alpha around it."""
    rows, columns = planning.image_axes("image", shape)
    size = arguments.counted("size", arguments.lengths("size", size), 2, "(width, height)")
    width, height = planning.positive("size", size)
    planning.require_known("pillow_resize", shape[rows], shape[columns], width, height)
    name = arguments.named("resample", "bicubic" if resample is None else resample, _NAMES, _CONSTANTS)
    across, down = _spans(box, shape[columns], shape[rows])
    axes = [(columns, width, across), (rows, height, down)]
    rows_lost, columns_lost = shape[rows] - height, shape[columns] - width
    if not arguments.flag("width_first", width_first) and rows_lost > max(2 * columns_lost, 0):
        axes.reverse()
    is_cut_out = all(start.is_integer() and extent == length for _, length, (start, extent) in axes)
    axes = [
        (axis, length, span) for axis, length, span in axes if (length, *span) != (shape[axis], 0, length)
    ]
    copies = name == "nearest" or dtype == np.bool_ or mode in ("P", "PA")
    has_alpha = _ends_in_alpha(shape, dtype, mode, alpha) and not copies and bool(axes)

    if copies or is_cut_out:
        passes = [
            Pass(axis, Sampling(pillow_nearest, shape[axis], length, (span, dtype != np.uint16)))
            for axis, length, span in axes
        ]
        return planning.resampling(passes, dtype, dtype, copies=True), has_alpha
    is_bytes = dtype == np.uint8
    build = pillow_fixed_point if is_bytes else pillow_filtered
    rounding = Rounding(WEIGHT_BITS if is_bytes else 0, dtype) if is_integer(dtype) else None
    passes = [
        Pass(axis, Sampling(build, shape[axis], length, (_FILTERS[name], span)), rounding)
        for axis, length, span in axes
    ]
    if is_bytes:
        return Resampling(tuple(passes), np.dtype(np.int32), dtype), has_alpha
    return planning.resampling(passes, dtype, dtype, copies=False), False


def _ends_in_alpha(shape: Shape, dtype: np.dtype, mode: str | None, alpha: Any) -> bool:
    has_room = dtype == np.uint8 and len(shape) > 2 and shape[-1] in (2, 4)
    if alpha is None:
        return has_room and mode in (None, "LA", "RGBA")
    if arguments.flag("alpha", alpha) and not has_room:
        raise ValueError(
            f"alpha=True needs uint8 with 2 or 4 channels, got {dtype} of shape {shape}; leave it out"
        )
    return bool(alpha)


def _spans(box: Any, width: int, height: int) -> tuple[Span, Span]:
    if box is None:
        return (0.0, float(width)), (0.0, float(height))
    box = arguments.counted("box", arguments.reals("box", box), 4, "(left, upper, right, lower)")
    with np.errstate(over="ignore"):
        left, upper, right, lower = np.array(box, np.float32)
    if not (0 <= left <= right <= width and 0 <= upper <= lower <= height):
        raise ValueError(
            f"{box=} is not a region of the image; keep it in order and within {(0, 0, width, height)}"
        )
    return (float(left), float(right - left)), (float(upper), float(lower - upper))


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
