"""`torch.nn.functional.interpolate`, as its CPU kernels compute it."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxops.conventions import planning, tables
from jaxops.conventions.pillow import WEIGHT_BITS
from jaxops.conventions.tables import single
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling, TapTable, array_module

_RANKS = {
    "nearest": (3, 4, 5),
    "nearest-exact": (3, 4, 5),
    "area": (3, 4, 5),
    "linear": (3,),
    "bilinear": (4,),
    "trilinear": (5,),
    "bicubic": (4,),
    "lanczos": (4,),
}
_UNFILTERED = ("nearest", "nearest-exact", "area")
_ANTIALIASING = {"bilinear": filters.TRIANGLE, "bicubic": filters.cubic(-0.5), "lanczos": filters.lanczos(3)}
_NAMES = {**{mode: mode for mode in _RANKS}, "nearest_exact": "nearest-exact"}
# In 2-D, torch runs another nearest kernel, which picks differently, up to this height plus width.
_SMALL_RESULT = 128


def torch_interpolate(
    input: Any,
    size: Sequence[Length] | Length | None = None,
    scale_factor: Sequence[float] | float | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> jax.Array:
    """`torch.nn.functional.interpolate`, for data of shape (N, C, L), (N, C, H, W) or (N, C, D, H, W).

    >>> torch_interpolate(logits, (512, 512), mode="bilinear", align_corners=True)

    Args:
      input: the data, whose dtype the result keeps.
      size: the new length of each spatial axis, or one for them all.
      scale_factor: instead of `size`, a factor for each spatial axis, or one for them all.
      mode: "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic" or "lanczos".
      align_corners: for the linear and cubic modes, whether the first and last samples coincide.
      recompute_scale_factor: whether coordinates use the ratio of the lengths instead of `scale_factor`.
      antialias: for "bilinear", "bicubic" and "lanczos", whether to use Pillow's filters.
    """
    input = arguments.as_array("input", input)
    options = (mode, align_corners, recompute_scale_factor, antialias)
    return apply_resampling(input, _plan(input.shape, input.dtype, size, scale_factor, *options))


@remembered
def _plan(
    shape: Shape,
    dtype: np.dtype,
    size: Any,
    scale_factor: Any,
    mode: Any,
    align_corners: Any,
    recompute: Any,
    antialias: Any,
) -> Resampling:
    mode = arguments.named("mode", mode, _NAMES)
    antialias = arguments.flag("antialias", antialias)
    align_corners = _checked_options(shape, mode, align_corners, antialias)
    recompute = recompute is not None and arguments.flag("recompute_scale_factor", recompute)
    lengths, factors = _targets(shape[2:], size, scale_factor, recompute)
    is_bytes = dtype == np.uint8 and mode in _ANTIALIASING
    is_double = dtype == np.float64 or is_bytes

    # On an axis that keeps its length, most of torch's kernels copy whatever the factor.
    copies_same = is_bytes or antialias or mode == "area" or mode.endswith("linear")

    def sampling(before: Length, after: Length, factor: float | None) -> Sampling:
        if mode == "area":
            return Sampling(torch_area, before, after)
        if mode in _UNFILTERED:
            total = sum(lengths) if len(lengths) == 2 else _SMALL_RESULT + 1
            return Sampling(torch_nearest, before, after, (factor, mode == "nearest-exact", total, is_double))
        options = (factor, mode, align_corners, antialias, copies_same, is_double)
        return Sampling(torch_fixed_point if is_bytes else torch_filtered, before, after, options)

    passes = [
        Pass(axis, sampling(shape[axis], length, factor))
        for axis, length, factor in zip(range(2, len(shape)), lengths, factors, strict=True)
        if length != shape[axis] or not (copies_same or factor in (None, 1))
    ]
    if is_bytes:
        rounded = (replace(each, rounding=Rounding(WEIGHT_BITS, dtype)) for each in reversed(passes))
        return Resampling(tuple(rounded), np.dtype(np.int32), dtype)
    return planning.resampling(passes, dtype, dtype, copies=mode.startswith("nearest"))


def _checked_options(shape: Shape, mode: str, align_corners: Any, antialias: bool) -> bool:
    """Refuses the combinations that torch does, and returns `align_corners`."""
    if len(shape) not in _RANKS[mode]:
        fitting = [name for name, ranks in _RANKS.items() if len(shape) in ranks]
        raise ValueError(
            f"{mode=} takes (N, C, ...) of rank {' or '.join(map(str, _RANKS[mode]))}, got shape {shape}; "
            "add any missing batch and channel axes" + (f", or use one of {fitting}" if fitting else "")
        )
    if align_corners is not None and mode in _UNFILTERED:
        raise ValueError(f"{align_corners=} has no meaning with {mode=}; leave it as None")
    align_corners = align_corners is not None and arguments.flag("align_corners", align_corners)
    if antialias and mode not in _ANTIALIASING:
        raise ValueError(f"antialias=True has no meaning with {mode=}; use one of {list(_ANTIALIASING)}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(
            f"mode='lanczos' got {antialias=} and {align_corners=}; pass antialias=True and no align_corners"
        )
    return align_corners


def _targets(spatial: Shape, size: Any, scale_factor: Any, recompute: bool) -> tuple[Shape, tuple[Any, ...]]:
    """The new lengths, and the factors that coordinates use in place of their ratios."""

    def per_axis(name: str, given: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(given, list | tuple) and np.ndim(given) == 0:
            return values * len(spatial)
        return arguments.counted(name, values, len(spatial), f"one for each of the spatial lengths {spatial}")

    if (size is None) == (scale_factor is None):
        raise ValueError(f"pass exactly one of size and scale_factor, got {size=} and {scale_factor=}")
    no_factors = (None,) * len(spatial)
    if size is not None:
        if recompute:
            raise ValueError(f"recompute_scale_factor=True has no meaning with {size=}; pass scale_factor")
        return planning.positive("size", per_axis("size", size, arguments.lengths("size", size))), no_factors
    factors = per_axis("scale_factor", scale_factor, arguments.scale_factors("scale_factor", scale_factor))
    lengths = tuple(
        planning.scaled_length("scale_factor", length, factor, operator.mul)
        for length, factor in zip(spatial, factors, strict=True)
    )
    return planning.positive(f"{scale_factor=}", lengths), no_factors if recompute else factors


def torch_nearest(
    input_length: Length, output_length: Length, factor: Any, exact: bool, total: Length, is_double: bool
) -> TapTable:
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length, total)
    ratio = before / after if factor is None else 1 / factor
    rounded = tables.precision(is_double)
    if exact:
        small = single((outputs + 0.5) * single(ratio))
        large = single(rounded(rounded(ratio) * rounded(outputs + 0.5) - 0.5).clip(0, None) + 0.5)
    else:
        small = single(single(outputs) * single(ratio))
        small = xp.where(after == before, outputs, xp.where(after == 2 * before, outputs / 2, small))
        large = single(rounded(outputs) * rounded(ratio))
    return tables.picks(input_length, xp.floor(xp.where(xp.asarray(total) <= _SMALL_RESULT, small, large)))


def torch_area(input_length: Length, output_length: Length) -> TapTable:
    """Adaptive average pooling: every input that an output's cell touches weighs the same."""
    xp = array_module(input_length, output_length)
    outputs = xp.arange(output_length)
    first, stop = outputs * input_length // output_length, -(-(outputs + 1) * input_length // output_length)
    taps = xp.arange(input_length // output_length + 2)
    return TapTable(input_length, first, (taps < (stop - first)[:, None]).astype(np.float64)).normalized()


def torch_filtered(
    input_length: Length,
    output_length: Length,
    factor: Any,
    mode: str,
    align_corners: bool,
    antialias: bool,
    copies_same: bool,
    is_double: bool,
) -> TapTable:
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    rounded = tables.precision(is_double)
    if align_corners:
        step = rounded((before - 1) / xp.maximum(after - 1, 1) * (after > 1))
    else:
        step = rounded(before / after if factor is None else 1 / factor)
        step = xp.where(copies_same & (before == after), 1.0, step)
    if antialias:
        # These centres are half-pixel ones even with align_corners.
        centres = rounded(step * (outputs + 0.5)) - 0.5
        table = tables.filtered(input_length, centres, _ANTIALIASING[mode], tables.at_least_one(step))
        return table.without_overhang().normalized()
    centres = rounded(step * rounded(outputs) if align_corners else step * rounded(outputs + 0.5) - 0.5)
    if mode == "bicubic":
        return tables.cubic(input_length, centres, -0.75)
    return tables.linear(input_length, centres)


def torch_fixed_point(input_length: Length, output_length: Length, *options: Any) -> TapTable:
    """The weights for uint8, which get as many fractional bits as leave the largest within int16."""
    table = torch_filtered(input_length, output_length, *options)
    xp = table.weights.__array_namespace__()
    fits = table.weights.max() * 2.0 ** xp.arange(1, WEIGHT_BITS + 1) + 0.5 < 2**15
    table = tables.in_fixed_point(table, fits.sum())
    return replace(table, weights=table.weights * 2.0 ** (WEIGHT_BITS - fits.sum()))
