"""`Elementwise`: the complete, hashable description of one elementwise equation, and its definition."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import is_float, saturating_cast
from jaxops.core.post_ops import ElementwiseOp
from jaxops.elementwise import reals
from jaxops.elementwise.anchor import MAX_FAST_LANES
from jaxops.elementwise.integers import Integer
from jaxops.quantization.params import QParams
from layouts import Layout, jax_compat
from layouts.jax_compat import ClosedJaxpr, ShapedArray


class Function(ABC):
    """What an op computes, apart from how its operands are stored. Subclasses are frozen dataclasses."""

    name: str
    operand_names: ClassVar[tuple[str, ...]] = ("x",)

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def result(self, *operands: Any, dtype: np.dtype | None, out: QParams | None) -> np.dtype | QParams:
        """The type of the result, given what the caller asked for. Raises if the operands do not suit."""

    def is_slow_in_xla(self, op: Elementwise) -> bool:
        """Exact rounding is, so any op with a quantized result."""
        return op.output_params is not None

    def giving(self, result: np.dtype | QParams) -> Function:
        """This function with the defaults settled that depend on the type of its result."""
        return self

    @abstractmethod
    def on_reals(self, *operands: jax.Array) -> jax.Array:
        """The definition, for float32 or float64 operands."""

    def for_derivatives(self, *operands: jax.Array) -> jax.Array:
        return self.on_reals(*operands)

    def on_integers(self, *operands: Integer, dtype: np.dtype) -> jax.Array:
        """The exact definition, where the operands and the result are all plain integers or booleans."""
        raise NotImplementedError

    def on_steps(self, *operands: jax.Array, params: QParams) -> jax.Array | None:
        """A shortcut, if any, on the stored integers of operands and a result that share `params`."""
        return None


class Traced(enum.Enum):
    """Stands in an `Elementwise` for quantization parameters that only its operands hold."""

    PARAMS = enum.auto()


# None is for data that is not quantized.
Quantization = QParams | Traced | None


def takes_operands(params: Quantization) -> bool:
    """Whether the scale and zero point are operands of the equation, as opposed to constants in it."""
    return params is Traced.PARAMS or (isinstance(params, QParams) and params.axis is not None)


@dataclass(frozen=True, repr=False)
class Elementwise(ElementwiseOp):
    """Dequantize, apply `function`, convert to `dtype`, zero the spare lanes.

    The equation's operands are physical arrays that broadcast as in NumPy: one per input; then a scale and
    a zero point for each input, and the output, that `takes_operands`; then the lane mask, if `is_masked`.

    Attributes:
      input_params, output_params: their axes are logical, and count from the end.
      layout, shape: the result's layout and logical shape if it is blocked, or else None.
      long_integers: the index and value of each input that is a Python int too long for its operand.
    """

    function: Function
    dtype: np.dtype
    input_params: tuple[Quantization, ...]
    output_params: Quantization = None
    layout: Layout | None = None
    shape: tuple[Any, ...] | None = None
    long_integers: tuple[tuple[int, int], ...] = ()
    backend: str = "auto"

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def is_masked(self) -> bool:
        return self.layout is not None and bool(self.layout.ragged_axes(self.shape or ()))

    @property
    def has_wide_blocks(self) -> bool:
        return self.layout is not None and max(self.layout.blocks.values(), default=1) > MAX_FAST_LANES

    def __repr__(self) -> str:
        return f"{self.function}{f' in {self.layout}' if self.layout else ''}"

    def jaxpr(self, *operands: ShapedArray) -> ClosedJaxpr:
        return jax.make_jaxpr(self.definition())(*operands)

    @jax_compat.cached(4096)
    def definition(self, *, for_derivatives: bool = False) -> Callable[..., jax.Array]:
        """The op in plain JAX. Equal ops share one function, so that JAX caches its traces."""

        def definition(*operands: jax.Array) -> jax.Array:
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return jax_compat.with_weak_type(self._masked(operands, for_derivatives), False)

        definition.__name__ = self.name
        return definition

    def _masked(self, operands: tuple[jax.Array, ...], for_derivatives: bool) -> jax.Array:
        if not self.is_masked:
            return self._evaluate(operands, for_derivatives)
        mask, operands = operands[-1], operands[:-1]
        if for_derivatives:
            # A zero cotangent times a NaN in a spare lane would reach any operand that broadcasts.
            operands = tuple(jnp.where(mask, x, np.ones((), x.dtype)) for x in operands)
        return jnp.where(mask, self._evaluate(operands, for_derivatives), np.zeros((), self.dtype))

    def _evaluate(self, operands: tuple[jax.Array, ...], for_derivatives: bool) -> jax.Array:
        count = len(self.input_params)
        inputs = [jax_compat.with_weak_type(x, False) for x in operands[:count]]
        long_integers = dict(self.long_integers)
        dtypes = [self.dtype, *(x.dtype for index, x in enumerate(inputs) if index not in long_integers)]
        if not any((*self.input_params, self.output_params, *map(is_float, dtypes))):
            integers = (long_integers.get(index, x) for index, x in enumerate(inputs))
            return self.function.on_integers(*integers, dtype=self.dtype)

        params = self.output_params
        shares_params = all(each == params for each in self.input_params) and not takes_operands(params)
        if isinstance(params, QParams) and shares_params and survives_requantizing(params):
            shortcut = self.function.on_steps(*inputs, params=params)
            if shortcut is not None:
                return shortcut

        real = self._real_dtype([jax.typeof(x) for x in operands[:count]])
        extras = (x.astype(real) for x in operands[count:])
        inputs = [
            x.astype(real) if params is None else reals.dequantized(x, *_read(params, extras), real)
            for x, params in zip(inputs, self.input_params, strict=True)
        ]
        if self.output_params is not None:
            inputs = [
                reals.unfused(x) if each else x for x, each in zip(inputs, self.input_params, strict=True)
            ]
        result = (self.function.for_derivatives if for_derivatives else self.function.on_reals)(*inputs)
        if self.output_params is None:
            return saturating_cast(result, self.dtype)
        return reals.quantized(result, *_read(self.output_params, extras), self.dtype)

    def _real_dtype(self, inputs: list[ShapedArray]) -> np.dtype:
        """float32, unless the result is float64 or an input is. Python scalars adapt to other real inputs."""
        scalars = dict(self.long_integers)
        strong = [
            x.dtype
            for index, (x, params) in enumerate(zip(inputs, self.input_params, strict=True))
            if params or (is_float(x.dtype) and not x.weak_type and index not in scalars)
        ]
        dtypes = [self.dtype, *(strong or (x.dtype for x in inputs))]
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def survives_requantizing(params: QParams) -> bool:
    """Whether float32 is sure to bring each integer back from its real value."""
    return abs(params.zero_point) < 2**16 and 1e-30 < params.scale < 1e30


def _read(params: Any, operands: Iterator[jax.Array]) -> tuple[Any, Any]:
    if takes_operands(params):
        return next(operands), next(operands)
    return float(np.float32(params.scale)), float(np.float32(params.zero_point))
