"""How far one of a function's results moves in 8 bits, relative to how it varies across examples.

One mean square would be blind to all that is small or rare beside the rest. So a result is split into parts
of like scale, each is judged in several ways, and the error is the worst of these.

`Labels` and `Numbers` are made from the float function's result on each batch, with the examples along
axis 0. Their `error` takes other results, by the number of their batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

RUINED = 1e6  # the largest error, which keeps a stored calibration finite

# By chance alone, the worst of many examples or columns is a few times worse than their mean.
_CHANCE = 4
_ENOUGH = 8  # values, to tell a column's own scale
_SCALE_GAP, _UNCERTAIN_SCALE_GAP = 3, 16  # between parts, with enough values and without
_FAR_OUT = 6  # times the usual deviation
_MAX_SINGLE_COLUMNS = 4096
# Magnitudes from 2 ** _LEAST_FILL up are set apart, if this many powers of two below them are unused.
_LEAST_FILL, _FILL_GAP = 4, 2


class Labels:
    """The share that disagree, over the share that always giving the commonest label would get wrong."""

    varies = False  # Agreement on a few examples is weak evidence.

    def __init__(self, expected: Sequence[np.ndarray]) -> None:
        self._expected = expected
        _, counts = np.unique(np.concatenate(expected), return_counts=True)
        self._uncommon = float(1 - counts.max() / counts.sum()) or 1.0

    def error(self, actual: Mapping[int, np.ndarray]) -> float:
        differs = np.concatenate([x != self._expected[number] for number, x in actual.items()])
        return float(differs.mean()) / self._uncommon


class Numbers:
    def __init__(self, expected: Sequence[np.ndarray]) -> None:
        self._values = values = np.concatenate(expected)
        self._rows = np.split(np.arange(len(values)), np.cumsum([len(each) for each in expected[:-1]]))
        self._tiers = _tiers(values)
        self._is_plain = np.isfinite(values) & (self._tiers == 0)
        self._deviations, varies = _deviations(values, self._is_plain)
        self.varies = varies and len(values) >= _ENOUGH  # many and different enough to judge by
        self._tables = [_Table(values, self._deviations, axes) for axes in _column_axes(values.shape)]
        usual = np.zeros(values.shape[1:])
        for table in self._tables:
            usual = np.maximum(usual, table.column_spreads)
        self._is_rare = abs(self._deviations) > _FAR_OUT * usual

    def error(self, actual: Mapping[int, np.ndarray]) -> float:
        rows = np.concatenate([self._rows[number] for number in actual])
        values, expected = np.concatenate(list(actual.values())), self._values[rows]
        is_finite = np.isfinite(expected)
        is_same = (values == expected) | (np.isnan(values) & np.isnan(expected))
        if not np.where(is_finite, np.isfinite(values), is_same).all():
            return RUINED
        changes = np.subtract(values, expected, out=np.zeros(values.shape), where=is_finite)
        squares = list(self._set_apart(changes, rows))
        changes *= self._is_plain[rows]
        squares += [each for table in self._tables for each in table.squared_errors(changes, rows)]
        return min(float(np.sqrt(max(squares))), RUINED)

    def _set_apart(self, changes: np.ndarray, rows: np.ndarray) -> Iterator[float]:
        """Values far from all others, such as a small object in a large map, count by their own size."""
        is_rare, tiers = self._is_rare[rows], self._tiers[rows]
        yield _ratio(_energy(changes[is_rare]), _energy(self._deviations[rows][is_rare]))
        for tier in range(1, tiers.max() + 1):
            yield _ratio(_energy(changes[tiers == tier]), _energy(self._values[rows][tiers == tier]))


class _Part(NamedTuple):
    """Columns of like scale."""

    columns: np.ndarray
    weights: np.ndarray  # which put their squares in one unit
    variation: np.ndarray  # of each example, as a mean square in that unit
    usual: float  # the variation of an ordinary example


class _Table:
    """A result as a table: a row for each example, and a column for each index along `axes`."""

    def __init__(self, values: np.ndarray, deviations: np.ndarray, axes: tuple[int, ...]) -> None:
        self._axes = axes
        self._squares = squares = self._mean_squares(deviations)
        shape = [length if axis in axes else 1 for axis, length in enumerate(values.shape)]
        self.column_spreads = np.sqrt(squares.mean(axis=0)).reshape(shape[1:])
        others = tuple(axis for axis in range(values.ndim) if axis not in axes)
        is_share = ((values.min(others) >= 0) & (values.max(others) <= 1)).reshape(-1)
        is_probability = is_share & (values.max(others).reshape(-1) > 0.5)

        counts = np.count_nonzero(squares, axis=0)
        ceiling = _FAR_OUT**2 * _quantile(np.where(squares > 0, squares, np.nan), 0.75)
        scales = np.minimum(squares, ceiling).mean(axis=0)  # which one outlier cannot inflate
        # A channel that seldom fires has no scale to speak of, nor has the probability of an unlikely class.
        is_sparse = (counts < min(_ENOUGH, len(squares)) / 2) | (is_share & (squares.max(axis=0) > ceiling))
        evidence = values.size // len(scales)
        self._dense = np.flatnonzero(~is_sparse) if evidence >= _ENOUGH else np.zeros(0, int)
        self._parts = []
        for columns in _by_scale(np.flatnonzero(~is_sparse), scales, evidence):
            self._parts.append(self._part(columns, 1 / _units(scales[columns], evidence), is_probability))
        if (columns := np.flatnonzero(is_sparse & (counts > 0))).size:
            units = np.full(len(columns), squares[:, columns].mean())
            self._parts.append(self._part(columns, 1 / units, is_probability))
        self._constant = np.flatnonzero(counts == 0)
        self._least_unit = min((1 / each.weights.min() for each in self._parts), default=0.0)

    def _mean_squares(self, x: np.ndarray) -> np.ndarray:
        every = list(range(x.ndim))
        sums = np.einsum(x, every, x, every, [0, *self._axes]).reshape(len(x), -1)
        return sums / (x.size // sums.size)

    def _part(self, columns: np.ndarray, weights: np.ndarray, is_probability: np.ndarray) -> _Part:
        variation = self._squares[:, columns] @ weights / len(columns)
        mean, median = variation.mean(), np.median(variation)
        # One huge example must not excuse the errors of all the others. A probability cannot be huge.
        usual = mean if is_probability[columns].any() or not median else min(mean, _CHANCE * median)
        return _Part(columns, weights, variation, float(usual))

    def squared_errors(self, changes: np.ndarray, rows: np.ndarray) -> Iterator[float]:
        squares = self._mean_squares(changes)
        for columns, weights, variation, usual in self._parts:
            errors = squares[:, columns] @ weights / len(columns)
            yield errors.mean() / max(variation.mean(), variation[rows].mean())
            relative = errors / np.maximum(variation[rows], usual)
            yield max(relative.mean(), relative.max() / _CHANCE**2)
        if self._dense.size:
            variations = np.maximum(self._squares.mean(axis=0), self._squares[rows].mean(axis=0))
            yield (squares.mean(axis=0)[self._dense] / variations[self._dense]).max() / _CHANCE**2
        if self._constant.size:
            yield _ratio(squares[:, self._constant].mean(), self._least_unit)


def _column_axes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Scales may differ along any axis, and in a small result from each element to the next."""
    axes = tuple(axis for axis in range(1, len(shape)) if shape[axis] > 1)
    choices: list[tuple[int, ...]] = [(axis,) for axis in axes]
    if len(axes) != 1 and np.prod(shape[1:]) <= _MAX_SINGLE_COLUMNS:
        choices.append(axes)
    return choices


def _by_scale(columns: np.ndarray, squares: np.ndarray, evidence: int) -> list[np.ndarray]:
    """Splits the columns where their scales, each from `evidence` values, leave a gap."""
    if not columns.size or evidence == 1:
        return [columns] if columns.size else []
    columns = columns[np.argsort(squares[columns])]
    gap = _SCALE_GAP if evidence >= _ENOUGH else _UNCERTAIN_SCALE_GAP
    return np.split(columns, 1 + np.flatnonzero(squares[columns[1:]] > gap**2 * squares[columns[:-1]]))


def _units(squares: np.ndarray, evidence: int) -> np.ndarray:
    """Columns that may differ only by chance share their mean scale. Any other keeps its own."""
    middle = np.quantile(squares, 0.5, method="higher")
    is_alike = (squares < _SCALE_GAP**2 * middle) & (middle < _SCALE_GAP**2 * squares) | (evidence < _ENOUGH)
    return np.where(is_alike, squares[is_alike].mean(), squares)


def _tiers(values: np.ndarray) -> np.ndarray:
    """0 for ordinary values. Those far larger than others in their place, as a mask's are, get 1 and up."""
    is_finite = np.isfinite(values)
    exponents = np.frexp(np.where(is_finite, values, 0))[1].clip(0)
    used = np.flatnonzero(np.bincount(exponents.reshape(-1)))
    starts = used[1:][(np.diff(used) > _FILL_GAP) & (used[1:] > _LEAST_FILL)]
    if not starts.size:
        return np.zeros(values.shape, np.int16)
    tiers = np.digitize(exponents, starts).astype(np.int16)
    lowest = tiers.min(axis=0, where=is_finite, initial=len(starts))
    return np.where(is_finite & (tiers > lowest), tiers, 0)


def _deviations(values: np.ndarray, is_plain: np.ndarray) -> tuple[np.ndarray, bool]:
    """From the median example, and whether that is so. If all are alike, from the median element, or 0."""
    plain = np.where(is_plain, values, np.nan)
    rounding = 4 * np.finfo(values.dtype).eps

    def around(centre: np.ndarray) -> np.ndarray | None:
        deviations = np.subtract(values, centre, out=np.zeros(values.shape), where=is_plain)
        return deviations if np.any(abs(deviations) > rounding * abs(centre)) else None

    if (deviations := around(_quantile(plain, 0.5))) is not None:
        return deviations, True
    if (deviations := around(_quantile(plain.reshape(-1, 1), 0.5))) is not None:
        return deviations, False
    return np.where(is_plain, values, 0).astype(float), False


def _quantile(values: np.ndarray, share: float) -> np.ndarray:
    """Along axis 0 and without NaNs, or 0 if there are only those. NumPy's own takes one column at a time."""
    ordered = np.sort(values, axis=0)
    place = share * (np.count_nonzero(~np.isnan(ordered), axis=0, keepdims=True) - 1).clip(0)
    below, above = (np.take_along_axis(ordered, f(place).astype(int), 0)[0] for f in (np.floor, np.ceil))
    return np.nan_to_num(below / 2 + above / 2)


def _energy(x: np.ndarray) -> float:
    return float(np.square(x, dtype=float).sum())


def _ratio(error: float, variation: float) -> float:
    if variation:
        return error / variation
    return RUINED**2 if error else 0.0
