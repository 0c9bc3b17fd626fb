"""Computes the values that follow from literals and closed-over arrays, at trace time and on demand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.graph import equations
from fusion_rules.graph.primitives import COMPUTABLE
from fusion_rules.graph.shapes import placed
from layouts import jax_compat

if TYPE_CHECKING:
    from fusion_rules.graph.graph import Node, Value

# JAX compiles each eager op for each new shape, which adds up over the layers of a network.
_FLOAT_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "convert_element_type": lambda x: x,
}
_NO_MESH = jax.sharding.AbstractMesh((), ())


def is_readable(data: Any) -> bool:
    """Whether `data` is numbers that can be read now, without gathering shards."""
    if isinstance(data, jax_compat.Tracer):
        return False
    if isinstance(data, jax.Array):
        is_numeric = not jnp.issubdtype(data.dtype, jax.dtypes.extended)
        return is_numeric and data.is_fully_addressable and data.is_fully_replicated
    return isinstance(data, np.ndarray | np.generic | int | float | complex)


def can_compute(node: Node) -> bool:
    if not node.is_pure or any(jax_compat.placement(node.eqn)):
        return False
    if not all(isinstance(length, int) for value in node.outputs for length in value.shape):
        return False
    if node.is_call:
        # A body that was typed for a mesh cannot run outside it.
        return equations.mesh_of(node.eqn).empty and (node.name in COMPUTABLE or node.post_ops is not None)
    return node.name in COMPUTABLE or node.post_ops is not None or equations.is_plain_transfer(node.eqn)


def identity_of(data: Any) -> Hashable:
    """Equal for numbers that are equal, and for arrays that are the same memory."""
    if isinstance(data, jax.Array):
        return id(data)
    array = np.asarray(data)
    place = array.tobytes() if array.size <= 1 else (array.ctypes.data, array.strides)
    return place, array.shape, array.dtype


def note_derivation(node: Node) -> None:
    """Says where the results of a constant node come from. An unrolled loop derives the same ones often."""
    identities = tuple(value.identity for value in node.inputs)
    key = node.eqn.primitive, tuple(node.params.items()), identities, *(value.dtype for value in node.inputs)
    first = node.graph.root.derivations.setdefault(key, node)
    largest = max(node.inputs, key=lambda value: value.source_size, default=None)
    sizes = {value.identity: value.source_size for value in node.inputs}.values()
    size = sum(sizes) if node.name in ("concatenate", "stack") else max(sizes, default=0)
    for value, twin in zip(node.outputs, first.outputs, strict=True):
        value.twin = None if value is twin else twin
        value.derivation = (largest.source if largest else value), size


def contents(value: Value) -> np.ndarray:
    """The contents of a constant value. Results are kept on the values, for the length of this trace."""
    pending = [value]
    while pending:
        current = pending[-1]
        if current.data is not None:
            pending.pop()
        elif current.twin:
            current.data = contents(current.twin)
        elif node := current.producer:
            missing = [each for each in node.inputs if each.data is None]
            pending.extend(missing)
            if not missing:
                results = _compute(node, [np.asarray(each.data, each.dtype) for each in node.inputs])
                for output, result in zip(node.outputs, results, strict=True):
                    output.data = np.asarray(result)
    return np.asarray(value.data, value.dtype)


def _compute(node: Node, operands: list[np.ndarray]) -> Sequence[Any]:
    name, result = node.eqn.primitive.name, node.output
    if name in ("pvary", "device_put"):
        return operands
    if name == "broadcast_in_dim":
        axes = dict(enumerate(node.params["broadcast_dimensions"]))
        return [np.broadcast_to(placed(operands[0], axes, result.ndim), result.shape)]
    if name == "squeeze" or (name == "reshape" and node.params["dimensions"] is None):
        return [operands[0].reshape(result.shape)]
    if name in _FLOAT_OPS and result.dtype in (np.float32, np.float64):
        is_conversion = name == "convert_element_type" and operands[0].dtype.kind != "c"
        if is_conversion or all(each.dtype == result.dtype for each in operands):
            with np.errstate(all="ignore"):
                return [np.asarray(_FLOAT_OPS[name](*operands), result.dtype)]
    unsharded = {key: None for key in ("sharding", "out_sharding") if key in node.params}
    with jax_compat.eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
        results = node.rebind(*operands, **unsharded)
    return [results] if len(node.outputs) == 1 else results
