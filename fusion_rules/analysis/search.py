"""Searches the program around a node or a value."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def reachable(
    start: Item, neighbours: Callable[[Item], Iterable[Item]], limit: float = math.inf
) -> Iterator[Item]:
    """`start` and what it leads to, nearest first. Once it has found `limit` items, it looks no further."""
    found, seen = [start], {start}
    for item in found:
        yield item
        if len(found) < limit:
            unseen = [each for each in dict.fromkeys(neighbours(item)) if each not in seen]
            found += unseen
            seen.update(unseen)
