"""The operand that holds a kernel's lengths and tables, so that one piece of code serves many shapes."""

import numpy as np

from jaxops.codegen.values import I64, Pointer, Value

_CACHE_LINE = 64


class Constants:
    """Collects data for the operand at `base`, and emits the loads that fetch it."""

    def __init__(self, base: Pointer, header: tuple[int, ...] = ()) -> None:
        self._base = Pointer(base.code, base.name, read_only=True, space=base.space)
        self._integers = list(header)
        self._arrays: dict[int, np.ndarray] = {}

    def integer(self, number: int) -> Value:
        self._integers.append(number)
        with self._base.code.at_entry():
            return self._base.to(I64)[len(self._integers) - 1]

    def array(self, array: np.ndarray) -> Pointer:
        self._arrays[len(self._integers)] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        offset = self.integer(0)  # `pack` fills it in
        with self._base.code.at_entry():
            return (self._base + offset).to(array.dtype)

    def pack(self) -> np.ndarray:
        integers = np.array(self._integers, np.int64)
        parts, size = [integers.view(np.uint8)], integers.nbytes
        for slot, array in self._arrays.items():
            gap = -size % _CACHE_LINE
            integers[slot] = size + gap
            parts += [np.zeros(gap, np.uint8), array]
            size += gap + array.size
        return np.concatenate(parts)
