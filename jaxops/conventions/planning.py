"""What the conventions share on the way from a call's arguments to its `Resampling`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.resizing.dtypes import checked_accumulator
from jaxops.resizing.limits import require_short
from jaxops.resizing.resampling import Pass, Resampling

_MAX_SYMBOLIC_DENOMINATOR = 1024
_MAX_CHANNELS = 4


def resampling(passes: Iterable[Pass], input_dtype: np.dtype, dtype: np.dtype, *, copies: bool) -> Resampling:
    return Resampling(tuple(passes), checked_accumulator(input_dtype, dtype, copies=copies), dtype)


def cubic_coefficient(name: str, value: Any) -> float:
    """As the float32 that ONNX and OpenVINO store."""
    coefficient = arguments.real(name, value)
    if abs(coefficient) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name}={value!r} does not fit in float32; the usual values are -0.75 and -0.5")
    return float(np.float32(coefficient))


def positive(name: str, lengths: Shape) -> Shape:
    if any(isinstance(length, int) and length < 1 for length in lengths):
        raise ValueError(f"{name} gives the lengths {lengths}; make each at least 1")
    return lengths


def scaled_length(name: str, length: Length, factor: float, rule: Callable[[int, float], Any]) -> Length:
    """A known length follows the library's `rule`. A symbolic one is floored, where that is exact."""
    if isinstance(length, int):
        require_short(f"{name}={factor} on length {length}", length * factor)
        return int(rule(length, factor))
    numerator, denominator = factor.as_integer_ratio()
    if denominator > _MAX_SYMBOLIC_DENOMINATOR:
        raise ValueError(
            f"{name}={factor} cannot scale the symbolic length {length}, as the result depends on rounding; "
            "use a multiple of 1/1024, or give the size"
        )
    return length * numerator // denominator


def targets(
    shape: Shape, sizes: Any, scales: Any, axes: Any, rule: Callable[[int, float], Any]
) -> dict[int, tuple[Length, float | None]]:
    """Reads the inputs that ONNX and OpenVINO share: for each axis, its new length and its float32 scale."""
    if (sizes is None) == (scales is None):
        raise ValueError(f"pass exactly one of sizes and scales, got {sizes=} and {scales=}")
    axes = arguments.distinct_axes("axes", range(len(shape)) if axes is None else axes, len(shape))
    expected = f"one for each of {axes=}, or name the resized axes in axes"
    if sizes is not None:
        sizes = arguments.counted("sizes", arguments.lengths("sizes", sizes), len(axes), expected)
        return {axis: (size, None) for axis, size in zip(axes, sizes, strict=True)}
    scales = arguments.counted("scales", arguments.scale_factors("scales", scales), len(axes), expected)
    with np.errstate(over="ignore"):
        scales = np.array(scales, np.float32).tolist()
    return {
        axis: (scaled_length("scales", shape[axis], scale, rule), scale)
        for axis, scale in zip(axes, scales, strict=True)
    }


def require_known(feature: str, *lengths: Length) -> None:
    if any(map(jax.export.is_symbolic_dim, lengths)):
        raise ValueError(
            f"{feature} needs fixed lengths on the resized axes, got {lengths}; "
            "keep only batch axes symbolic, or use jaxops.resize"
        )


def image_axes(name: str, shape: Shape, *, any_channels: bool = False) -> tuple[int, int]:
    """The height and width axes of (H, W) or (..., H, W, C). `any_channels` frees C for a single image."""
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {shape}; pass an array of shape (H, W) or (..., H, W, C)")
    if len(shape) == 2:
        return 0, 1
    channels = shape[-1]
    has_few_channels = isinstance(channels, int) and channels <= _MAX_CHANNELS
    if not has_few_channels and not (any_channels and len(shape) == 3):
        raise ValueError(
            f"{name} has shape {shape}, which reads as (..., H, W, C) with {channels} channels, "
            f"but at most {_MAX_CHANNELS} are allowed:"
            f"\n  a grey batch, or channels first: pass {name}[..., None], and take [..., 0] of the result"
            f"\n  channels first, as colour:       pass jnp.moveaxis({name}, -3, -1)"
        )
    return len(shape) - 3, len(shape) - 2
