"""Where a NaN in an operand ends up, for the ops that keep every NaN and make none from finite numbers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusion_rules.graph import primitives, views
from fusion_rules.graph.graph import Node
from fusion_rules.graph.shapes import placed
from fusion_rules.int8.layers import why_not_weighted
from jaxops.core.casting import is_float

# Booleans that broadcast to a value's shape. A mask function gets None for an operand that has no NaN.
Mask = Any


def mask_function(node: Node) -> Callable[..., Mask] | None:
    """The function from the operands' masks to the result's, if `node` is such an op."""
    if len(node.outputs) != 1 or not node.is_pure or not is_float(node.output.dtype):
        return None
    if jnp.finfo(node.output.dtype).maxexp < np.finfo(np.float32).maxexp:
        return None  # float16 overflows at everyday sizes.
    if node.name in primitives.PRODUCTS:
        if why_not_weighted(node):
            return None
        if node.name == "dot_general":
            return lambda mask, _: mask.any(axis=-1, keepdims=True)
        return functools.partial(_convolved, node)
    if node.name in primitives.REDUCTIONS:
        return lambda mask: mask.any(axis=node.params["axes"])
    if node.name in primitives.POOLS:
        keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
        return lambda mask: _in_windows(mask, node.inputs[0].shape, *(node.params[key] for key in keys))
    if node.name in primitives.MOVES_NANS:
        return functools.partial(_moved, node) if all(is_float(each.dtype) for each in node.inputs) else None
    return functools.partial(_joined, node) if _is_nan_safe(node) else None


def _is_nan_safe(node: Node) -> bool:
    if node.name == "div":
        divisor = views.unbroadcast(node.inputs[1], node.output.ndim).constant
        return divisor is not None and bool(np.all(divisor != 0))
    if node.name == "integer_pow":
        return bool(node.params["y"] > 0)
    if not node.post_ops:
        return False
    if node.name in primitives.NAN_SAFE_ACTIVATIONS:
        return True
    steps = node.post_ops.steps
    return all(each.primitive.name in primitives.NAN_SAFE_STEPS and is_float(each.dtype) for each in steps)


def _joined(node: Node, *masks: Mask) -> Mask:
    joined = functools.reduce(jnp.logical_or, [each for each in masks if each is not None])
    return joined.reshape((1,) * (node.output.ndim - joined.ndim) + joined.shape)


def _convolved(node: Node, mask: Mask, _: None) -> Mask:
    params, (x, weights) = node.params, node.inputs
    data_spec, weights_spec, result_spec = params["dimension_numbers"]
    mask, groups = mask.transpose(data_spec), params["feature_group_count"]
    if params["batch_group_count"] > 1:
        mask = mask.any(axis=0, keepdims=True)
    if groups == 1 or mask.shape[1] == 1:
        mask = mask.any(axis=1, keepdims=True)
    else:
        mask = mask.reshape(mask.shape[0], groups, mask.shape[1] // groups, *mask.shape[2:]).any(axis=2)
        mask = mask.repeat(weights.shape[weights_spec[0]] // groups, axis=1)
    mask = _in_windows(
        mask,
        [x.shape[axis] for axis in data_spec],
        (1, 1, *(weights.shape[axis] for axis in weights_spec[2:])),
        (1, 1, *params["window_strides"]),
        ((0, 0), (0, 0), *params["padding"]),
        (1, 1, *params["lhs_dilation"]),
        (1, 1, *params["rhs_dilation"]),
    )
    return mask.transpose(np.argsort(result_spec))


def _in_windows(mask: Mask, shape: Any, window: Any, strides: Any, padding: Any, *dilations: Any) -> Mask:
    moves = zip(window, strides, map(tuple, padding), dilations[0], strict=True)
    is_still = [move == (1, 1, (0, 0), 1) for move in moves]
    lengths = [mask.shape[axis] if is_still[axis] else length for axis, length in enumerate(shape)]
    whole = jnp.broadcast_to(mask, lengths).astype(np.float32)
    return lax.reduce_window(whole, 0.0, lax.add, window, strides, padding, *dilations) > 0


def _moved(node: Node, *masks: Mask) -> Mask:
    if (moved := views.moved_axes(node)) is not None:
        return placed(masks[0], moved, node.output.ndim)

    def marked(mask: Mask, like: Any) -> jax.Array:
        values = 0 if mask is None else jnp.where(mask, np.nan, 0)
        return jnp.broadcast_to(jnp.asarray(values, like.dtype), like.shape)

    return jnp.isnan(node.rebind(*map(marked, masks, node.inputs)))
