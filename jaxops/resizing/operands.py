"""The kinds of data that `resize` and `interpolate` take. Shapes and axis numbers are logical."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import layouts
from jaxops.core import arguments
from jaxops.core.casting import is_float
from jaxops.elementwise.quantizing import dequantize, quantize
from jaxops.quantization.tensor import QTensor, is_concrete, stored_values
from jaxops.resizing.anchor import resize_then
from jaxops.resizing.limits import check_limits
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling
from layouts import Blocked, jax_compat
from layouts.definition import real_lanes
from layouts.layout import logical_order


def as_resizable(name: str, value: Any) -> Any:
    """`value` as something with a `shape` and a `dtype` that `resample` accepts."""
    if not isinstance(value, Blocked | QTensor):
        return arguments.as_array(name, value)
    if isinstance(value, QTensor):
        as_resizable(name, value.values)
    value.check(name)
    return value


def spatial_axes(x: Any) -> tuple[int, ...] | None:
    """Those of data whose layout names them."""
    return tuple(range(2, x.ndim)) if isinstance(stored_values(x), Blocked) else None


def resample(x: Any, resampling: Resampling) -> Any:
    """Runs `resampling` on `x`. The result is of the same kind."""
    if not isinstance(x, Blocked | QTensor):
        return apply_resampling(x, resampling)
    return _jitted(resampling)(x) if is_concrete(x) else _resample_container(x, resampling)


@jax_compat.cached(1024)
def _jitted(resampling: Resampling) -> Callable[[Any], Any]:
    def resize(x: Any) -> Any:
        return _resample_container(x, resampling)

    return jax.jit(resize, inline=True)


def _resample_container(x: Blocked | QTensor, resampling: Resampling) -> Any:
    return _resample_blocked(x, resampling) if isinstance(x, Blocked) else _resample_quantized(x, resampling)


def _resample_blocked(x: Blocked, resampling: Resampling) -> Blocked:
    layout, shape = x.layout, resampling.output_shape(x.shape)
    if any(each.axis in layout.blocks and not _is_identity(each) for each in resampling.passes):
        order = logical_order(x.ndim)
        data = layouts.pack(apply_resampling(layouts.unpack(x, order), resampling), layout, order).data
        return Blocked.unchecked(data, layout, shape, x.source)
    passes = (each for each in resampling.passes if each.axis not in layout.blocks)
    physical = replace(
        resampling, passes=tuple(replace(p, axis=layout.physical_axis(p.axis)) for p in passes)
    )
    if (mask := real_lanes(layout, shape)) is None:
        data = apply_resampling(x.data, physical)
    else:
        data = resize_then(zero_spare_lanes, x.data, mask, resampling=physical)
    return Blocked.unchecked(data, layout, shape, x.source)


def zero_spare_lanes(data: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, data, np.zeros((), data.dtype))


def _is_identity(each: Pass) -> bool:
    lengths = each.sampling.input_length, each.sampling.output_length
    if each.rounding or lengths[0] != lengths[1] or not isinstance(lengths[0], int):
        return False
    return lengths[0] == 0 or each.sampling.table().is_identity


def _resample_quantized(x: QTensor, resampling: Resampling) -> Any:
    if is_float(resampling.dtype):
        return resample(dequantize(x, np.promote_types(resampling.dtype, np.float32)), resampling)
    if resampling.dtype != x.dtype:
        raise TypeError(
            f"dtype={resampling.dtype}, but a QTensor of {x.dtype} keeps its parameters; leave dtype out, "
            "pass a float dtype for real values, or requantize with jaxops.quantize"
        )
    check_limits(x.shape, resampling)  # The checks below build tables.
    params = x.params
    for each in resampling.passes:
        if params.axis is not None and each.axis == params.axis % x.ndim and not _is_identity(each):
            raise ValueError(
                f"x has one scale per entry of axis {each.axis}, so that axis cannot be resized or padded; "
                "resize other axes, or dequantize it first"
            )
    is_symmetric = params.is_static and not np.any(params.zero_point)
    if is_symmetric or 0 in resampling.output_shape(x.shape) or resampling.keeps_offsets():
        return QTensor.unchecked(resample(x.values, resampling), params)
    # A sample outside the data is a real zero, which the integer 0 does not stand for.
    passes = tuple(replace(each, rounding=None) for each in resampling.passes)
    real = replace(resampling, passes=passes, dtype=np.dtype(np.float32))
    return quantize(resample(dequantize(x), real), params)
