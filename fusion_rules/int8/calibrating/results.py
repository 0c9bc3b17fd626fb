"""Finds what to compare in a function's results: which are labels, and where their examples lie."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fusion_rules.analysis.search import reachable
from fusion_rules.graph import views
from fusion_rules.graph.graph import Graph, Value
from fusion_rules.int8.calibrating.errors import Labels, Numbers
from fusion_rules.int8.layers import WeightedLayer
from jaxops.core.casting import is_float, is_integer

Shape = tuple[int, ...]

_INDICES = ("argmax", "argmin", "top_k", "sort")


class Compared(NamedTuple):
    """The function's own results, then those of the layers that feed no other."""

    values: list[Value]
    is_label: list[bool]  # for the function's own


def compared(graph: Graph, layers: Sequence[WeightedLayer]) -> Compared:
    results = [each for each in graph.outputs if each.dtype == bool or jnp.issubdtype(each.dtype, np.number)]
    feeding = {layer.data for layer in layers}
    for node in reversed(graph.live_nodes()):
        if not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    last = [layer.node.output for layer in layers if layer.node.output not in feeding]
    return Compared([*results, *last], list(map(_is_label, results)))


def _is_label(value: Value) -> bool:
    """Pixels that were rounded to integers are still numbers, and an index cast to a float is not."""
    while (node := value.producer) and (node.name == "convert_element_type" or views.is_reshape(node)):
        value = node.inputs[0]
    if not is_integer(value.dtype):
        return value.dtype == bool
    sources = list(
        reachable(value, lambda x: x.producer.inputs if x.producer and not is_float(x.dtype) else [])
    )
    is_chosen = any(x.producer and (x.producer.name in _INDICES or x.dtype == bool) for x in sources)
    return is_chosen or not any(is_float(x.dtype) for x in sources)


class _Arrangement(NamedTuple):
    """Puts a result's examples along axis 0. Tokens count as examples too, if their number varies."""

    rank: int
    example_axes: list[int]
    rest: Shape
    crops: tuple[tuple[int, slice], ...] = ()  # by axis

    @classmethod
    def all_for(cls, shapes: Sequence[Shape], batch_sizes: Sequence[int]) -> Iterator["_Arrangement"]:
        rank = max(map(len, shapes))
        known = [(shape, size) for shape, size in zip(shapes, batch_sizes, strict=True) if len(shape) == rank]
        first, first_size = known[0]
        # Axis 0 is the best guess, if the function takes no other batch size that would show it.
        is_guess = len({size for _, size in known}) == 1
        batch_axes = [0] if is_guess and rank > 1 and first[0] == first_size else []
        other_axes: list[int] = []
        for axis in range(len(batch_axes), rank):
            if any(shape[axis] != first[axis] for shape, _ in known):
                follows = all(shape[axis] * first_size == first[axis] * size for shape, size in known)
                (batch_axes if follows else other_axes).append(axis)
        # The examples may have been flattened together with an axis of their own.
        is_flat = len(batch_axes) == 1 and first[batch_axes[0]] % first_size == 0
        inner = [first[batch_axes[0]] // first_size] if is_flat else []
        fixed = [length for axis, length in enumerate(first) if axis not in (*batch_axes, *other_axes)]
        yield cls(rank, [*other_axes, *batch_axes], (*inner, *fixed))
        # A place in a sequence may have a scale of its own too. Those at its ends are in every batch.
        least = {axis: min(shape[axis] for shape, _ in known) for axis in other_axes}
        if least and all(least.values()) and len(known) == len(shapes):
            rest = (*inner, *(least.get(axis, n) for axis, n in enumerate(first) if axis not in batch_axes))
            yield cls(rank, batch_axes, rest, tuple((axis, slice(n)) for axis, n in least.items()))
            yield cls(rank, batch_axes, rest, tuple((axis, slice(-n, None)) for axis, n in least.items()))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for axis, part in self.crops:
            x = x[(slice(None),) * axis + (part,)]
        if x.ndim == self.rank:  # or else it is a squeezed batch of one
            x = np.moveaxis(x, self.example_axes, range(len(self.example_axes)))
        x = x.reshape(-1, *self.rest)
        return np.stack([x.real, x.imag], axis=-1) if x.dtype.kind == "c" else x


class Judge:
    """Measures the error of a whole function.

    Args:
      expected: for each batch, the float function's values of `Compared`.
      is_label: as in `Compared`.
      shapes: a batch size and the shapes of those values, for each batch and for any other that was tried.
    """

    def __init__(
        self,
        expected: Sequence[Sequence[np.ndarray]],
        is_label: Sequence[bool],
        shapes: Sequence[tuple[int, Sequence[Shape]]],
    ) -> None:
        self._expected, self._shapes = expected, shapes
        self._measures: list[tuple[int, _Arrangement, Labels | Numbers]] = []
        for index, each in enumerate(is_label):
            self._add(index, each)
        if not self._measures:
            raise ValueError(
                "the error of 8 bits cannot be measured, as fn's results hold no finite number on these "
                "batches; return arrays, and calibrate on data that the function can handle"
            )
        if not all(yardstick.varies for _, _, yardstick in self._measures):
            for index in range(len(is_label), len(expected[0])):
                self._add(index, is_label=False)

    def _add(self, index: int, is_label: bool) -> None:
        arrays = [results[index] for results in self._expected]
        if any(np.isfinite(x).any() for x in arrays):
            sizes, shapes = zip(*((size, each[index]) for size, each in self._shapes), strict=True)
            for arrange in _Arrangement.all_for(shapes, sizes):
                tables = [arrange(_as_numbers(x)) for x in arrays]
                self._measures.append((index, arrange, Labels(tables) if is_label else Numbers(tables)))

    def error(self, actual: Mapping[int, Sequence[np.ndarray]]) -> float:
        """Of these values, by the number of their batch. The worst result decides."""
        errors = [0.0]
        for index, arrange, yardstick in self._measures:
            tables = {number: arrange(_as_numbers(results[index])) for number, results in actual.items()}
            if any(each.size for each in tables.values()):
                errors.append(yardstick.error(tables))
        return max(errors)


def _as_numbers(x: np.ndarray) -> np.ndarray:
    """In a dtype that NumPy computes in, and that holds them exactly."""
    is_inexact = jnp.issubdtype(x.dtype, np.inexact)
    return np.asarray(x, jnp.promote_types(x.dtype, np.float32) if is_inexact else np.float64)
