"""`QParams`: how integers stand for real values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops.core import arguments
from layouts.jax_compat import Tracer

QUANTIZED_DTYPES = tuple(map(np.dtype, ("uint8", "int8", "int16")))
_FLOAT32 = np.finfo(np.float32)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, init=False, repr=False, eq=False)
class QParams:
    """The map `real = (q - zero_point) * scale`, evaluated in float32.

    Concrete parameters are static pytree data, and compare by value. If either is traced, both are leaves.

    Attributes:
      scale: positive and finite. One number, or one per channel.
      zero_point: finite, and possibly fractional. One number, or one per channel. It is 0 for int16.
      dtype: uint8, int8 or int16.
      axis: the logical axis that channels run along, or None for one pair of parameters per tensor.
    """

    scale: Any
    zero_point: Any
    dtype: np.dtype
    axis: int | None

    def __init__(
        self, scale: Any, zero_point: Any = 0, dtype: DTypeLike = np.int8, axis: int | None = None
    ) -> None:
        dtype = arguments.as_dtype("dtype", dtype)
        if dtype not in QUANTIZED_DTYPES:
            raise TypeError(f"dtype={dtype} is not a quantized type; use uint8, int8 or int16")
        if axis is not None:
            if len(axes := arguments.integers("axis", axis)) != 1:
                raise ValueError(f"axis={axis!r} must be one axis number, or None")
            (axis,) = axes
        scale, zero_point = _parameter("scale", scale, axis), _parameter("zero_point", zero_point, axis)
        _check_values(scale, zero_point, dtype)
        lengths = {np.size(each) for each in (scale, zero_point) if np.ndim(each)}
        if len(lengths) > 1:
            raise ValueError(
                f"scale has {scale.size} entries and zero_point has {zero_point.size}; "
                "give each one number, or one per channel"
            )
        values = None
        if not (isinstance(scale, Tracer) or isinstance(zero_point, Tracer)):
            # Adding 0.0 makes -0.0 and 0.0 the same bytes.
            values = (np.array(np.broadcast_arrays(scale, zero_point), np.float32) + np.float32(0)).tobytes()
        elif lengths:
            scale, zero_point = (_per_channel(each, *lengths) for each in (scale, zero_point))
        axis = axis if lengths else None
        vars(self).update(scale=scale, zero_point=zero_point, dtype=dtype, axis=axis, _values=values)

    @property
    def is_static(self) -> bool:
        """Whether the scale and zero point are static pytree data, and not leaves."""
        return vars(self)["_values"] is not None

    def with_axis(self, axis: int | None) -> QParams:
        """The same numbers, with channels along `axis`."""
        moved = object.__new__(QParams)
        vars(moved).update(vars(self), axis=axis)
        return moved

    def from_end(self, rank: int) -> QParams:
        """For data of `rank`, with a negative axis, which stays right when leading axes are added."""
        return self if self.axis is None or self.axis < 0 else self.with_axis(self.axis - rank)

    def check(self, name: str, shape: tuple[Any, ...]) -> None:
        """Raises unless these parameters can describe data of logical `shape`. The error calls it `name`."""
        rank, own = len(shape), np.shape(self.scale) or np.shape(self.zero_point)
        if len(own) > (self.axis is not None):
            raise ValueError(f"{name} is a stack of parameters of shape {own}; map over it with jax.vmap")
        if self.axis is None:
            return
        if not -rank <= self.axis < rank:
            raise ValueError(
                f"{name} has axis={self.axis}, which data of shape {shape} lacks; name its channel axis"
            )
        if own != (shape[self.axis],):
            raise ValueError(
                f"{name} has parameters of shape {own}, but axis {self.axis} of shape {shape} has "
                f"{shape[self.axis]} channels; give one number, or one per channel"
            )

    def _key(self) -> tuple[Any, ...]:
        values = vars(self)["_values"]
        if values is None:
            values = tuple(
                id(x) if isinstance(x, Tracer) else np.float32(x).tobytes()
                for x in (self.scale, self.zero_point)
            )
        return self.dtype, self.axis, values

    def __eq__(self, other: object) -> bool:
        """Traced parameters are equal only if they are the same arrays."""
        return isinstance(other, QParams) and self._concrete()._key() == other._concrete()._key()

    def __hash__(self) -> int:
        return hash(self._concrete()._key())

    def _concrete(self) -> QParams:
        """Leaves that have left their trace have values again."""
        if self.is_static:
            return self
        try:
            return QParams(self.scale, self.zero_point, self.dtype, self.axis)
        except (TypeError, ValueError):
            return self

    def __repr__(self) -> str:
        with np.printoptions(threshold=6, edgeitems=2):
            axis = "" if self.axis is None else f", axis={self.axis}"
            return f"QParams(scale={self.scale}, zero_point={self.zero_point}, dtype={self.dtype}{axis})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return ((), self) if self.is_static else ((self.scale, self.zero_point), (self.dtype, self.axis))

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> QParams:
        if isinstance(static, QParams):
            return static
        params = object.__new__(cls)
        vars(params).update(
            scale=leaves[0], zero_point=leaves[1], dtype=static[0], axis=static[1], _values=None
        )
        return params


def require_params(name: str, value: Any) -> QParams:
    if not isinstance(value, QParams):
        raise TypeError(f"{name}={value!r} must be a QParams, such as QParams(0.1, 128, 'uint8')")
    return value


def _parameter(name: str, value: Any, axis: int | None) -> Any:
    """A Python number, a read-only float32 vector, or a tracer of either shape."""
    array = arguments.as_array(name, value)
    if array.dtype.kind in "bc":
        raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers")
    if array.size == 1 and array.ndim:
        array = array.reshape(())
    if array.ndim > (axis is not None):
        raise ValueError(
            f"{name} has shape {array.shape} with axis={axis}; "
            "pass one number, or a vector with one entry per channel and the axis that they run along"
        )
    if isinstance(array, Tracer):
        return array
    if not array.ndim:
        return value if type(value) in (int, float) else array.item()
    vector = np.array(array, np.float32)
    vector.flags.writeable = False
    return vector


def _per_channel(value: Any, length: int) -> Any:
    return value if np.ndim(value) else jax.numpy.full(length, value, np.float32)


def _check_values(scale: Any, zero_point: Any, dtype: np.dtype) -> None:
    # XLA flushes subnormal numbers to zero.
    least, most = float(_FLOAT32.tiny), float(_FLOAT32.max)
    if not isinstance(scale, Tracer) and not np.all((scale >= least) & (scale <= most)):
        raise ValueError(
            f"scale={scale} is invalid; each must be positive and finite, from {least:.2g} to {most:.2g}"
        )
    if not isinstance(zero_point, Tracer) and not np.all(np.abs(zero_point) <= most):
        raise ValueError(f"zero_point={zero_point} is invalid; each zero point must be finite")
    if dtype == np.int16 and (isinstance(zero_point, Tracer) or np.any(zero_point)):
        raise ValueError(f"zero_point={zero_point}, but int16 is symmetric; pass 0, or use uint8 or int8")
