"""The three kinds of layer, each with its definition in plain JAX. They share one kernel generator.

With 8-bit data, the weights are int8 and the sums are exact in int32.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.layers.geometry import Slide, WeightFormat
from jaxops.layers.integer_products import in_float64
from jaxops.layers.layer import Layer

_REDUCERS = {"max": lax.max, "min": lax.min, "sum": lax.add}


@dataclass(frozen=True, repr=False, kw_only=True)
class _Weighted(Layer):
    features: int
    weights: WeightFormat
    zero_point: int = 0
    precision: Any = None  # as lax takes it, for the definition; kernels multiply floats in float32

    def _product(self, multiply: Callable[..., Any], data: Any, packed: Any, platform: str) -> jax.Array:
        multiply = functools.partial(
            multiply, precision=self.precision, preferred_element_type=self.result_dtype
        )
        weights = self.weights.unpack(self, packed)
        if not self.is_integer:
            return multiply(data, weights)
        data, weights = data.astype(np.int32) - self.zero_point, weights.astype(np.int32)
        # XLA's integer convolutions are missing on a GPU, and very slow on a CPU.
        return in_float64(multiply, data, weights) if platform else multiply(data, weights)


@dataclass(frozen=True, repr=False, kw_only=True)
class Convolution(_Weighted):
    """It has one slide for each spatial axis."""

    slides: tuple[Slide, ...]
    groups: int = 1

    def in_logical_order(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=[each.stride for each in self.slides],
            padding=[(each.before, each.after) for each in self.slides],
            rhs_dilation=[each.dilation for each in self.slides],
            feature_group_count=self.groups,
        )
        return self._product(convolve, data, weights[0], platform)


@dataclass(frozen=True, repr=False, kw_only=True)
class Matmul(_Weighted):
    """The channels times a matrix. Every other axis counts rows."""

    @functools.cached_property
    def slides(self) -> tuple[Slide, ...]:  # type: ignore[override]
        return (Slide(),) * (len(self.shape) - 2)

    def in_logical_order(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        def multiply(data: jax.Array, matrix: jax.Array, **options: Any) -> jax.Array:
            return jnp.einsum("ni...,oi->no...", data, matrix.reshape(matrix.shape[:2]), **options)

        return self._product(multiply, data, weights[0], platform)


@dataclass(frozen=True, repr=False, kw_only=True)
class Pool(Layer):
    slides: tuple[Slide, ...]
    reduction: str

    @functools.cached_property
    def features(self) -> int:  # type: ignore[override]
        return self.shape[1]

    def in_logical_order(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        sizes, strides, dilations, befores, afters = zip(Slide(), Slide(), *self.slides, strict=True)
        start, padding = np.asarray(self.padding_value, data.dtype), list(zip(befores, afters, strict=True))
        return lax.reduce_window(
            data, start, _REDUCERS[self.reduction], sizes, strides, padding, None, dilations
        )
