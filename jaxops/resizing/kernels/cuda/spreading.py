"""A pass turned inside out: each input is loaded once, and spread over the sums that are still open.

When an axis shrinks under a wide filter, neighbouring windows overlap several times over. Here the inputs
are cut into chunks, where chunk `c` ends with the window of output `c` and adds to the next few outputs too.
"""

import weakref

import numpy as np

from jaxops.resizing.taps import TapTable

_MAX_CHUNK = 12
_MAX_OPEN_SUMS = 6

_known: weakref.WeakKeyDictionary[TapTable, tuple[TapTable, ...]] = weakref.WeakKeyDictionary()


def spread_tables(table: TapTable) -> tuple[TapTable, ...]:
    """One table for each of the `n` open sums, or none if `table` has no such form.

    They have the same windows: the chunks. Row `c + n - 1` of table `k` is what chunk `c` adds to output
    `c + k`. The first rows are chunks that come before the end of the first window.
    """
    if table not in _known:
        _known[table] = _spread(table)
    return _known[table]


def _spread(table: TapTable) -> tuple[TapTable, ...]:
    present = table.weights != 0
    if not present.any(axis=1).all() or table.taps > _MAX_CHUNK * _MAX_OPEN_SUMS:
        return ()
    starts = table.first + present.argmax(axis=1)
    stops = np.maximum.accumulate(table.first + table.taps - present[:, ::-1].argmax(axis=1))
    # Whole chunks are put in front, for the inputs of the first window.
    length, outputs = int(np.diff(stops).max(initial=1)), np.arange(table.output_length)
    stops = np.concatenate([stops[0] - length * np.arange(_MAX_OPEN_SUMS, 0, -1), stops])
    count = int((outputs + _MAX_OPEN_SUMS + 1 - np.searchsorted(stops, starts, side="right")).max())
    if length > _MAX_CHUNK or not 2 <= count <= _MAX_OPEN_SUMS:
        return ()
    bounds = stops[_MAX_OPEN_SUMS - count :]
    first = np.clip(bounds[1:] - length, 0, table.input_length - length)
    inputs = first[:, None] + np.arange(length)
    in_chunk = (inputs >= bounds[:-1, None]) & (inputs < bounds[1:, None])
    tables = []
    for ahead in range(count):
        targets = np.clip(np.arange(len(first)) + ahead - (count - 1), 0, table.output_length - 1)
        taps = inputs - table.first[targets, None]
        weights = table.weights[targets[:, None], np.clip(taps, 0, table.taps - 1)]
        is_present = in_chunk & (taps >= 0) & (taps < table.taps)
        tables.append(TapTable(table.input_length, first, weights * is_present))
    return tuple(tables)
