"""TensorFlow's `tf.image.resize`, and the resize ops of TensorFlow 1."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxops.conventions import planning, tables
from jaxops.conventions.tables import single
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.filters import Filter
from jaxops.resizing.limits import require_short
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling
from jaxops.resizing.taps import Sampling, TableArray, TapTable

_CUBIC_STEPS = 1024  # The bicubic op looks its weights up in a table this fine.


def _gaussian(distance: TableArray) -> TableArray:
    xp = distance.__array_namespace__()
    return xp.where(distance < 1.5, xp.exp(-2 * distance**2), 0)


def _mitchell(u: TableArray) -> TableArray:
    near, far = (21 * u - 36) * u**2 + 16, (2 - u) ** 2 * (8 - 7 * u)
    return u.__array_namespace__().where(u < 1, near, far) / 18


_FILTERS = {
    "bilinear": filters.TRIANGLE,
    "bicubic": filters.cubic(-0.5),
    "lanczos3": filters.lanczos(3),
    "lanczos5": filters.lanczos(5),
    "gaussian": Filter("gaussian", 2, _gaussian),
    "mitchellcubic": Filter("mitchellcubic", 2, _mitchell),
}
_BLURRING = ("gaussian", "mitchellcubic")
_V1_CONSTANTS = dict(enumerate(("bilinear", "nearest", "bicubic", "area")))
_V1_METHODS = {**{name: name for name in _V1_CONSTANTS.values()}, "nearest_neighbor": "nearest"}
_METHODS = {**_V1_METHODS, **{name: name for name in _FILTERS}}


def tf_resize(
    images: Any,
    size: Sequence[Length],
    method: str = "bilinear",
    antialias: bool = False,
    *,
    preserve_aspect_ratio: bool = False,
) -> jax.Array:
    """`tf.image.resize`. The result is float32, except that nearest keeps the dtype.

    Args:
      images: (H, W, C), or a batch of shape (..., H, W, C).
      size: the new (height, width).
      method: "bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian" or "mitchellcubic".
      antialias: whether to widen the filter on an axis that shrinks. Nearest and area have no filter.
      preserve_aspect_ratio: whether to scale both axes alike, so that the result fits within `size`.
    """
    images = arguments.as_array("images", images)
    plan = _plan(images.shape, images.dtype, size, method, antialias, preserve_aspect_ratio)
    return apply_resampling(images, plan)


def tf_v1_resize(
    images: Any,
    size: Sequence[Length],
    method: str | int = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    *,
    preserve_aspect_ratio: bool = False,
) -> jax.Array:
    """`tf.compat.v1.image.resize` and the ops behind it. The result is float32, except for nearest.

    Args:
      images: (H, W, C), or a batch of shape (..., H, W, C).
      size: the new (height, width).
      method: "bilinear", "nearest", "bicubic" or "area", or a constant of `tf.compat.v1.image.ResizeMethod`.
      align_corners: whether the first and last samples of input and output coincide.
      half_pixel_centers: whether to use the coordinates of TensorFlow 2. Without either option, the first
        samples coincide, which shifts the image.
      preserve_aspect_ratio: whether to scale both axes alike, so that the result fits within `size`.
    """
    images = arguments.as_array("images", images)
    options = (method, align_corners, half_pixel_centers, preserve_aspect_ratio)
    return apply_resampling(images, _plan_v1(images.shape, images.dtype, size, *options))


@remembered
def _plan(shape: Shape, dtype: np.dtype, size: Any, method: Any, antialias: Any, preserve: Any) -> Resampling:
    method = arguments.named("method", method, _METHODS)
    antialias = arguments.flag("antialias", antialias)
    if method in _FILTERS and (antialias or method not in _V1_METHODS):
        return _resampling(shape, dtype, size, preserve, method, tf_filtered, (_FILTERS[method], antialias))
    return _plan_v1(shape, dtype, size, method, False, method != "area", preserve)


@remembered
def _plan_v1(
    shape: Shape, dtype: np.dtype, size: Any, method: Any, align_corners: Any, half_pixel: Any, preserve: Any
) -> Resampling:
    method = arguments.named("method", method, _V1_METHODS, _V1_CONSTANTS)
    align_corners = arguments.flag("align_corners", align_corners)
    half_pixel = arguments.flag("half_pixel_centers", half_pixel)
    if half_pixel and (align_corners or method == "area"):
        other = "align_corners=True" if align_corners else "method='area'"
        raise ValueError(f"half_pixel_centers=True cannot be combined with {other}; drop one of them")
    build = {"bilinear": tf_bilinear, "nearest": tf_nearest, "bicubic": tf_bicubic, "area": tf_area}[method]
    return _resampling(shape, dtype, size, preserve, method, build, (align_corners, half_pixel))


def _resampling(
    shape: Shape,
    dtype: np.dtype,
    size: Any,
    preserve_aspect_ratio: Any,
    method: str,
    build: Callable[..., TapTable],
    options: tuple[Hashable, ...],
) -> Resampling:
    if len(shape) < 3:
        raise ValueError(f"images has shape {shape}; pass (H, W, C) or (N, H, W, C), with C = 1 for grey")
    size = arguments.counted("size", arguments.lengths("size", size), 2, "(height, width)")
    if arguments.flag("preserve_aspect_ratio", preserve_aspect_ratio):
        planning.require_known("preserve_aspect_ratio", *shape[-3:-1], *size)
        lengths = np.array(planning.positive("images", shape[-3:-1]), np.float32)
        require_short("size", max(size))
        size = tuple(map(round, (np.array(size, np.float32) / lengths).min() * lengths))
    passes = [
        Pass(axis, Sampling(build, shape[axis], length, options))
        for axis, length in enumerate(planning.positive("size", size), len(shape) - 3)
        if length != shape[axis] or method in _BLURRING
    ]
    copies = method == "nearest"
    return planning.resampling(passes, dtype, dtype if copies else np.dtype(np.float32), copies=copies)


def _positions(
    input_length: Length, output_length: Length, align_corners: bool, offset: float
) -> tuple[TableArray, Any]:
    """`(output + offset) * step` for each output, and that step."""
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    corner = xp.where(after > 1, int(align_corners), 0)
    step = single(single(before - corner) / single(after - corner))
    return single(single(outputs + offset) * step), step


def _centres(
    input_length: Length, output_length: Length, align_corners: bool, half_pixel: bool
) -> TableArray:
    offset = 0.5 * half_pixel
    return single(_positions(input_length, output_length, align_corners, offset)[0] - offset)


def tf_nearest(
    input_length: Length, output_length: Length, align_corners: bool, half_pixel: bool
) -> TapTable:
    positions, _ = _positions(input_length, output_length, align_corners, 0.5 * half_pixel)
    rule = "round_prefer_ceil" if align_corners else "floor"
    return tables.picks(input_length, tables.rounded_index(positions, rule))


def tf_bilinear(
    input_length: Length, output_length: Length, align_corners: bool, half_pixel: bool
) -> TapTable:
    return tables.linear(input_length, _centres(input_length, output_length, align_corners, half_pixel))


def tf_bicubic(
    input_length: Length, output_length: Length, align_corners: bool, half_pixel: bool
) -> TapTable:
    centres = _centres(input_length, output_length, align_corners, half_pixel)
    centres = (centres * _CUBIC_STEPS).round() / _CUBIC_STEPS
    if half_pixel:
        return tables.filtered(input_length, centres, _FILTERS["bicubic"]).without_overhang().normalized()
    return tables.cubic(input_length, centres, -0.75)


def tf_area(input_length: Length, output_length: Length, align_corners: bool, half_pixel: bool) -> TapTable:
    starts, step = _positions(input_length, output_length, align_corners, 0)
    stops, _ = _positions(input_length, output_length, align_corners, 1)
    xp = starts.__array_namespace__()
    table = tables.overlaps(input_length, starts, stops, step)
    # A cell that lies inside one input copies it, whatever rounding did to the cell's length.
    encloses = (table.indices < starts[:, None]) & (table.indices + 1 > stops[:, None])
    # One input with aligned corners has a step of zero, for which TensorFlow gives NaN.
    weights = xp.where(step > 0, table.weights / xp.where(step > 0, step, 1), table.indices == 0)
    return replace(table, weights=xp.where(encloses, 1, weights)).repeating_edges()


def tf_filtered(input_length: Length, output_length: Length, filter: Filter, antialias: bool) -> TapTable:
    """The ScaleAndTranslate op."""
    _, before, after, outputs = tables.axis_numbers(input_length, output_length)
    step = single(1 / single(single(after) / single(before)))
    width = tables.at_least_one(step) if antialias else 1.0
    centres = single(single(outputs + 0.5) * step) - 0.5
    indices = tables.window(input_length, centres, filter.radius, width)
    # The Gaussian stops abruptly, so even the rounding of its argument shows.
    weights = filter(single(single(indices - centres[:, None]) * single(1 / width)))
    return TapTable(input_length, indices[:, 0], weights).without_overhang().normalized()
