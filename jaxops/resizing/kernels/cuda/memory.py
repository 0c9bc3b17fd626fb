"""Arrays in global or shared memory, read and written several elements at a time.

A GPU has no vector registers, so the elements that one thread handles together are a list of scalars.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxops.codegen.function import Index
from jaxops.codegen.values import (
    BF16,
    BOOL,
    U8,
    U16,
    U32,
    Pointer,
    Value,
    from_lanes,
    minimum,
    select,
    unsigned,
)
from jaxops.runtime.cuda.device import VECTOR_BYTES

Lanes = list[Value]

WORD_BYTES = 4


def divide(x: Value, divisor: int) -> tuple[Value, Value]:
    """`divmod` for a value that is not negative."""
    quotient = (x.view(unsigned(x.dtype.itemsize)) // divisor).view(x.dtype)
    return quotient, x - quotient * divisor


def split_index(number: Value, lengths: Sequence[int]) -> list[Value]:
    """The coordinates of the element with this number, in row-major order."""
    coordinates = []
    for axis in reversed(range(len(lengths))):
        if math.prod(lengths[:axis]) == 1 and lengths[axis] > 1:
            number, coordinate = number.like(0), number
        else:
            number, coordinate = divide(number, lengths[axis])
        coordinates.append(coordinate)
    return coordinates[::-1]


@dataclass(frozen=True)
class Array:
    """A dense box of elements, whose last axis is a row. `corner` has the coordinates of its first one."""

    start: Pointer
    shape: tuple[int, ...]
    corner: Sequence[Index] | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.start.dtype

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def offset(self, axis: int, coordinate: Value) -> Value:
        return (coordinate - self.corner[axis] if self.corner else coordinate) * self.stride(axis)

    def locate(self, coordinates: Sequence[Index]) -> Value:
        offsets = [self.offset(axis, coordinate) for axis, coordinate in enumerate(coordinates)]
        return sum(offsets[1:], offsets[0])

    def load(self, terms: Sequence[Index], count: int) -> Lanes:
        """`count` elements of a row, from the sum of `terms`.

        That is a multiple of `count` if the length of a row is. Whole numbers stay apart from the other
        terms, since an instruction adds one to its address for free.
        """
        constant = sum(term for term in terms if isinstance(term, int))
        values = [term for term in terms if isinstance(term, Value)]
        if self.shape[-1] % count:
            return self.load_unaligned(sum(values[1:], values[0]) + constant, count)
        return load_aligned(functools.reduce(Pointer.__add__, values, self.start) + constant, count)

    def load_unaligned(self, offset: Value, count: int) -> Lanes:
        """Cuts the elements out of two aligned loads. Those past the end of the array are arbitrary."""
        itemsize = self.dtype.itemsize
        size = min(count, VECTOR_BYTES // itemsize)
        if size < count:
            return [x for part in range(0, count, size) for x in self.load_unaligned(offset + part, size)]
        last = math.prod(self.shape) - 1
        if size * itemsize < WORD_BYTES or size == 1:
            return [self.start[minimum(offset + lane, last)] for lane in range(size)]
        length, chunk = size * itemsize // WORD_BYTES, offset & -size
        pair = [self.start + minimum(chunk + step, last - last % size) for step in (0, size)]
        words = [word for each in pair for word in load_aligned(each.to(U32), length)]
        skipped = (offset.resized(U32) & (size - 1)) * itemsize
        while length > 1:
            length //= 2
            moves = (skipped & (length * WORD_BYTES)).differs(0)
            words = [select(moves, far, near) for near, far in zip(words, words[length:], strict=False)]
        if itemsize < WORD_BYTES:
            words = [
                low.code.call("llvm.fshr.i32", high, low, skipped * 8, like=low)
                for low, high in itertools.pairwise(words)
            ]
        return _unpack(words[: size * itemsize // WORD_BYTES], self.dtype)

    def store(self, offset: Value, lanes: Lanes) -> None:
        """`offset` is a multiple of the number of lanes."""
        size = min(len(lanes), VECTOR_BYTES // self.dtype.itemsize)
        for part in range(0, len(lanes), size):
            pointer = self.start + offset + part
            if size == 1:
                pointer.store(lanes[part])
                continue
            elements = [x.resized(U8) if x.dtype == BOOL else x for x in lanes[part : part + size]]
            byte_count = size * self.dtype.itemsize
            packed = from_lanes(elements).view(unsigned(min(byte_count, WORD_BYTES)))
            pointer.to(packed.dtype).store(packed, align=byte_count)


def load_aligned(pointer: Pointer, count: int) -> Lanes:
    dtype = pointer.dtype
    size = min(count, VECTOR_BYTES // dtype.itemsize)
    if size < count:
        return [x for part in range(0, count, size) for x in load_aligned(pointer + part, size)]
    byte_count = count * dtype.itemsize
    if count == 1 or byte_count < WORD_BYTES:
        return [pointer[lane] for lane in range(count)]
    if byte_count == WORD_BYTES:
        return _unpack([pointer.to(U32).load()], dtype)
    words = pointer.to(U32).load(byte_count // WORD_BYTES, align=byte_count)
    return _unpack([words.lane(index) for index in range(byte_count // WORD_BYTES)], dtype)


def _unpack(words: Lanes, dtype: np.dtype) -> Lanes:
    if dtype.itemsize > WORD_BYTES:
        return [from_lanes(words[index : index + 2]).view(dtype).lane(0) for index in range(0, len(words), 2)]
    if dtype == BF16:
        # This hides the word from LLVM, which would split it into 16-bit registers only to widen them.
        halves = [_pick_bytes(word, 0x3210) >> shift for word in words for shift in (0, 16)]
        return [x.resized(U16).view(BF16) for x in halves]
    selectors = {1: (0x4440, 0x4441, 0x4442, 0x4443), 2: (0x4410, 0x4432)}
    if dtype.kind == "u" and dtype.itemsize in selectors:
        picked = (_pick_bytes(word, each) for word in words for each in selectors[dtype.itemsize])
        return [x.resized(dtype) for x in picked]
    shifts = range(0, 8 * WORD_BYTES, 8 * dtype.itemsize)
    bits = [(word >> shift).resized(unsigned(dtype.itemsize)) for word in words for shift in shifts]
    return [x.differs(0) if dtype == BOOL else x.view(dtype) for x in bits]


def _pick_bytes(word: Value, selector: int) -> Value:
    """Each hexadecimal digit of `selector` numbers a byte of `word`, or is 4 for zero."""
    return word.code.call("llvm.nvvm.prmt", word, word.like(0), word.like(selector), like=word)
