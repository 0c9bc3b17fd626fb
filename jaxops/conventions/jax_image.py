"""`jax.image.resize`, down to its float32 coordinates."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.conventions import planning, tables
from jaxops.conventions.tables import single
from jaxops.core import arguments
from jaxops.core.arguments import Length, Shape
from jaxops.core.remembering import remembered
from jaxops.resizing import filters
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling
from jaxops.resizing.taps import Sampling, TapTable

_FILTERS = {
    "linear": filters.TRIANGLE,
    "cubic": filters.cubic(-0.5),
    "cubic-pytorch": filters.cubic(-0.75),
    "lanczos3": filters.lanczos(3),
    "lanczos5": filters.lanczos(5),
}
_METHODS = {
    **{name: name for name in ("nearest", *_FILTERS, "area")},
    **dict.fromkeys(("bilinear", "trilinear", "triangle"), "linear"),
    **dict.fromkeys(("bicubic", "tricubic"), "cubic"),
    **dict.fromkeys(("bicubic-pytorch", "cubic_pytorch"), "cubic-pytorch"),
}
# jax.image's coordinates come from a fused multiply-add, except where XLA's CPU compiler works them out in
# advance: on short axes, and after the last whole vector. They differ by a float32 step near powers of two.
_VECTOR_LANES = 8
_SHORTEST_FUSED_AXIS = {"linear": 96, "cubic": 96, "lanczos3": 28, "lanczos5": 28}


def jax_resize(image: Any, shape: Sequence[Length], method: Any, antialias: bool = True) -> jax.Array:
    """`jax.image.resize`, without its dense weight matrices. A NaN stays within the filter's reach.

    Args:
      image: the data. Every method but nearest turns integers into floats.
      shape: the result's whole shape.
      method: a `jax.image.ResizeMethod` or its name: "nearest", "linear", "cubic", "cubic-pytorch",
        "lanczos3", "lanczos5" or "area".
      antialias: whether to widen the filter on an axis that shrinks.
    """
    image = arguments.as_array("image", image)
    if image.dtype.kind == "c":
        parts = (jax_resize(part, shape, method, antialias) for part in (image.real, image.imag))
        return jax.lax.complex(*parts)
    return apply_resampling(image, _plan(image.shape, image.dtype, shape, method, antialias))


@remembered
def _plan(before: Shape, dtype: np.dtype, shape: Any, method: Any, antialias: Any) -> Resampling:
    x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    after = arguments.lengths("shape", shape)
    arguments.counted("shape", after, len(before), f"one for each axis of the image's shape {before}")
    method = arguments.named("method", method, _METHODS)
    antialias = arguments.flag("antialias", antialias)
    if method == "cubic-pytorch" and antialias:
        method = "cubic"

    def sampling(old: Length, new: Length) -> Sampling:
        if method == "nearest":
            return Sampling(jax_nearest, old, new)
        if method == "area":
            return Sampling(jax_area, old, new, (x64,))
        return Sampling(jax_filtered, old, new, (method, antialias, x64))

    passes = [
        Pass(axis, sampling(old, new))
        for axis, (old, new) in enumerate(zip(before, after, strict=True))
        if old != new
    ]
    result_dtype = dtype
    if method != "nearest" and not jnp.issubdtype(dtype, np.inexact):
        result_dtype = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return planning.resampling(passes, dtype, result_dtype, copies=method == "nearest")


def jax_nearest(input_length: Length, output_length: Length) -> TapTable:
    return _nearest(input_length, output_length, _xla_folds_factors())


def _nearest(input_length: Length, output_length: Length, folded: bool) -> TapTable:
    """jax.image takes `(output + 0.5) * before / after`, and XLA turns that division into a product."""
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    centres, before, reciprocal = single(single(outputs) + 0.5), single(before), single(1 / single(after))
    positions = centres * single(before * reciprocal) if folded else single(centres * before) * reciprocal
    return tables.picks(input_length, xp.floor(single(positions)))


@functools.cache
def _xla_folds_factors() -> bool:
    """Whether XLA multiplies the two constants first. Only some releases do, and it moves ties."""
    before, after = 94, 141  # lengths at which it shows

    def picks() -> np.ndarray:
        return jax.device_get(jax.jit(lambda: jax.image.resize(jnp.arange(before), (after,), "nearest"))())

    # A new thread is outside whatever trace, mesh and settings the caller is in.
    with ThreadPoolExecutor(1) as thread:
        return np.array_equal(thread.submit(picks).result(), _nearest(before, after, True).first)


def jax_filtered(
    input_length: Length, output_length: Length, method: str, antialias: bool, x64: bool
) -> TapTable:
    xp, before, after, outputs = tables.axis_numbers(input_length, output_length)
    rounded = tables.precision(x64)
    step = rounded(1 / (after / before))
    products = rounded(rounded(outputs) + 0.5) * step
    if method in _SHORTEST_FUSED_AXIS:
        is_fused = (after >= _SHORTEST_FUSED_AXIS[method]) & (outputs < after - after % _VECTOR_LANES)
        products = xp.where(is_fused, products, rounded(products))
    centres = rounded(products - 0.5)
    width = tables.at_least_one(step) if antialias else 1.0
    table = tables.filtered(input_length, centres, _FILTERS[method], width)
    if method == "cubic-pytorch":
        return table.repeating_edges().normalized()
    table = table.without_overhang().normalized()
    return replace(table, weights=table.weights * (centres <= rounded(before - 0.5))[:, None])


def jax_area(input_length: Length, output_length: Length, x64: bool) -> TapTable:
    _, before, after, outputs = tables.axis_numbers(input_length, output_length)
    rounded = tables.precision(x64)
    step = rounded(1 / (after / before))
    starts = rounded(rounded(outputs) * step)
    return tables.overlaps(input_length, starts, rounded(starts + step), step).without_overhang().normalized()
