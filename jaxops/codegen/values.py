"""Typed values. Applying an operator to one emits the instruction and returns its result."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxops.codegen.function import Function

BOOL, F16, BF16, F32, F64 = map(np.dtype, (np.bool_, np.float16, jnp.bfloat16, np.float32, np.float64))
I8, I16, I32, I64, U8, U16, U32, U64 = map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))

# 16-bit floats are held as their bits; arithmetic on them goes through float32.
_TYPES = {BOOL: "i1", F32: "float", F64: "double"} | {
    dtype: f"i{8 * dtype.itemsize}" for dtype in (F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64)
}
DTYPES = frozenset(_TYPES)


def unsigned(itemsize: int) -> np.dtype:
    return np.dtype(f"u{itemsize}")


def type_name(dtype: np.dtype, lanes: int | None = None) -> str:
    return vector_of(_TYPES[dtype], lanes)


def vector_of(element: str, lanes: int | None) -> str:
    return element if lanes is None else f"<{lanes} x {element}>"


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype in (F32, F64):
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype in (F16, BF16):
        return str(np.asarray(number, dtype).view(I16))
    return str(int(number))


def _operator(
    float_op: str, signed_op: str, unsigned_op: str, reflected: bool = False
) -> Callable[..., Value]:
    def emit(self: Value, other: Any) -> Value:
        a, b = aligned(self, other)
        if reflected:
            a, b = b, a
        op = {"f": float_op, "i": signed_op}.get(a.dtype.kind, unsigned_op)
        assert op and a.dtype not in (F16, BF16), f"no such operator for {a.dtype}"
        return a.derive(f"{op} {a}, {b.name}", BOOL if "cmp" in op else a.dtype)

    return emit


class Value:
    """A scalar, or a vector of any number of lanes; LLVM splits long ones into registers.

    Scalars and Python numbers broadcast against vectors. `//` and `%` truncate, as in C.
    """

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators
    known: Any = None  # the number in every lane, if this is a constant

    def __init__(self, code: Function, name: str, dtype: np.dtype, lanes: int | None = None) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value of generated code is not known while generating it")

    __add__ = __radd__ = _operator("fadd", "add", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub", "sub"), _operator("fsub", "sub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", "", ""), _operator("fdiv", "", "", reflected=True)
    __floordiv__ = _operator("", "sdiv", "udiv")
    __mod__ = _operator("", "srem", "urem")
    __and__ = _operator("", "and", "and")
    __or__ = _operator("", "or", "or")
    __xor__ = _operator("", "xor", "xor")
    __lshift__ = _operator("", "shl", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne", "icmp ne")

    def __neg__(self) -> Value:
        return self.derive(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def derive(self, instruction: str, dtype: np.dtype | None = None) -> Value:
        """The result of `instruction`, which has as many lanes as this value."""
        dtype = self.dtype if dtype is None else dtype
        return Value(self.code, self.code.assign(instruction), dtype, self.lanes)

    def like(self, number: Any) -> Value:
        return self.code.constant(number, self.dtype, self.lanes)

    def cast(self, instruction: str, dtype: np.dtype) -> Value:
        return self.derive(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype)

    def resized(self, dtype: np.dtype) -> Value:
        """This integer as another integer type, wrapping if it must."""
        if self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize:
            return self.cast("sext" if self.dtype.kind == "i" else "zext", dtype)
        return self.cast("trunc", dtype) if dtype.itemsize < self.dtype.itemsize else self.view(dtype)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another dtype; the number of lanes follows."""
        lanes = self.lanes
        if dtype.itemsize != self.dtype.itemsize:
            lanes = (lanes or 1) * self.dtype.itemsize // dtype.itemsize
        target = type_name(dtype, lanes)
        name = self.name if target == self.type else self.code.assign(f"bitcast {self} to {target}")
        return Value(self.code, name, dtype, lanes)

    def as_unsigned(self) -> Value:
        return self.view(unsigned(self.dtype.itemsize))

    def splat(self, lanes: int | None) -> Value:
        if self.lanes == lanes or lanes is None:
            return self
        assert self.lanes is None, f"{self.lanes} lanes do not broadcast to {lanes}"
        if self.known is not None:
            return self.code.constant(self.known, self.dtype, lanes)
        return from_lanes([self]).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.assign(f"extractelement {self}, i32 {index}"), self.dtype)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Picks fixed lanes of this vector followed by `other`."""
        picks = self.code.vector(lanes, I32)
        second = f"{self.type} poison" if other is None else other
        name = self.code.assign(f"shufflevector {self}, {second}, {picks}")
        return Value(self.code, name, self.dtype, picks.lanes)

    def head(self, lanes: int) -> Value:
        return self if lanes == self.lanes else self.shuffle(range(lanes))


class Pointer:
    """The address of an element. Adding to it counts elements."""

    def __init__(
        self, code: Function, name: str, dtype: np.dtype = U8, *, read_only: bool = False, space: int = 0
    ) -> None:
        self.code, self.name, self.dtype, self.read_only, self.space = code, name, dtype, read_only, space
        self.type = f"ptr addrspace({space})" if space else "ptr"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, count: Value | int) -> Pointer:
        if isinstance(count, int) and count == 0:
            return self
        offset = count if isinstance(count, Value) else f"i64 {count}"
        name = self.code.assign(f"getelementptr {_TYPES[self._stored]}, {self}, {offset}")
        return Pointer(self.code, name, self.dtype, read_only=self.read_only, space=self.space)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Any) -> None:
        (self + index).store(value if isinstance(value, Value) else self.code.constant(value, self.dtype))

    @property
    def _stored(self) -> np.dtype:
        return U8 if self.dtype == BOOL else self.dtype

    def to(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.code, self.name, dtype, read_only=self.read_only, space=self.space)

    def load(self, lanes: int | None = None, *, align: int | None = None) -> Value:
        stored, note = self._stored, ", !invariant.load !{}" if self.read_only else ""
        instruction = f"load {type_name(stored, lanes)}, {self}, align {align or stored.itemsize}{note}"
        value = Value(self.code, self.code.assign(instruction), stored, lanes)
        return value.differs(0) if self.dtype == BOOL else value

    def store(self, value: Value, *, align: int | None = None) -> None:
        assert value.dtype == self.dtype, f"storing {value.dtype} through a pointer to {self.dtype}"
        value = value.resized(U8) if self.dtype == BOOL else value
        self.code.emit(f"store {value}, {self}, align {align or self.dtype.itemsize}")

    def load_masked(self, mask: Value) -> Value:
        """Lanes whose mask is false touch no memory, and are zero."""
        zeros = self.code.constant(0, self._stored, mask.lanes)
        name = f"llvm.masked.load.{_suffix(zeros)}.p{self.space}"
        value = self.code.call(name, self, self.code.constant(1, I32), mask, zeros, like=zeros)
        return value.differs(0) if self.dtype == BOOL else value

    def store_masked(self, value: Value, mask: Value) -> None:
        name = f"llvm.masked.store.{_suffix(value)}.p{self.space}"
        self.code.call(name, value, self, self.code.constant(1, I32), mask)

    def prefetch(self) -> None:
        """Starts fetching this line into the second cache. Any address will do."""
        read, second_cache, data = (self.code.constant(number, I32) for number in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", self, read, second_cache, data)

    def gather(self, offsets: Iterable[Value]) -> Value:
        """One load per lane, so that nothing between the elements is touched."""
        return from_lanes([self[offset] for offset in offsets])

    def address(self) -> Value:
        return Value(self.code, self.code.assign(f"ptrtoint {self} to i64"), I64)


def aligned(*operands: Any) -> list[Value]:
    """The operands as values of one type. At least one is a value already."""
    values = [each for each in operands if isinstance(each, Value)]
    widest = max(values, key=lambda each: each.lanes or 0)
    assert all(each.dtype == widest.dtype for each in values), [each.dtype for each in values]
    return [each.splat(widest.lanes) if isinstance(each, Value) else widest.like(each) for each in operands]


def select(condition: Value, if_true: Any, if_false: Any) -> Value:
    a, b = (each.splat(condition.lanes) for each in aligned(if_true, if_false))
    return a.derive(f"select {condition.splat(a.lanes)}, {a}, {b}")


def maximum(x: Value, bound: Any) -> Value:
    """Keeps a NaN in `x`."""
    return select(x < bound, bound, x)


def minimum(x: Value, bound: Any) -> Value:
    """Keeps a NaN in `x`."""
    return select(x > bound, bound, x)


def intrinsic(name: str, *operands: Any) -> Value:
    """Calls `llvm.<name>`, whose operands and result have one type."""
    values = aligned(*operands)
    return values[0].code.call(f"llvm.{name}.{_suffix(values[0])}", *values, like=values[0])


def _suffix(value: Value) -> str:
    """How an intrinsic's name spells the type of `value`."""
    kind = "f" if value.dtype in (F32, F64) else "i"
    return f"{f'v{value.lanes}' if value.lanes else ''}{kind}{8 * value.dtype.itemsize}"


def multiply_add(a: Any, b: Any, c: Any) -> Value:
    x, y, z = aligned(a, b, c)
    return intrinsic("fma", x, y, z) if x.dtype.kind == "f" else x * y + z


def from_lanes(scalars: Sequence[Value]) -> Value:
    vector = Value(scalars[0].code, "poison", scalars[0].dtype, len(scalars))
    for lane, scalar in enumerate(scalars):
        vector = vector.derive(f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector
