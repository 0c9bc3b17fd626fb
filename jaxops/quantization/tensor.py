"""`QTensor`: integers, with the parameters that give them real values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxops.core import arguments
from jaxops.quantization.params import QParams, require_params
from layouts import Blocked
from layouts.jax_compat import Tracer


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, repr=False, eq=False)
class QTensor:
    """Quantized data. `quantize` makes one; the constructor wraps integers that are already quantized.

    It is a pytree, and stands for the real values `(values - zero_point) * scale`.

    Attributes:
      values: an array or a `Blocked`, of the dtype that `params` names.
      params: its `QParams`.
    """

    values: Any
    params: QParams

    def __init__(self, values: Any, params: QParams) -> None:
        require_params("params", params)
        if not isinstance(values, Blocked | jax.ShapeDtypeStruct):
            is_untyped, values = isinstance(values, list | tuple | int), arguments.as_array("values", values)
            if is_untyped and isinstance(values, np.ndarray) and values.dtype.kind == "i":
                narrowed = values.astype(params.dtype)
                values = narrowed if np.array_equal(narrowed, values) else values
        self._fill(values, params)
        self.check("the QTensor")

    @classmethod
    def unchecked(cls, values: Any, params: QParams) -> QTensor:
        """The constructor without its checks and conversions."""
        tensor = object.__new__(cls)
        tensor._fill(values, params)
        return tensor

    def _fill(self, values: Any, params: QParams) -> None:
        from_start = params.axis is not None and params.axis >= 0
        vars(self).update(values=values, params=params, _from_start=from_start)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The logical shape of the values."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """The integer dtype of the values."""
        return self.values.dtype

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self.shape)

    def check(self, name: str) -> None:
        """Raises unless the values fit the parameters, which a pytree map can undo. The error says `name`."""
        if self.dtype != self.params.dtype:
            raise TypeError(
                f"{name} has values of dtype {self.dtype}, but its parameters are for {self.params.dtype}; "
                "make them agree, or use jaxops.quantize on real values"
            )
        self.params.check(name, self.shape)

    def __repr__(self) -> str:
        return f"QTensor({self.values!r}, {self.params!r})"

    # The pytree counts the channel axis from the end, so it follows the data through vmap and scan.
    def tree_flatten(self) -> tuple[tuple[Any, QParams], bool]:
        params = self.params
        if params.axis is not None and params.axis >= 0:
            params = params.from_end(self.ndim)
        return (self.values, params), vars(self)["_from_start"]

    def tree_flatten_with_keys(self) -> tuple[Any, bool]:
        children, from_start = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, ("values", "params"))
        return tuple(zip(keys, children, strict=True)), from_start

    @classmethod
    def tree_unflatten(cls, from_start: bool, children: Any) -> QTensor:
        values, params = children
        if from_start and isinstance(params, QParams) and params.axis is not None:
            axis = params.axis + getattr(values, "ndim", 0)
            params = params.with_axis(axis) if axis >= 0 else params
        tensor = object.__new__(cls)
        vars(tensor).update(values=values, params=params, _from_start=from_start)
        return tensor


def stored_values(x: Any) -> Any:
    """The integers of a `QTensor`. Other data stands for itself."""
    return x.values if isinstance(x, QTensor) else x


def is_concrete(x: Any) -> bool:
    """Whether an op on this array, `Blocked` or `QTensor` is eager, and may run under a jit of its own."""
    if isinstance(x, QTensor):
        # Inside jit, parameters that are leaves could no longer be compared.
        return x.params.is_static and is_concrete(x.values)
    return not isinstance(x.data if isinstance(x, Blocked) else x, Tracer)
