"""Recognises `(float(q) - zero_point) * scale`, as `jaxops.dequantize`, by hand or in `fake_quantize`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.analysis.recognition import Scaled, as_scaled, jaxops_op
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.views import before_retyping, unbroadcast
from fusion_rules.rewriting import patterns
from jaxops.core.casting import is_float
from jaxops.elementwise.op import Elementwise, Traced, takes_operands
from jaxops.elementwise.primitive import elementwise_p
from jaxops.elementwise.quantizing import Conversion
from jaxops.elementwise.reals import unfused
from jaxops.quantization.params import QParams
from layouts.backends import current_backend

_MAX_LEVELS = 256


class _Rounded(Conversion):
    """XLA would otherwise fuse the product into the sums of some readers, who would see other values."""

    def on_reals(self, *operands: jax.Array) -> jax.Array:
        return unfused(operands[0])


_DEQUANTIZE = _Rounded("dequantize")


class Dequantization(NamedTuple):
    """In a replacement, its values are arrays. The constants have the data's rank, and are None if traced."""

    nodes: list[Node]
    source: Any  # the integers, or the operands of a fake_quantize
    integer_dtype: np.dtype
    scale: Any
    zero_point: Any
    mask: Any = None  # of blocked data's real lanes

    @property
    def dtype(self) -> np.dtype:
        return self.nodes[-1].output.dtype

    @property
    def constants(self) -> list[Any]:
        return [self.scale, self.zero_point]

    @property
    def has_zero_point(self) -> bool:
        return self.zero_point is None or bool(np.any(self.zero_point))

    @property
    def is_fake(self) -> bool:
        return self.nodes[-1].name == "jaxops.fake_quantize"

    @property
    def is_rewritten(self) -> bool:
        """Whether `applied_to` made it."""
        op = jaxops_op(self.nodes[-1])
        return op is not None and op.function is _DEQUANTIZE

    def integers(self) -> jax.Array:
        if not self.is_fake:
            return self.source
        # The op itself numbers the levels, so that ties fall as they did.
        node = self.nodes[-1]
        dtype = self.integer_dtype
        op = replace(node.params["op"], dtype=dtype, output_params=QParams(1, 0, dtype))
        first = float(_first_level(dtype, op.function.levels))
        return node.rebind(*self.source, first, first + op.function.levels - 1, op=op)

    def with_constants(self, move: Callable[[np.ndarray], np.ndarray]) -> Dequantization:
        return self._replace(scale=move(self.scale), zero_point=move(self.zero_point))

    def applied_to(self, values: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        """As one equation, which this module recognises again."""
        original = jaxops_op(self.nodes[-1])
        backend = original.backend if original else current_backend()
        op = Elementwise(_DEQUANTIZE, dtype or self.dtype, (Traced.PARAMS,), backend=backend)
        constants = (each.reshape(()) if each.size == 1 else each for each in self.constants)
        result = elementwise_p.bind(values, *constants, op=op)
        return result if self.mask is None else jnp.where(self.mask, result, 0)


def as_dequantization(value: Value) -> Dequantization | None:
    node = before_retyping(value).producer
    if node is None or value.is_constant:
        return None
    readers = {"jaxops.dequantize": _from_op, "jaxops.fake_quantize": _from_fake_quantize}
    found = readers.get(node.name, _by_hand)(node)
    if found is None or any(each is None for each in found.constants):
        return found
    real = np.promote_types(found.dtype, np.float32)
    return found.with_constants(lambda constant: _compact(np.asarray(constant, real), value.ndim))


def _compact(constant: np.ndarray, rank: int) -> np.ndarray:
    """With length 1 along each axis where it does not vary."""
    constant = constant.reshape((1,) * (rank - constant.ndim) + constant.shape)
    for axis, length in enumerate(constant.shape):
        if length > 1 and np.all(constant == (first := constant.take([0], axis))):
            constant = first
    return constant


def _is_narrow_integer(value: Value) -> bool:
    return value.dtype.kind in "iu" and value.dtype.itemsize <= 2


def _from_op(node: Node) -> Dequantization | None:
    op, source = node.params["op"], node.inputs[0]
    if not _is_narrow_integer(source) or source.shape != node.output.shape:
        return None
    (params,) = op.input_params
    scale: Any
    zero_point: Any
    if takes_operands(params):
        scale, zero_point = (unbroadcast(value, source.ndim).constant for value in node.inputs[1:3])
    else:
        scale, zero_point = np.float32(params.scale), np.float32(params.zero_point)
    mask = node.inputs[-1] if op.is_masked else None
    return Dequantization([node], source, source.dtype, scale, zero_point, mask)


def _first_level(dtype: np.dtype, levels: int) -> int:
    """Signed levels are centred, so that a symmetric range needs no zero point."""
    return -(levels // 2) if dtype.kind == "i" else 0


def _from_fake_quantize(node: Node) -> Dequantization | None:
    op, is_broadcast = node.params["op"], node.inputs[0].shape != node.output.shape
    if op.is_masked or op.output_params or is_broadcast or op.function.levels > _MAX_LEVELS:
        return None
    found = Dequantization([node], node.inputs[:3], np.dtype(np.uint8), None, None)
    ranges = [unbroadcast(value, node.output.ndim).constant for value in node.inputs[1:]]
    if any(each is None for each in ranges):
        return found
    input_low, input_high, low, high = (np.asarray(each, np.float64) for each in ranges)
    if not all(np.isfinite(each).all() for each in (input_low, input_high)):
        return None
    dtype = np.dtype(np.int8 if np.any(low < 0) else np.uint8)
    with np.errstate(all="ignore"):
        scale = (high - low) / (op.function.levels - 1)
        zero_point = _first_level(dtype, op.function.levels) - low / scale
        # A range that was meant to have a whole zero point misses it only by its own rounding.
        is_whole = np.abs(zero_point - np.rint(zero_point)) < 2e-7 * np.abs(low / scale)
    zero_point = np.where(is_whole, np.rint(zero_point), zero_point)
    return found._replace(integer_dtype=dtype, scale=scale, zero_point=zero_point)


def _by_hand(last: Node) -> Dequantization | None:
    scaled = _step(last.output, scales=True)
    value = scaled.data if scaled else last.output
    shifted = _step(value, scales=False)
    value = shifted.data if shifted else value
    nodes = [step.nodes[0] for step in (shifted, scaled) if step]
    cast = value.producer
    if not (nodes and cast and cast.name == "convert_element_type"):
        return None
    source, zero_point = cast.inputs[0], shifted.affine.constant if shifted else 0
    nodes.insert(0, cast)
    if not shifted and source.producer and (match := next(iter(_INTEGER_SHIFT.find(source.producer)), None)):
        source, zero_point = match.captures["q"], unbroadcast(match.captures["shift"], source.ndim).constant
        nodes = [*match.nodes, *nodes]
    if not _is_narrow_integer(source) or not is_float(value.dtype) or value.dtype.itemsize == 1:
        return None
    return Dequantization(nodes, source, source.dtype, scaled.affine.constant if scaled else 1, zero_point)


def _step(value: Value, scales: bool) -> Scaled | None:
    found = as_scaled(value)
    return found if found and found.affine.scales == scales else None


def _cannot_wrap(q: Value, shift: Value, node: Node) -> bool:
    wide, zero_point = node.output, unbroadcast(shift, node.output.ndim).constant
    is_widened = wide.dtype.kind == "i" and wide.dtype.itemsize > q.dtype.itemsize and wide.shape == q.shape
    if not is_widened or zero_point is None:
        return False
    return bool(np.all(abs(zero_point.astype(float)) <= 256**q.dtype.itemsize))


_INTEGER_SHIFT = patterns.op("sub", patterns.op("convert_element_type", "q"), "shift", node="node").where(
    _cannot_wrap
)
