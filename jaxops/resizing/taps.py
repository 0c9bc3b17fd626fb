"""Tap tables: how each output of one axis is a weighted sum of a window of inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.arguments import Length
from jaxops.resizing.pieces import by_pieces, pieces

# A NumPy array, or a traced JAX array where a length is symbolic.
TableArray = Any


def array_module(*lengths: Length) -> Any:
    """NumPy for known lengths. Symbolic ones need jax.numpy, which builds the table at run time."""
    return jnp if any(map(jax.export.is_symbolic_dim, lengths)) else np


@dataclass(frozen=True, eq=False)
class TapTable:
    """`output[o] = sum(weights[o, k] * input[first[o] + k] for k in range(taps))`.

    A tap of weight zero is absent: it adds nothing, even where its input is NaN or infinite.
    Builders may let windows overhang the input; those taps are absent too.
    """

    input_length: Length
    first: TableArray  # (outputs,) integers
    weights: TableArray  # (outputs, taps) float64

    @classmethod
    def picking(cls, input_length: Length, indices: TableArray) -> TapTable:
        """Each output copies one input. An index outside the input gives zero."""
        return cls(input_length, indices, indices.__array_namespace__().ones((*indices.shape, 1)))

    @property
    def output_length(self) -> Length:
        return self.weights.shape[0]

    @property
    def taps(self) -> Length:
        return self.weights.shape[1]

    @property
    def is_traced(self) -> bool:
        return isinstance(self.first, jax.Array)

    @property
    def _xp(self) -> Any:
        return jnp if self.is_traced else np

    @property
    def indices(self) -> TableArray:
        return self.first[:, None] + self._xp.arange(self.taps)

    @property
    def is_identity(self) -> bool:
        """Whether this trimmed table copies its input."""
        return (
            not self.is_traced
            and self.weights.shape == (self.input_length, 1)
            and bool(np.all(self.weights == 1))
            and np.array_equal(self.first, np.arange(self.input_length))
        )

    @property
    def span(self) -> tuple[int, int]:
        """Where the windows start and stop, all together."""
        return int(self.first.min()), int(self.first.max()) + self.taps

    def without_overhang(self) -> TapTable:
        """Taps outside the input get weight zero."""

        def inside(rows: TapTable) -> TableArray:
            indices = rows.indices
            return self._xp.where((indices >= 0) & (indices < self.input_length), rows.weights, 0)

        return self._with_overhanging_rows(inside)

    def repeating_edges(self) -> TapTable:
        """Taps outside the input read the nearest edge sample."""
        xp, last = self._xp, self.input_length - 1

        def folded(rows: TapTable) -> TableArray:
            indices = rows.indices
            before = xp.where(indices < 0, rows.weights, 0).sum(axis=1, keepdims=True)
            after = xp.where(indices > last, rows.weights, 0).sum(axis=1, keepdims=True)
            moved = rows.without_overhang()._starting_at(xp.clip(rows.first, 0, last), self.taps)
            indices = moved.indices
            return moved.weights + before * (indices == 0) + after * (indices == last)

        return replace(self._with_overhanging_rows(folded), first=xp.clip(self.first, 0, last))

    def normalized(self) -> TapTable:
        """Each output's weights sum to one, unless they summed to zero."""

        def scaled(weights: TableArray) -> TableArray:
            total = weights.sum(axis=1, keepdims=True)
            return weights / self._xp.where(total == 0, 1, total)

        return replace(self, weights=by_pieces(scaled, self.weights))

    def unpadded(self, before: int, after: int) -> TapTable:
        """The table for data that lacks the zeros at its ends which this one was built for."""
        return TapTable(self.input_length - before - after, self.first - before, self.weights)

    def trimmed(self) -> TapTable:
        """The equal table with the fewest taps, and with every window inside the input."""
        table = self.without_overhang()
        if self.is_traced:
            return table
        first, used, taps = np.empty_like(self.first), np.empty(self.output_length, bool), 1
        for rows in pieces(*self.weights.shape):
            present = table.weights[rows] != 0
            start, stop = present.argmax(axis=1), self.taps - present[:, ::-1].argmax(axis=1)
            first[rows], used[rows] = self.first[rows] + start, present.any(axis=1)
            taps = int(np.max(stop - start, where=used[rows], initial=taps))
        if not used.all():
            # An output with no taps borrows a neighbour's window, so that nearby outputs read nearby inputs.
            first = first[np.maximum.accumulate(np.where(used, np.arange(len(used)), used.argmax()))]
        return table._starting_at(first.clip(0, self.input_length - taps, out=first), taps)

    def moving_forward(self) -> TapTable:
        """The equal table whose windows never step back, if this trimmed one has such a form; else itself."""
        moved = self._starting_at(np.minimum.accumulate(self.first[::-1])[::-1], self.taps)
        return moved if np.count_nonzero(moved.weights) == np.count_nonzero(self.weights) else self

    def transposed(self) -> TapTable:
        """The table of the transposed linear map, from a trimmed table with known lengths."""

        def entries() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            for rows in pieces(*self.weights.shape):
                outputs, taps = np.nonzero(self.weights[rows])
                outputs += rows.start
                yield self.first[outputs] + taps, outputs, self.weights[outputs, taps]

        first, count = np.full(self.input_length, self.output_length), 1
        for inputs, outputs, _ in entries():
            np.minimum.at(first, inputs, outputs)
            count = np.max(outputs - first[inputs] + 1, initial=count)
        weights = np.zeros((self.input_length, count))
        for inputs, outputs, values in entries():
            weights[inputs, outputs - first[inputs]] = values
        return TapTable(self.output_length, first, weights).trimmed()

    def _with_overhanging_rows(self, weigh: Callable[[TapTable], TableArray]) -> TapTable:
        """`weigh` gives new weights for some rows, and keeps those of a window that is inside the input."""
        if self.is_traced:
            return replace(self, weights=weigh(self))
        rows = np.flatnonzero((self.first < 0) | (self.first > self.input_length - self.taps))
        if not rows.size:
            return self
        weights = self.weights.copy()
        for some in (rows[piece] for piece in pieces(rows.size, self.taps)):
            weights[some] = weigh(TapTable(self.input_length, self.first[some], weights[some]))
        return replace(self, weights=weights)

    def _starting_at(self, first: TableArray, taps: Length) -> TapTable:
        """Moves each window over the same weights. It keeps `taps` of them, which is no more than it had."""
        xp = self._xp

        def shifted(rows: Any) -> TableArray:
            columns = (first[rows] - self.first[rows])[:, None] + xp.arange(taps)
            kept = xp.clip(columns, 0, self.taps - 1)
            return xp.where(columns == kept, xp.take_along_axis(self.weights[rows], kept, axis=1), 0)

        if self.is_traced:
            return TapTable(self.input_length, first, shifted(slice(None)))
        moved = np.flatnonzero(first != self.first)
        if taps == self.taps and not moved.size:
            return self
        weights = self.weights[:, :taps].copy()
        for some in (moved[piece] for piece in pieces(moved.size, self.taps)):
            weights[some] = shifted(some)
        return TapTable(self.input_length, first, weights)


@dataclass(frozen=True)
class Sampling:
    """The recipe `build(input_length, output_length, *options)` for one axis's table.

    Equations carry the recipe, which is cheap to hash and print; the table is built when JAX lowers.
    `build` is a module-level function that cannot fail, and it never sees a length of zero.
    """

    build: Callable[..., TapTable]
    input_length: Length
    output_length: Length
    options: tuple[Hashable, ...] = ()

    def table(self) -> TapTable:
        return self.build(self.input_length, self.output_length, *self.options).trimmed()

    def __repr__(self) -> str:
        arguments = ", ".join(map(str, (self.input_length, self.output_length, *self.options)))
        return f"{self.build.__name__}({arguments})"
