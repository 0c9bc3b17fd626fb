"""Convolution and matmul of `x - zero_point` with int8 weights, where `x` has 8 bits and the sums are int32.

lax cannot say this in one equation: its convolution takes one dtype, and pads with the integer 0.
The pass makes these equations, and then gives them kernels. Their parameters are those of lax's own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxops.core.derivatives import jvp_of, transpose_of
from layouts import jax_compat
from layouts.jax_compat import Primitive


def in_float64(convolve: Callable[..., jax.Array], x: jax.Array, weights: jax.Array) -> jax.Array:
    """XLA's convolution with int32 sums is missing on a GPU and slow on a CPU. float64 holds them exactly."""
    with jax.enable_x64(True):
        wide = np.dtype(np.float64)
        sums = convolve(x.astype(wide), weights.astype(wide), preferred_element_type=wide)
        return lax.round(sums).astype(np.int64).astype(np.int32)


def _define(name: str, original: Primitive) -> Primitive:
    def definition(
        x: jax.Array, weights: jax.Array, *, zero_point: int, in_floats: bool = False, **params: Any
    ) -> jax.Array:
        weights = jax_compat.varying_like(weights, x)
        product, x = functools.partial(original.bind, **params), x.astype(np.int32) - zero_point
        return in_float64(product, x, weights) if in_floats else product(x, weights.astype(np.int32))

    def bound(params: dict[str, Any]) -> Any:
        return functools.partial(definition, **params)

    def lower(ctx: jax_compat.LoweringContext, *operands: Any, **params: Any) -> Any:
        return jax_compat.lower_function(ctx, bound(params), *operands)

    primitive = jax_compat.define_primitive(
        name,
        abstract_eval=lambda *operands, **params: jax.make_jaxpr(bound(params))(*operands).out_avals[0],
        impl=definition,
        lowering=lower,
        batch=lambda operands, axes, **params: (jax.vmap(bound(params), tuple(axes))(*operands), 0),
        jvp=lambda primals, tangents, **params: jvp_of(bound(params), primals, tangents),
        transpose=lambda cotangent, *operands, **params: transpose_of(bound(params), cotangent, operands),
    )
    if original is lax.conv_general_dilated_p:
        for platform in ("cpu", "cuda"):
            jax_compat.register_lowering(primitive, functools.partial(lower, in_floats=True), platform)
    return primitive


# By the name of the lax primitive that each stands for
INTEGER_PRODUCTS = {
    "conv_general_dilated": _define("integer_convolution", lax.conv_general_dilated_p),
    "dot_general": _define("integer_matmul", lax.dot_general_p),
}
