"""OpenCV's `resize`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.conventions import planning, tables
from jaxops.conventions.pillow import pillow_nearest
from jaxops.conventions.tables import single
from jaxops.core import arguments
from jaxops.core.arguments import Shape
from jaxops.core.casting import is_integer
from jaxops.core.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.limits import require_short
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling, TapTable

_CONSTANTS = dict(
    enumerate(("nearest", "linear", "cubic", "area", "lanczos4", "linear_exact", "nearest_exact"))
)
_NAMES = {prefix + name: name for prefix in ("", "inter_") for name in _CONSTANTS.values()}
_FILTERS = {"linear": filters.TRIANGLE, "cubic": filters.cubic(-0.75), "lanczos4": filters.lanczos(4)}
# OpenCV's x86 builds hand linear and cubic to Intel IPP, whose coordinates are float64, given these channel
# counts and an input with at least as many rows and columns as the filter has taps.
_IPP_CHANNELS = (1, 3, 4)
_MAX_VECTOR_CHANNELS = 4
_THINNEST_OVERLAP = 1e-3


def opencv_resize(
    src: Any,
    dsize: Sequence[int] | None,
    dst: None = None,
    fx: float | None = 0,
    fy: float | None = 0,
    interpolation: str | int | None = "linear",
) -> jax.Array:
    """`cv2.resize`. The two exact modes give OpenCV's bits, and other 8-bit results are within one level.

    >>> opencv_resize(frames, (640, 384), interpolation="area")  # (N, H, W, 3) to (N, 384, 640, 3)

    Args:
      src: (H, W) or (..., H, W, C), whose dtype and rank the result keeps. A batch has at most 4 channels,
        and a grey one is (N, H, W, 1).
      dsize: the new (width, height). None or (0, 0) leaves the size to `fx` and `fy`.
      dst: only None, since JAX cannot write into an array. It keeps the later arguments in OpenCV's places.
      fx: the factor for the width, which is rounded to nearest even. Coordinates use it as given.
        None means 0. As in OpenCV, the factors count only if `dsize` gives no size.
      fy: likewise, for the height.
      interpolation: one of OpenCV's constants, or its name with or without "INTER_": "nearest", "linear",
        "cubic", "area", "lanczos4", "linear_exact" or "nearest_exact". None means "linear".
    """
    _require_no_dst(dst)
    src = arguments.as_array("src", src)
    resampling, rim = _plan(src.shape, src.dtype, dsize, fx, fy, interpolation)
    if rim or (resampling.dtype != src.dtype):
        return _resize_exactly(src, resampling, rim)
    return apply_resampling(src, resampling)


def _require_no_dst(dst: Any) -> None:
    if getattr(dst, "ndim", 0):
        raise TypeError(
            f"dst is an array of shape {tuple(dst.shape)}, but JAX cannot write into one; "
            "pass dst=None, and use the result"
        )
    # OpenCV takes a number here and drops it, which is seldom what its caller meant.
    if dst is not None:
        raise TypeError(
            f"{dst=} must be None, as the arguments are (src, dsize, dst, fx, fy, interpolation); "
            "put None third, or pass fx, fy and interpolation by name"
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resize_exactly(src: jax.Array, resampling: Resampling, rim: Resampling | None) -> jax.Array:
    """The cases of linear_exact that one resampling cannot express."""
    # Ties go upward, which for signed data is so only once it is moved into the unsigned range.
    lowest = np.array(jnp.iinfo(src.dtype).min, src.dtype)
    resized = apply_resampling((src ^ lowest).view(resampling.dtype), resampling).view(src.dtype) ^ lowest
    if rim is None:
        return resized
    averaged = apply_resampling(src, rim)
    for each in rim.passes:
        whole_cells = jax.lax.broadcasted_iota(np.int32, resized.shape, each.axis) < src.shape[each.axis] // 2
        resized = jnp.where(whole_cells, resized, averaged)
    return resized


@remembered
def _plan(
    shape: Shape, dtype: np.dtype, dsize: Any, fx: Any, fy: Any, interpolation: Any
) -> tuple[Resampling, Resampling | None]:
    """The resize, and any other that gives the outputs whose cells overhang the input."""
    axes = planning.image_axes("src", shape, any_channels=True)
    interpolation = "linear" if interpolation is None else interpolation
    mode = arguments.named("interpolation", interpolation, _NAMES, _CONSTANTS)
    before, channels = tuple(shape[axis] for axis in axes), shape[-1] if len(shape) > 2 else 1
    planning.require_known("opencv_resize", *before, channels)
    after, steps = _targets(before, dsize, fx, fy)

    def resampling(build: Callable[..., TapTable], *options: Hashable) -> Resampling:
        passes = (
            Pass(axis, Sampling(build, shape[axis], length, (step, *options)))
            for axis, length, step in zip(axes, after, steps, strict=True)
            if before != after
        )
        return planning.resampling(passes, dtype, dtype, copies=mode.startswith("nearest"))

    if mode.startswith("nearest"):
        return resampling(opencv_nearest if mode == "nearest" else opencv_nearest_exact), None
    if mode == "area":
        return resampling(opencv_area if min(steps) >= 1 else opencv_growing_area), None
    if mode != "linear_exact" or not is_integer(dtype) or before == after:
        filter = _FILTERS[mode.removesuffix("_exact")]
        has_ipp_type = mode.startswith("linear") or (mode == "cubic" and dtype != np.float64)
        is_double = has_ipp_type and channels in _IPP_CHANNELS and min(before) >= 2 * filter.radius
        return resampling(opencv_filtered, filter, is_double), None

    # Halving both axes is done as an area resize, whose slower paths round ties to even.
    averaging = resampling(opencv_area) if steps == (2, 2) and channels != 2 else None
    if averaging and channels > _MAX_VECTOR_CHANNELS:
        return averaging, None
    overhangs = any(2 * new > old for old, new in zip(before, after, strict=True))
    bits = 8 if dtype == np.uint8 else max(16, 8 * dtype.itemsize)
    down, across = resampling(opencv_linear_exact, bits).passes
    exact = Resampling(
        (down, replace(across, rounding=Rounding(2 * bits))),
        np.dtype(np.int32 if dtype == np.uint8 else np.float64),
        np.dtype(f"u{dtype.itemsize}"),
    )
    return exact, averaging if overhangs else None


def _targets(before: Shape, dsize: Any, fx: Any, fy: Any) -> tuple[Shape, tuple[float, ...]]:
    """The new height and width, and the distance between outputs along each."""
    factors = arguments.real("fy", 0 if fy is None else fy), arguments.real("fx", 0 if fx is None else fx)
    dsize = () if dsize is None else arguments.lengths("dsize", dsize)
    planning.require_known("opencv_resize", *dsize)
    planning.positive("src", before)
    if dsize and all(arguments.counted("dsize", dsize, 2, "(width, height)")):
        after = dsize[::-1]
        require_short("dsize", max(after))
        return after, tuple(1 / (new / old) for old, new in zip(before, after, strict=True))
    if min(factors) <= 0:
        raise ValueError(
            f"{dsize=}, {fx=} and {fy=} give no size; pass a positive (width, height), or both factors"
        )
    after = tuple(
        planning.scaled_length(name, length, factor, lambda length, factor: round(length * factor))
        for name, length, factor in zip(("fy", "fx"), before, factors, strict=True)
    )
    return planning.positive(f"{fx=} with {fy=}", after), tuple(1 / factor for factor in factors)


def opencv_nearest(input_length: int, output_length: int, step: float) -> TapTable:
    return tables.picks(input_length, np.floor(np.arange(output_length) * step))


def opencv_nearest_exact(input_length: int, output_length: int, step: float) -> TapTable:
    return pillow_nearest(input_length, output_length, (0, input_length), adds_steps=True)


def opencv_filtered(
    input_length: int, output_length: int, step: float, filter: filters.Filter, is_double: bool
) -> TapTable:
    centres = tables.precision(is_double)((np.arange(output_length) + 0.5) * step - 0.5)
    return tables.filtered(input_length, centres, filter).repeating_edges().normalized()


def opencv_linear_exact(input_length: int, output_length: int, step: float, bits: int) -> TapTable:
    centres = np.rint((step * (np.arange(output_length) + 0.5) - 0.5) * 2**bits) / 2**bits
    return tables.in_fixed_point(tables.linear(input_length, centres), bits)


def opencv_area(input_length: int, output_length: int, step: float) -> TapTable:
    starts = np.arange(output_length) * step
    table = tables.overlaps(input_length, starts, starts + step, step).without_overhang()
    weights = np.where(table.weights > _THINNEST_OVERLAP, table.weights, 0)
    return replace(table, weights=weights / np.minimum(step, input_length - starts)[:, None])


def opencv_growing_area(input_length: int, output_length: int, step: float) -> TapTable:
    outputs = np.arange(output_length)
    first = np.floor(outputs * step)
    excess = single(outputs + 1 - (first + 1) * (1 / step))
    return tables.linear(input_length, first + np.maximum(excess, 0) % 1)
