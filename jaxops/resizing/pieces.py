"""Work on a long table goes a few rows at a time, so that its temporaries stay small and in cache."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_PIECE = 2**16  # elements


def pieces(rows: int, width: int) -> Iterator[slice]:
    step = max(_PIECE // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def by_pieces(function: Callable[[Any], Any], array: Any) -> Any:
    """`function(array)`, for a function that makes each row of its result from that row of `array`."""
    if not isinstance(array, np.ndarray):  # XLA fuses the temporaries of a traced table away
        return function(array)
    row = function(array[:1])
    result = np.empty((len(array), *row.shape[1:]), row.dtype)
    for rows in pieces(len(array), row.size):
        result[rows] = function(array[rows])
    return result
