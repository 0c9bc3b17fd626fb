"""ONNX's Resize at opset 19, with the arithmetic of the `onnx` package's reference evaluator."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.conventions import planning, tables
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.casting import saturating_cast
from jaxops.core.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.limits import require_short
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling
from jaxops.resizing.taps import Sampling, TableArray, TapTable

_MODES = ("nearest", "linear", "cubic")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    _CROP,
)
_POLICIES = ("stretch", "not_larger", "not_smaller")


class _Crop(NamedTuple):
    """The first output's coordinate, and the share of the input that the outputs span."""

    start: float
    span: float


def onnx_resize(
    x: Any,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[Length] | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
) -> jax.Array:
    """ONNX's Resize at opset 19. The inputs and attributes are the operator's; an empty input is absent.

    >>> onnx_resize(features, scales=(1, 1, 2, 2), mode="linear")

    Args:
      x: the data, whose dtype the result keeps. Integers round to nearest even and saturate.
      roi: for "tf_crop_and_resize", each axis's start and then each axis's end, from 0 to 1.
        It counts as float32 unless it is an array of another float dtype.
      scales: a float32 factor for each of `axes`. A length becomes `floor(length * scale)` in float64.
      sizes: instead of `scales`, the new length of each.
      mode: "nearest", "linear" or "cubic".
      coordinate_transformation_mode: "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
        "align_corners", "asymmetric" or "tf_crop_and_resize".
      nearest_mode: "round_prefer_floor", "round_prefer_ceil", "floor" or "ceil".
      cubic_coeff_a: the cubic filter's slope at distance 1.
      antialias: whether to widen the filter on an axis that shrinks.
      exclude_outside: whether to drop taps outside the input, instead of repeating its edge.
      extrapolation_value: the result wherever `roi` leaves the input.
      keep_aspect_ratio_policy: "stretch", "not_larger" or "not_smaller", which say how to read `sizes`.
      axes: the axes that `roi`, `scales` and `sizes` describe, by default all.
    """
    x = arguments.as_array("x", x)
    geometry = (roi, scales, sizes, axes, coordinate_transformation_mode, keep_aspect_ratio_policy)
    options = (mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside, extrapolation_value)
    resampling, overhanging, fill = _plan(x.shape, x.dtype, *geometry, *options)
    if overhanging:
        return _resize_and_extrapolate(x, resampling, overhanging, fill)
    return apply_resampling(x, resampling)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resize_and_extrapolate(
    x: jax.Array, resampling: Resampling, overhanging: tuple[Pass, ...], fill: float
) -> jax.Array:
    resized = apply_resampling(x, resampling)
    value = saturating_cast(jnp.asarray(fill, np.float32), x.dtype)
    for each in overhanging:
        outside = _is_outside(each.sampling).reshape((-1,) + (1,) * (x.ndim - each.axis - 1))
        resized = jnp.where(outside, value, resized)
    return resized


@remembered
def _plan(
    shape: Shape,
    dtype: np.dtype,
    roi: Any,
    scales: Any,
    sizes: Any,
    axes: Any,
    transform: Any,
    policy: Any,
    mode: Any,
    nearest_mode: Any,
    cubic_coeff_a: Any,
    antialias: Any,
    exclude_outside: Any,
    extrapolation_value: Any,
) -> tuple[Resampling, tuple[Pass, ...], float]:
    """The resize, its passes that leave the input, and the value for those outputs."""
    mode = arguments.choice("mode", mode, _MODES)
    transform = arguments.choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    policy = arguments.choice("keep_aspect_ratio_policy", policy, _POLICIES)
    nearest_mode = arguments.choice("nearest_mode", nearest_mode, tables.NEAREST_RULES)
    cubic = filters.cubic(planning.cubic_coefficient("cubic_coeff_a", cubic_coeff_a))
    antialias = arguments.flag("antialias", antialias)
    exclude_outside = arguments.flag("exclude_outside", exclude_outside)
    fill = arguments.real("extrapolation_value", extrapolation_value, finite=False)
    if antialias and mode == "nearest":
        raise ValueError("antialias=1 needs a filter, but mode='nearest'; use mode 'linear' or 'cubic'")

    sizes, scales = _unless_empty("sizes", sizes), _unless_empty("scales", scales)
    targets = planning.targets(shape, sizes, scales, axes, operator.mul)
    if sizes is not None and policy != "stretch":
        targets = _keeping_aspect_ratio(shape, targets, policy)
    crops = _crops(shape, targets, _unless_empty("roi", roi)) if transform == _CROP else {}

    def sampling(axis: int, length: Length, scale: float | None) -> Sampling:
        geometry = scale, crops.get(axis, transform)
        if mode == "nearest":
            return Sampling(onnx_nearest, shape[axis], length, (*geometry, nearest_mode, exclude_outside))
        filter = cubic if mode == "cubic" else filters.TRIANGLE
        return Sampling(onnx_filtered, shape[axis], length, (*geometry, filter, antialias, exclude_outside))

    passes = [
        Pass(axis, sampling(axis, length, scale))
        for axis, (length, scale) in sorted(targets.items())
        if length != shape[axis] or scale not in (None, 1) or axis in crops
    ]
    resampling = planning.resampling(passes, dtype, dtype, copies=mode == "nearest")
    overhanging = tuple(each for each in passes if each.axis in crops and _is_outside(each.sampling).any())
    return resampling, overhanging, fill


def _unless_empty(name: str, value: Any) -> Any:
    return value if value is not None and arguments.entries(name, value) else None


def _keeping_aspect_ratio(shape: Shape, targets: dict[int, Any], policy: str) -> dict[int, Any]:
    lengths, sizes = [shape[axis] for axis in targets], [size for size, _ in targets.values()]
    planning.require_known(f"keep_aspect_ratio_policy={policy!r}", *lengths, *sizes)
    if 0 in lengths:
        raise ValueError(f"x of shape {shape} has no aspect ratio to keep; use the policy 'stretch'")
    scale = (min if policy == "not_larger" else max)(map(operator.truediv, sizes, lengths), default=1)
    return {axis: (math.floor(scale * shape[axis] + 0.5), scale) for axis in targets}


def _crops(shape: Shape, targets: dict[int, Any], roi: Any) -> dict[int, _Crop]:
    """The axes that are cropped or resized. The evaluator works these two numbers out in `roi`'s dtype."""
    expected = f"a start for each of axes={tuple(targets)}, and then an end for each"
    if roi is None:
        raise ValueError(f"coordinate_transformation_mode={_CROP!r} needs roi; give {expected}")
    values = arguments.counted("roi", arguments.reals("roi", roi), 2 * len(targets), expected)
    dtype = roi.dtype if getattr(roi, "dtype", None) in (np.float16, np.float64) else np.float32
    crops = {}
    with np.errstate(over="ignore", invalid="ignore"):
        for (axis, (length, _)), start, end in zip(
            targets.items(), *np.array(values, dtype).reshape(2, -1), strict=True
        ):
            if (start, end, length) == (0, 1, shape[axis]):
                continue
            planning.require_known(_CROP, shape[axis], length)
            require_short("the size", length)
            last = shape[axis] - 1
            middle = (end - start) * last / 2 if length == 1 else 0
            crops[axis] = _Crop(float(start * last) + float(middle), float(end - start))
    if not np.isfinite(list(crops.values())).all():
        raise ValueError(
            f"roi={values} overflows {np.dtype(dtype)}; its entries run from 0 to 1 across the input"
        )
    return crops


def _is_outside(sampling: Sampling) -> np.ndarray:
    coordinates = _coordinates(sampling.input_length, sampling.output_length, *sampling.options[:2])
    return ~_is_inside(coordinates, sampling.input_length)


def _is_inside(coordinates: np.ndarray, input_length: int) -> np.ndarray:
    return (coordinates >= 0) & (coordinates <= input_length - 1)


def _coordinates(input_length: Length, output_length: Length, scale: Any, transform: Any) -> TableArray:
    """Where each output samples the input. `transform` is a name or a `_Crop`."""
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    if isinstance(transform, _Crop):
        return outputs * transform.span * (before - 1) / max(after - 1, 1) + transform.start
    if transform in ("align_corners", _CROP):
        return outputs * (before - 1) / xp.maximum(after - 1, 1)
    scale = after / before if scale is None else scale
    if xp is jnp:
        # XLA would divide by multiplying with the reciprocal, which moves ties.
        scale = jax.lax.optimization_barrier(jnp.full_like(outputs, scale))
    if transform == "asymmetric":
        return outputs / scale
    offset = before / 2 * (1 - after / (scale * before)) if transform == "half_pixel_symmetric" else 0
    coordinates = offset + (outputs + 0.5) / scale - 0.5
    return coordinates * (after > 1) if transform == "pytorch_half_pixel" else coordinates


def onnx_nearest(
    input_length: Length, output_length: Length, scale: Any, transform: Any, rule: str, exclude_outside: bool
) -> TapTable:
    coordinates = _coordinates(input_length, output_length, scale, transform).clip(-1, input_length)
    pad = int(rule == "ceil")  # The evaluator pads by one, which can round a tiny excess away.
    indices = tables.rounded_index(coordinates + pad, rule) - pad
    if exclude_outside:
        return TapTable.picking(input_length, indices.astype(np.int64))
    return _without_fill(tables.picks(input_length, indices), coordinates, transform)


def onnx_filtered(
    input_length: Length,
    output_length: Length,
    scale: Any,
    transform: Any,
    filter: filters.Filter,
    antialias: bool,
    exclude_outside: bool,
) -> TapTable:
    _, before, after, _ = tables.axis_numbers(input_length, output_length)
    coordinates = _coordinates(input_length, output_length, scale, transform).clip(-1, input_length)
    width = tables.at_least_one(before / after if scale is None else 1 / scale) if antialias else 1.0
    table = tables.filtered(input_length, coordinates, filter, width)
    table = (table.without_overhang() if exclude_outside else table.repeating_edges()).normalized()
    return _without_fill(table, coordinates, transform)


def _without_fill(table: TapTable, coordinates: TableArray, transform: Any) -> TapTable:
    """Outputs outside a crop would all read an edge, and make every row of the transposed table as long."""
    if not isinstance(transform, _Crop):
        return table
    return replace(table, weights=table.weights * _is_inside(coordinates, table.input_length)[:, None])
