"""Connected components."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def components(items: Iterable[Item], links: Iterable[tuple[Item, Item]]) -> list[list[Item]]:
    """The items that links join, in the order of `items`."""
    leaders = {item: item for item in items}

    def leader(item: Item) -> Item:
        while leaders[item] != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for first, second in links:
        leaders[leader(first)] = leader(second)
    found: dict[Item, list[Item]] = {}
    for item in leaders:
        found.setdefault(leader(item), []).append(item)
    return list(found.values())
