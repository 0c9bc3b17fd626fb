"""`jaxops.resize`."""

import math
import numbers
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxops.core import arguments
from jaxops.core.arguments import Length
from jaxops.core.remembering import remembered
from jaxops.resizing import filters, sampling
from jaxops.resizing.axes import implied_axes, pillow_axes
from jaxops.resizing.dtypes import checked_accumulator
from jaxops.resizing.limits import require_short
from jaxops.resizing.operands import as_resizable, resample, spatial_axes
from jaxops.resizing.resampling import Pass, Resampling
from jaxops.resizing.taps import Sampling

_FILTERS = {
    "linear": filters.TRIANGLE,
    "cubic": filters.cubic(-0.5),
    "lanczos3": filters.lanczos(3),
    "lanczos5": filters.lanczos(5),
}
_UNFILTERED = {"nearest": sampling.nearest, "area": sampling.area}
_ALIASES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic", "tricubic": "cubic"}
MODES = ("nearest", *_FILTERS, "area")
_NAMES = {mode: mode for mode in MODES} | _ALIASES


def resize(
    x: Any,
    size: Sequence[Length] | Length | None = None,
    *,
    scale: Sequence[float] | float | None = None,
    axes: Sequence[int] | int | None = None,
    mode: str = "linear",
    antialias: bool = True,
    align_corners: bool = False,
    dtype: DTypeLike | None = None,
) -> Any:
    """Resizes `x`, with the filters, half-pixel centres and borders of `jax.image.resize`.

    >>> resize(photos, (224, 224), dtype="float32")             # (N, H, W, 3)
    >>> resize(features, scale=2, axes=(2, 3), mode="nearest")  # (N, C, H, W)

    Args:
      x: an array, a `Blocked`, a `QTensor`, or anything that NumPy can read, such as a Pillow image.
        Gradients flow to it; every other argument is static.
      size: the new length of each resized axis.
      scale: instead of `size`, a factor for each resized axis, or one for them all.
        A length becomes `floor(length * scale + 1e-6)`, and it is an error if that empties an axis.
      axes: the axes to resize. The default is all of them if `size` has an entry for each, or else
        the spatial axes of a `Blocked` or a Pillow image, or those just before a last axis that is plainly
        colour: at most 4 long, and shorter than its neighbour. One number as `scale` resizes both axes
        of a grey (H, W) image. Any other layout needs `axes`.
      mode: "nearest", "linear", "cubic", "lanczos3", "lanczos5" or "area". As in jax.image, "bilinear" and
        "trilinear" mean "linear", and "bicubic" and "tricubic" mean "cubic".
      antialias: whether to widen the filter on an axis that shrinks. Nearest and area have no filter.
      align_corners: whether the first and last samples of input and output coincide.
      dtype: the result's dtype, by default that of `x`. Integers round to nearest even and saturate.
        With a `QTensor`, a float dtype gives plain real values.

    Returns:
      A JAX array, or a `Blocked` or `QTensor` with the layout and parameters of `x`.
    """
    spatial = pillow_axes(x)
    x = as_resizable("x", x)
    spatial = spatial or spatial_axes(x)
    resampling = plan_resize(
        x.shape, x.dtype, size, scale, axes, mode, antialias, align_corners, dtype, spatial
    )
    if axes is None and x.ndim > 2 and isinstance(size, numbers.Integral):
        warnings.warn(
            f"size={size} resizes only axis {x.ndim - 2} of shape {x.shape}; "
            f"pass size=({size}, {size}) for a square image, or size=({size},) if one axis is meant",
            stacklevel=2,
        )
    return resample(x, resampling)


@remembered
def plan_resize(
    shape: tuple[Length, ...],
    input_dtype: np.dtype,
    size: Any,
    scale: Any,
    axes: Any,
    mode: Any,
    antialias: Any,
    align_corners: Any,
    dtype: Any,
    spatial: tuple[int, ...] | None = None,
) -> Resampling:
    """Checks the arguments of `resize`, and describes that call."""
    mode = arguments.named("mode", mode, _NAMES)
    antialias = arguments.flag("antialias", antialias)
    align_corners = arguments.flag("align_corners", align_corners)
    dtype = input_dtype if dtype is None else arguments.as_dtype("dtype", dtype)

    def sampled(before: Length, after: Length) -> Sampling:
        if mode in _FILTERS:
            return Sampling(sampling.filtered, before, after, (align_corners, _FILTERS[mode], antialias))
        return Sampling(_UNFILTERED[mode], before, after, (align_corners,))

    passes = tuple(
        Pass(axis, sampled(shape[axis], length))
        for axis, length in sorted(_new_lengths(shape, size, scale, axes, spatial).items())
        if length != shape[axis]
    )
    return Resampling(passes, checked_accumulator(input_dtype, dtype, copies=mode == "nearest"), dtype)


def _new_lengths(
    shape: tuple[Length, ...], size: Any, scale: Any, axes: Any, spatial: tuple[int, ...] | None
) -> dict[int, Length]:
    if (size is None) == (scale is None):
        raise ValueError(f"pass exactly one of size and scale, got size={size!r} and scale={scale!r}")
    if not shape:
        raise ValueError("x is a scalar, which has no axis to resize; pass an array of rank 1 or more")
    if size is not None:
        values, call, one_for_all = arguments.lengths("size", size), f"size={size!r}", False
    else:
        values, call = arguments.scale_factors("scale", scale), f"scale={scale!r}"
        one_for_all = np.ndim(scale) == 0
    if axes is None:
        axes = implied_axes(shape, None if one_for_all and len(shape) > 1 else len(values), call, spatial)
    axes = arguments.distinct_axes("axes", axes, len(shape))
    if one_for_all:
        values *= len(axes)
    if len(values) != len(axes):
        raise ValueError(f"{call} does not match axes={axes}; give one entry per resized axis")
    if size is None:
        values = tuple(_scaled(shape[axis], factor) for axis, factor in zip(axes, values, strict=True))
    return dict(zip(axes, values, strict=True))


def _scaled(length: Length, factor: float) -> Length:
    if isinstance(length, int):
        require_short(f"scale={factor} on length {length}", length * factor)
        scaled = math.floor(length * factor + 1e-6)
        if length and not scaled:
            raise ValueError(
                f"scale={factor} leaves nothing of an axis of length {length}; "
                f"use a scale of at least 1/{length}, or pass size"
            )
        return scaled
    ratio = Fraction(factor).limit_denominator(1000)
    if not math.isclose(ratio, factor, rel_tol=1e-15):
        raise ValueError(
            f"scale={factor} is no simple fraction, so it cannot scale the symbolic length {length}; "
            "pass size instead"
        )
    return length * ratio.numerator // ratio.denominator
