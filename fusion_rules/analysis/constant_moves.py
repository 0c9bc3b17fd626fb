"""What becomes of a dequantization's constants when it moves past an op that only selects elements.

Each function takes the node, the index of a result, and a constant of the operand's rank.
It returns the constant for that result, or raises `CannotFollow`.
"""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from fusion_rules.graph.graph import Node
from fusion_rules.graph.shapes import long_axes, placed


class CannotFollow(Exception):
    """Its message is the reason."""


def why_not_uniform(constants: Iterable[np.ndarray], axes: Collection[int], what: str) -> str | None:
    for constant in constants:
        if varying := set(axes).intersection(long_axes(constant.shape)):
            return f"the constants vary along axis {min(varying)}, which is {what}"
    return None


def _require_uniform(constant: np.ndarray, axes: Collection[int], what: str) -> None:
    if reason := why_not_uniform([constant], axes, what):
        raise CannotFollow(reason)


def _reshape(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    before, after, varying = node.inputs[0].shape, node.output.shape, long_axes(constant.shape)
    if not varying or 0 in before:
        return constant.flat[:1].reshape((1,) * len(after))
    if node.params.get("dimensions") is not None and node.name == "reshape":
        raise CannotFollow("this reshape also transposes")
    # The shortest run of axes that holds the varying ones, and that is also a run of the new shape.
    edges = {math.prod(after[:axis]): axis for axis in range(len(after) + 1)}
    shared = [axis for axis in range(len(before) + 1) if math.prod(before[:axis]) in edges]
    start = max((axis for axis in shared if axis <= varying[0]), default=0)
    stop = min((axis for axis in shared if axis > varying[-1]), default=len(before))
    takes_in_batch = start == 0 and varying[0] > 0 and before[0] != 1
    if takes_in_batch or not all(isinstance(length, int) for length in before[start:stop]):
        raise CannotFollow("the constants vary by channel, and the reshape mixes channels with the batch")
    spread = np.broadcast_to(constant.reshape(constant.shape[start:stop]), before[start:stop])
    first, last = edges[math.prod(before[:start])], edges[math.prod(before[:stop])]
    return spread.reshape([length if first <= axis < last else 1 for axis, length in enumerate(after)])


def _placed(constant: np.ndarray, axes: Iterable[int], node: Node) -> np.ndarray:
    return placed(constant, dict(enumerate(axes)), node.output.ndim)


def _broadcast(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    return _placed(constant, node.params["broadcast_dimensions"], node)


def _transpose(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    order, varying = node.params["permutation"], long_axes(constant.shape)
    if varying and (order[0] != 0 or sorted(order[axis] for axis in varying) != varying):
        raise CannotFollow("the constants vary by channel, and the batch or channel axis moves")
    return constant.transpose(order)


def _cut(constant: np.ndarray, slices: Iterable[slice]) -> np.ndarray:
    pairs = zip(slices, constant.shape, strict=True)
    return constant[tuple(each if length > 1 else slice(None) for each, length in pairs)]


def _slice(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    strides = node.params["strides"] or [1] * constant.ndim
    return _cut(constant, map(slice, node.params["start_indices"], node.params["limit_indices"], strides))


def _split(node: Node, index: int, constant: np.ndarray) -> np.ndarray:
    sizes, slices = node.params["sizes"], [slice(None)] * constant.ndim
    slices[node.params["axis"]] = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
    return _cut(constant, slices)


def _partly_taken(node: Node) -> list[int]:
    shape = node.inputs[0].shape
    return [axis for axis, size in enumerate(node.params["slice_sizes"]) if size != shape[axis]]


def _dynamic_slice(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    _require_uniform(constant, _partly_taken(node), "sliced at a place that is not constant")
    return constant


def _gather(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    numbers = node.params["dimension_numbers"]
    _require_uniform(constant, _partly_taken(node), "indexed")
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return _placed(constant.squeeze(dropped), numbers.offset_dims, node)


def _reduce(node: Node, _: int, constant: np.ndarray) -> np.ndarray:
    _require_uniform(constant, node.params["axes"], "reduced")
    return constant.squeeze(tuple(node.params["axes"]))


CONSTANT_MOVES: dict[str, Callable[[Node, int, np.ndarray], Any]] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("reduce_max", "reduce_min"), _reduce),
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "rev": lambda node, _, constant: np.flip(constant, tuple(node.params["dimensions"])),
    "slice": _slice,
    "split": _split,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
