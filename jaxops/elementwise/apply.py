"""Turns a call on plain, blocked and quantized operands into one `elementwise` equation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core import arguments
from jaxops.elementwise.op import Elementwise, Function, Traced, takes_operands
from jaxops.elementwise.operands import PythonInt, as_operand, checked_dtype
from jaxops.elementwise.primitive import elementwise_p
from jaxops.quantization.params import QParams, require_params
from jaxops.quantization.tensor import QTensor, is_concrete, stored_values
from layouts import Blocked, Layout, jax_compat
from layouts.backends import current_backend
from layouts.definition import real_lanes, to_physical
from layouts.layout import logical_order
from layouts.primitive import apply_reorder


def apply(function: Function, *values: Any, dtype: Any = None, out: QParams | None = None) -> Any:
    """`function` of `values`. The result is blocked if an operand is, and quantized if its type says so."""
    operands = list(map(as_operand, function.operand_names, values))
    if dtype is not None:
        dtype = checked_dtype("the result", arguments.as_dtype("dtype", dtype))
    if out is not None:
        require_params("out", out)
        if dtype is not None and dtype != out.dtype:
            raise TypeError(f"dtype={dtype} contradicts out={out}; leave dtype out")
    if (out is None or out.is_static) and all(map(is_concrete, operands)):
        return _jitted(function, dtype, out)(*operands)
    return _bind(function, dtype, out, *operands)


@jax_compat.cached(1024)
def _jitted(function: Function, dtype: np.dtype | None, out: QParams | None) -> Callable[..., Any]:
    """An eager call is checked once per signature, and runs as one executable."""

    def run(*operands: Any) -> Any:
        return _bind(function, dtype, out, *operands)

    run.__name__ = function.name
    return jax.jit(run, inline=True)


def _bind(function: Function, dtype: np.dtype | None, out: QParams | None, *operands: Any) -> Any:
    names = function.operand_names
    stored = list(map(stored_values, operands))
    for name, operand, values in zip(names, operands, stored, strict=False):
        if isinstance(values, Blocked):
            values.check(name)
        if isinstance(operand, QTensor):
            operand.check(name)
    blocked = _first_blocked(names, stored)
    layout = blocked.layout if blocked else None
    shape = _broadcast_shape(names, stored, layout)
    result = function.result(*operands, dtype=dtype, out=out)

    params = [x.params.from_end(x.ndim) if isinstance(x, QTensor) else None for x in operands]
    if isinstance(result, QParams):
        result.check("out" if len(names) > 1 else "params", shape)
    params.append(result.from_end(len(shape)) if isinstance(result, QParams) else None)
    described = [each if each is None or each.is_static else Traced.PARAMS for each in params]
    for each, description in zip(params, described, strict=True):
        if each and takes_operands(description):
            stored += [_along_axis(each.scale, each.axis), _along_axis(each.zero_point, each.axis)]
    arrays = [_physical(x, layout, shape) for x in stored]
    if layout and (mask := real_lanes(layout, shape)) is not None:
        arrays.append(mask)

    op = Elementwise(
        function.giving(result),
        result.dtype if isinstance(result, QParams) else result,
        tuple(described[:-1]),
        described[-1],
        layout,
        shape if layout else None,
        tuple((index, x.long) for index, x in enumerate(operands) if isinstance(x, PythonInt) and x.long),
        current_backend(),
    )
    data = elementwise_p.bind(*arrays, op=op)
    values = Blocked.unchecked(data, blocked.layout, shape, blocked.source) if blocked else data
    return QTensor.unchecked(values, result) if isinstance(result, QParams) else values


def _first_blocked(names: Sequence[str], operands: Sequence[Any]) -> Blocked | None:
    blocked = [(name, x) for name, x in zip(names, operands, strict=False) if isinstance(x, Blocked)]
    for name, x in blocked[1:]:
        first_name, first = blocked[0]
        if x.layout != first.layout:
            raise ValueError(
                f"{first_name} is in layout {first.layout} and {name} is in {x.layout}; operands must share "
                f"one layout, or be plain arrays. Use layouts.reorder({name}, {first.layout!r})"
            )
    return blocked[0][1] if blocked else None


def _broadcast_shape(names: Sequence[str], operands: Sequence[Any], layout: Layout | None) -> tuple[Any, ...]:
    shapes = [getattr(x, "shape", ()) for x in operands]
    try:
        shape = jnp.broadcast_shapes(*shapes)
        if layout is None or len(shape) == layout.rank:
            return shape
    except (TypeError, ValueError):
        pass
    listed = " and ".join(f"{name} has shape {shape}" for name, shape in zip(names, shapes, strict=False))
    logical = f". Beside a Blocked, shapes are logical: ({', '.join(layout.letters)})" if layout else ""
    raise ValueError(
        f"{listed}, which do not broadcast; counting from the last axis, lengths must be equal or 1{logical}"
    )


def _along_axis(parameter: Any, axis: int | None) -> Any:
    if not isinstance(parameter, jax.Array):
        parameter = np.asarray(parameter, np.float32)
    if axis is None or not parameter.ndim:
        return parameter
    return parameter.reshape(parameter.size, *[1] * (-1 - axis))


def _physical(x: Any, layout: Layout | None, shape: tuple[Any, ...]) -> Any:
    """`x` as an array that broadcasts to the physical form of the logical `shape`."""
    if isinstance(x, PythonInt):
        return x.array
    if layout is None or not getattr(x, "shape", ()):
        return x
    own = (1,) * (layout.rank - x.ndim) + x.shape
    spread = [axis for axis in layout.blocks if own[axis] == 1 and shape[axis] != 1]
    if isinstance(x, Blocked):
        # A blocked axis of length 1 has its value in the first lane.
        lanes = [slice(1 if each.axis in spread else None) for each in layout.physical_axes]
        return x.data[tuple(lanes)] if spread else x.data
    if math.prod(own) == 1:
        return x.reshape(())
    if spread or isinstance(x, np.ndarray):
        return to_physical(x.reshape(own), layout, spread)
    return apply_reorder(x.reshape(own), logical_order(layout.rank), layout, own)
