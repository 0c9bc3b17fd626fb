"""The meaning of a layer, in plain JAX. It runs where no kernel applies, such as in an exported program."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.core.casting import saturating_cast
from jaxops.layers.integer_products import in_float64
from jaxops.layers.layer import Layer, Shape, Slide
from jaxops.layers.weights import unpack_weights
from layouts import Layout
from layouts.definition import to_logical, to_physical

_REDUCERS = {"max": lax.max, "min": lax.min, "sum": lax.add}


class Inputs(NamedTuple):
    """A layer's arguments, by role."""

    data: Any
    weights: list[Any]
    scale: Any
    operands: list[Any]

    @classmethod
    def of(cls, layer: Layer, arguments: Any) -> "Inputs":
        data, *rest = arguments
        weights, rest = rest[: layer.weights_count], rest[layer.weights_count :]
        return cls(data, weights, rest[0] if layer.is_scaled else None, rest[layer.is_scaled :])


def as_operand(x: Any, layout: Layout) -> Any:
    """From logical order, for broadcasting against data in `layout`."""
    return to_physical(x, layout, [axis for axis in layout.blocks if x.shape[axis] == 1])


def operand_shape(shape: Shape, layout: Layout) -> tuple[int, ...]:
    physical = zip(layout.physical_axes, layout.physical_shape(shape), strict=True)
    return tuple(1 if shape[each.axis] == 1 else length for each, length in physical)


def compute(layer: Layer, *arguments: jax.Array, sums_in_float64: bool = False) -> jax.Array:
    inputs, dtype = Inputs.of(layer, arguments), layer.post_ops.input_dtypes[0]
    x = to_logical(inputs.data, layer.source, layer.shape)
    if layer.is_scaled:
        x = x * inputs.scale[:, :, None, None]
        x = saturating_cast(x + layer.zero_point, layer.input_dtype) if layer.is_integer else x
    sizes, strides, dilations, befores, afters = zip(*layer.slides, strict=True)
    padding = tuple(zip(befores, afters, strict=True))
    if layer.kind == "convolution":
        weights = unpack_weights(layer, inputs.weights[0])
        if layer.is_integer:
            x, weights = x.astype(dtype) - layer.zero_point, weights.astype(dtype)
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding=padding,
            rhs_dilation=dilations,
            dimension_numbers=("NCHW", layer.weights_order, "NCHW"),
            feature_group_count=layer.groups,
            precision=layer.precision,
            preferred_element_type=dtype,
        )
        if layer.slides == (Slide(), Slide()) and layer.groups == 1:
            # vmap merges a convolution's batch with its own axis, for which XLA gathers a sharded batch.
            product = f"nIhw,{layer.weights_order}->nOhw"
            convolve = functools.partial(
                jnp.einsum, product, precision=layer.precision, preferred_element_type=dtype
            )
        is_widened = sums_in_float64 and layer.is_integer
        result = in_float64(convolve, x, weights) if is_widened else convolve(x, weights)
    else:
        result = lax.reduce_window(
            x,
            np.asarray(layer.padding_value, x.dtype),
            _REDUCERS[layer.kind],
            (1, 1, *sizes),
            (1, 1, *strides),
            ((0, 0), (0, 0), *padding),
            window_dilation=(1, 1, *dilations),
        )
    return layer.post_ops(to_physical(result, layer.target), *inputs.operands)
