"""OpenVINO's Interpolate, versions 4 and 11."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops.conventions import pillow, planning, tables
from jaxops.conventions.tables import single
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.casting import is_integer
from jaxops.core.remembering import remembered
from jaxops.resizing import filters, operands
from jaxops.resizing.limits import require_short
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling, TableArray, TapTable, array_module

_PILLOW_MODES = {"bilinear_pillow", "bicubic_pillow"}
_MODES = ("nearest", "linear", "linear_onnx", "cubic", "bilinear_pillow", "bicubic_pillow")
_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners")
_NEAREST_MODES = (*tables.NEAREST_RULES, "simple")
_SCALE_EPSILON = np.float32(1e-6)


class Geometry(NamedTuple):
    """The first option of every `Sampling` that is made here. Rewrite rules read it too."""

    transform: str
    scale: float | None  # None where sizes were given
    pad_begin: int
    pad_end: int
    version: int
    axes: tuple[int, ...]  # all that the call names, even if they keep their length


def interpolate(
    x: Any,
    *,
    mode: str,
    sizes: Sequence[Length] | None = None,
    scales: Sequence[float] | None = None,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: bool = False,
    pads_begin: Sequence[int] = (),
    pads_end: Sequence[int] = (),
    cube_coeff: float = -0.75,
) -> Any:
    """OpenVINO's Interpolate-4 and Interpolate-11.

    >>> interpolate(features, mode="linear_onnx", scales=(2, 2), axes=(2, 3))

    Args:
      x: an array, a `Blocked` or a `QTensor`, whose kind and dtype the result keeps. Integers round to
        nearest even and saturate; the Pillow modes round half away from zero after each axis.
      mode: "nearest", "linear", "linear_onnx", "cubic", "bilinear_pillow" or "bicubic_pillow".
      sizes: the new length of each of `axes`.
      scales: instead of `sizes`, a factor for each. A padded length becomes
        `trunc(length * (scale + 1e-6))` in float32, and coordinates use the factor as given.
      axes: the axes to resize, by default all. The Pillow modes take two: height, then width.
      coordinate_transformation_mode: "half_pixel", "pytorch_half_pixel", "asymmetric",
        "tf_half_pixel_for_nn" or "align_corners". The Pillow modes have coordinates of their own.
      nearest_mode: for "nearest": "round_prefer_floor", "round_prefer_ceil", "floor", "ceil" or "simple".
      antialias: for "linear", whether to widen the filter on each axis that shrinks.
      pads_begin: zeros to put before the data ahead of resizing, with one entry per axis of `x`.
      pads_end: likewise, after the data.
      cube_coeff: for "cubic" and "bicubic_pillow", the filter's slope at distance 1. Pillow uses -0.5.
    """
    x = operands.as_resizable("x", x)
    geometry = (sizes, scales, axes, coordinate_transformation_mode, pads_begin, pads_end)
    plan = _remembered_plan(x.shape, x.dtype, *geometry, mode, nearest_mode, antialias, cube_coeff)
    return operands.resample(x, plan)


def plan_interpolate(
    shape: Shape,
    dtype: np.dtype,
    sizes: Any,
    scales: Any,
    axes: Any,
    coordinate_transformation_mode: Any,
    pads_begin: Any,
    pads_end: Any,
    mode: Any,
    nearest_mode: Any,
    antialias: Any,
    cube_coeff: Any,
    version: int = 11,
) -> Resampling:
    """Checks the arguments of `interpolate`, and describes that call."""
    mode = arguments.choice("mode", mode, _MODES)
    transform = arguments.choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMS
    )
    nearest_mode = arguments.choice("nearest_mode", nearest_mode, _NEAREST_MODES)
    antialias = arguments.flag("antialias", antialias)
    cube_coeff = planning.cubic_coefficient("cube_coeff", cube_coeff)
    begins, ends = checked_pads("pads_begin", pads_begin, shape), checked_pads("pads_end", pads_end, shape)
    padded = tuple(length + begin + end for length, begin, end in zip(shape, begins, ends, strict=True))
    for length, with_pads in zip(shape, padded, strict=True):
        if isinstance(with_pads, int) and with_pads != length:
            require_short("padding", with_pads)
    targets = planning.targets(padded, sizes, scales, axes, _scaled_length)

    def sampling(axis: int, build: Callable[..., TapTable], *options: Hashable) -> Sampling:
        length, scale = targets.get(axis, (padded[axis], None))
        geometry = Geometry(transform, scale, begins[axis], ends[axis], version, tuple(targets))
        return Sampling(build, shape[axis], length, (geometry, *options))

    resized = [axis for axis, (length, _) in targets.items() if length != padded[axis]]
    if mode in _PILLOW_MODES:
        if len(targets) != 2:
            raise ValueError(
                f"{mode=} resizes exactly two axes, got axes={tuple(targets)}; "
                "name the height and width axes, and give sizes or scales for those alone"
            )
        filter = filters.TRIANGLE if mode == "bilinear_pillow" else filters.cubic(cube_coeff)
        rounding = Rounding(saturate_to=dtype) if is_integer(dtype) else None
        passes = [Pass(axis, sampling(axis, openvino_pillow, filter), rounding) for axis in reversed(resized)]
    else:
        recipes: dict[str, tuple[Any, ...]] = {
            "nearest": (openvino_nearest, nearest_mode),
            "linear": (openvino_linear, antialias),
            "linear_onnx": (openvino_linear_onnx,),
            "cubic": (openvino_cubic, cube_coeff),
        }
        passes = [Pass(axis, sampling(axis, *recipes[mode])) for axis in sorted(resized)]
    only_padded = [axis for axis in range(len(shape)) if axis not in resized and begins[axis] + ends[axis]]
    passes += [Pass(axis, sampling(axis, openvino_padding)) for axis in only_padded]
    return planning.resampling(passes, dtype, dtype, copies=mode == "nearest")


_remembered_plan = remembered(plan_interpolate)


def checked_pads(name: str, value: Any, shape: Shape) -> tuple[int, ...]:
    """One pad for each axis."""
    pads = arguments.lengths(name, value)
    planning.require_known(name, *pads)
    if not any(pads):
        return (0,) * len(shape)
    return arguments.counted(name, pads, len(shape), f"one for each axis of shape {shape}, or none")


def _scaled_length(length: int, scale: float) -> Any:
    scaled = np.float32(length) * (np.float32(scale) + _SCALE_EPSILON)
    if scale < _SCALE_EPSILON and scaled >= 1:
        raise ValueError(f"scales={scale} is smaller than the rounding allowance of 1e-6; pass sizes instead")
    return length if scale == 1 else scaled


def _on_padded_axis(build: Callable[..., TapTable]) -> Callable[..., TapTable]:
    """Lets a builder see the padded length. Taps on the pads then vanish, so no padded copy is made."""

    @functools.wraps(build)
    def unpadded(input_length: Length, output_length: Length, geometry: Geometry, *options: Any) -> TapTable:
        table = build(input_length + geometry.pad_begin + geometry.pad_end, output_length, geometry, *options)
        return table.unpadded(geometry.pad_begin, geometry.pad_end)

    return unpadded


def _coordinates(input_length: Length, output_length: Length, geometry: Geometry) -> tuple[TableArray, Any]:
    """Where each output samples the input, and the scale in use."""
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    transform, scale = geometry.transform, geometry.scale
    step = single(single(after) / single(before)) if scale is None else single(scale)
    outputs = single(outputs)
    if transform == "align_corners":
        coordinates = single(outputs * single(single(before - 1) / single(xp.maximum(after - 1, 1))))
    elif transform == "asymmetric":
        coordinates = single(outputs / step)
    else:
        coordinates = single(single(outputs + 0.5) / step)
        if transform != "tf_half_pixel_for_nn":
            coordinates = single(coordinates - 0.5)
        if transform == "pytorch_half_pixel":
            coordinates = coordinates * (after > 1)
    return xp.where((step == 1) | (before == after), outputs, coordinates), step


@_on_padded_axis
def openvino_nearest(input_length: Length, output_length: Length, geometry: Geometry, rule: str) -> TapTable:
    coordinates, step = _coordinates(input_length, output_length, geometry)
    if rule != "simple":
        return tables.picks(input_length, tables.rounded_index(coordinates, rule))
    xp = coordinates.__array_namespace__()
    return tables.picks(input_length, xp.where(step < 1, xp.ceil(coordinates), xp.trunc(coordinates)))


@_on_padded_axis
def openvino_linear(
    input_length: Length, output_length: Length, geometry: Geometry, antialias: bool
) -> TapTable:
    coordinates, step = _coordinates(input_length, output_length, geometry)
    # OpenVINO also narrows the filter on an axis that grows, where it can then miss every sample.
    width = tables.at_least_one(1 / step) if antialias else 1.0
    return tables.filtered(input_length, coordinates, filters.TRIANGLE, width).without_overhang().normalized()


@_on_padded_axis
def openvino_linear_onnx(input_length: Length, output_length: Length, geometry: Geometry) -> TapTable:
    return tables.linear(input_length, _coordinates(input_length, output_length, geometry)[0])


@_on_padded_axis
def openvino_cubic(input_length: Length, output_length: Length, geometry: Geometry, a: float) -> TapTable:
    return tables.cubic(input_length, _coordinates(input_length, output_length, geometry)[0], a)


@_on_padded_axis
def openvino_pillow(
    input_length: Length, output_length: Length, geometry: Geometry, filter: filters.Filter
) -> TapTable:
    return pillow.pillow_filtered(input_length, output_length, filter)


@_on_padded_axis
def openvino_padding(input_length: Length, output_length: Length, geometry: Geometry) -> TapTable:
    return TapTable.picking(input_length, array_module(output_length).arange(output_length))
