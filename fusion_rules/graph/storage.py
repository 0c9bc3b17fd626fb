"""Which constants a program may hold. Work on weights must not multiply the memory that they take."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fusion_rules.graph.graph import Graph, Value

_FEW_ELEMENTS = 2**18
_MAX_COPIES = 3


class Storage:
    """One for each program, made once its constants are simplified."""

    def __init__(self, root: Graph) -> None:
        nodes = (node for node in root.all_nodes() if not node.bodies)
        readers = (node for node in nodes if not (node.outputs and node.output.is_constant))
        reads = [value for node in readers for value in node.inputs if value.is_constant]
        self._read = _sizes_by_source(reads)
        self._distinct = _sizes_by_source(list({value.identity: value for value in reads}.values()))
        self._made: dict[Hashable, Any] = {}

    def holds(self, value: Value) -> bool:
        """Whether `value` is constant, and neither grown from less nor one of many variants of an array."""
        if not value.is_constant:
            return False
        if value.size <= _FEW_ELEMENTS:
            return True
        source = value.source.identity
        has_few_variants = self._distinct[source] <= _MAX_COPIES * value.source_size
        return value.size <= value.source_size and (has_few_variants or value.identity == source)

    def is_shared(self, value: Value) -> bool:
        """Whether some part of the array that this constant comes from is read twice."""
        return self._read[value.source.identity] > max(value.source_size, value.size)

    def made_once(self, value: Value, form: Hashable, make: Callable[[Any], Any]) -> Any:
        """`make(value.constant)`, shared between all who ask for this constant in this form."""
        key = value.identity, form
        if key not in self._made:
            self._made[key] = make(value.constant)
        return self._made[key]

    def interned(self, array: np.ndarray) -> np.ndarray:
        """The first array with these contents."""
        return self._made.setdefault((array.shape, hashlib.sha256(array.tobytes()).digest()), array)


def storage_of(graph: Graph) -> Storage:
    root = graph.root
    if root.storage is None:
        root.storage = Storage(root)
    return root.storage


def _sizes_by_source(values: list[Value]) -> Counter[Hashable]:
    sizes: Counter[Hashable] = Counter()
    for value in values:
        sizes[value.source.identity] += value.size
    return sizes
