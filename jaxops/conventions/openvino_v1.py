"""OpenVINO's Interpolate-1, which is defined by its conversion to version 4."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.conventions.openvino import checked_pads, plan_interpolate
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.remembering import remembered
from jaxops.resizing import operands
from jaxops.resizing.resampling import Resampling

_MODES = {"current": ("nearest", "linear", "linear_onnx", "cubic"), "2020": ("nearest", "linear", "cubic")}
_MAX_LINEAR_RANK = 5


def interpolate_v1(
    x: Any,
    sizes: Sequence[Length],
    *,
    axes: Sequence[int],
    mode: str,
    align_corners: bool = True,
    antialias: bool = False,
    pads_begin: Sequence[int] | int = (),
    pads_end: Sequence[int] | int = (),
    conversion: str = "current",
) -> Any:
    """OpenVINO's Interpolate-1. `convert_interpolate_v1` describes the arguments after `x`.

    >>> interpolate_v1(features, (64, 64), axes=(2, 3), mode="linear")

    Args:
      x: an array, a `Blocked` or a `QTensor`, whose kind and dtype the result keeps.
    """
    x = operands.as_resizable("x", x)
    options = (axes, mode, align_corners, antialias, pads_begin, pads_end, conversion)
    return operands.resample(x, _plan(x.shape, x.dtype, sizes, *options))


def convert_interpolate_v1(
    shape: Sequence[Length],
    sizes: Sequence[Length],
    *,
    axes: Sequence[int],
    mode: str,
    align_corners: bool = True,
    antialias: bool = False,
    pads_begin: Sequence[int] | int = (),
    pads_end: Sequence[int] | int = (),
    conversion: str = "current",
) -> dict[str, Any]:
    """The keywords of the `interpolate` call that equals this Interpolate-1.

    Args:
      shape: the shape of the data.
      sizes: the new length of each of `axes`.
      axes: the axes to resize.
      mode: "nearest", "linear" or "cubic". The current conversion also takes "linear_onnx".
      align_corners: whether the first and last samples of input and output coincide.
      antialias: for "linear", whether to widen the filter on each axis that shrinks.
      pads_begin: zeros to put before the data: one entry per axis, or one number for every resized axis.
      pads_end: likewise, after the data.
      conversion: "current" follows today's OpenVINO, and "2020" that of November 2020. They differ in
        which sample nearest picks when it shrinks, and in linear's coordinates without `align_corners`.
    """
    options = (axes, mode, align_corners, antialias, pads_begin, pads_end, conversion)
    return _converted(arguments.lengths("shape", shape), sizes, *options)


@remembered
def _plan(shape: Shape, dtype: np.dtype, *options: Any) -> Resampling:
    return plan_interpolate(shape, dtype, scales=None, version=1, **_converted(shape, *options))


def _converted(
    shape: Shape,
    sizes: Any,
    axes: Any,
    mode: Any,
    align_corners: Any,
    antialias: Any,
    pads_begin: Any,
    pads_end: Any,
    conversion: Any,
) -> dict[str, Any]:
    rank = len(shape)
    conversion = arguments.named("conversion", conversion, {name: name for name in _MODES}, {2020: "2020"})
    mode = arguments.choice("mode", mode, _MODES[conversion])
    antialias = arguments.flag("antialias", antialias)
    axes = arguments.distinct_axes("axes", axes, rank)
    sizes = arguments.lengths("sizes", sizes)
    arguments.counted("sizes", sizes, len(axes), f"one for each of {axes=}")
    pads_begin = _expanded_pads("pads_begin", pads_begin, shape, axes)
    pads_end = _expanded_pads("pads_end", pads_end, shape, axes)

    if mode == "linear" and rank > _MAX_LINEAR_RANK:
        raise ValueError(
            f"mode='linear' has no conversion above rank {_MAX_LINEAR_RANK}, got shape {shape}; "
            "call interpolate instead"
        )
    # OpenVINO converts to linear_onnx even with antialias, which that mode ignores.
    if mode == "linear" and rank < _MAX_LINEAR_RANK and not antialias:
        mode = "linear_onnx"

    is_plain_image = rank == 4 and set(axes) == {2, 3}
    is_padded = any(pads_begin + pads_end)
    if arguments.flag("align_corners", align_corners):
        transform = "align_corners"
    elif conversion == "current" and mode.startswith("linear") and not is_padded and not is_plain_image:
        transform = "half_pixel"
    else:
        transform = "asymmetric"
    return {
        "mode": mode,
        "sizes": sizes,
        "axes": axes,
        "coordinate_transformation_mode": transform,
        "nearest_mode": "simple" if conversion == "current" else "floor",
        "antialias": antialias,
        "pads_begin": pads_begin,
        "pads_end": pads_end,
        "cube_coeff": -0.75,
    }


def _expanded_pads(name: str, value: Any, shape: Shape, axes: tuple[int, ...]) -> tuple[int, ...]:
    pads = arguments.lengths(name, value)
    if len(pads) == 1:
        pads = tuple(pads[0] if axis in axes else 0 for axis in range(len(shape)))
    return checked_pads(name, pads, shape)
