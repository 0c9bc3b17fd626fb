"""The table in which XLA's executables find their kernels, and count themselves as users.

An executable is built and destroyed on any thread, even after Python has exited. So the table is a linked
list that generated code keeps without locks. A slot takes 32 bytes, and stays for good with its key.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from jaxops.codegen import atomics, compiler
from jaxops.codegen.function import Function, Module
from jaxops.codegen.values import I64, Pointer
from jaxops.runtime.ffi_layout import Record

SLOT = np.dtype([(name, I64) for name in ("users", "entry", "key", "next")])
_RETIRED = 1 << 62  # set in `users` while the slot has no kernel


class Slot:
    """The slot of one kernel. Only one thread at a time may make, fill or retire slots."""

    def __init__(self, key: int) -> None:
        self._address = _function("find_or_add")(key, 0)
        self._users = ctypes.c_int64.from_address(self._address)

    @property
    def is_used(self) -> bool:
        return bool(self._users.value & ~_RETIRED)

    def fill(self, entry: int) -> None:
        _function("fill")(self._address, entry)

    def retire(self) -> bool:
        """Bars new users, unless there is one now. Returns whether the kernel may be unloaded."""
        return bool(_function("retire")(self._address, 0))


def address_of(name: str) -> int:
    """Of `i64 hold(i64 key)`, which returns a slot or 0, or of `void release(i64 slot)`."""
    return _addresses()[name]


@functools.cache
def _function(name: str) -> Callable[[int, int], int]:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(address_of(name))


@functools.cache
def _addresses() -> dict[str, int]:
    module = Module()
    _emit_find(module.function("find", I64, returns="i64"))
    _emit_hold(module.function("hold", I64, returns="i64"))
    _emit_release(module.function("release", I64))
    for name, emit in (("find_or_add", _emit_find_or_add), ("fill", _emit_fill), ("retire", _emit_retire)):
        emit(module.function(name, I64, I64, returns="i64"))
    names = [function.name for function in module.functions]
    addresses = compiler.load(f"@first = internal global i64 0\n{module}", compiler.host_machine(), *names)
    return dict(zip(names, addresses, strict=True))


def _emit_find(code: Function) -> None:
    current = code.variable(atomics.load(Pointer(code, "@first", I64)))
    with code.repeat() as go_on:
        go_on(current.value.differs(0))
        slot = Record(current.value, SLOT)
        go_on(slot["key"].differs(code.parameters[0]))
        current.value = slot["next"]
    code.leave(current.value)


def _emit_find_or_add(code: Function) -> None:
    key, first = code.parameters[0], Pointer(code, "@first", I64)
    found = code.call("find", key, like=key)
    with code.when(found.differs(0)):
        code.leave(found)
    slot = Record(code.call("malloc", code.constant(SLOT.itemsize), like=Pointer(code, "")), SLOT)
    slot.update(users=_RETIRED, key=key, next=first[0])
    atomics.update("xchg", first, slot.start.address())
    code.leave(slot.start.address())


def _emit_fill(code: Function) -> None:
    slot = Record(code.parameters[0], SLOT)
    slot.update(entry=code.parameters[1])
    atomics.update("and", slot.field("users"), ~_RETIRED)


def _emit_retire(code: Function) -> None:
    users = Record(code.parameters[0], SLOT).field("users")
    atomics.replace(users, 0, _RETIRED)
    code.leave(atomics.load(users).equals(_RETIRED).resized(I64))


def _emit_hold(code: Function) -> None:
    found = code.call("find", code.parameters[0], like=code.parameters[0])
    with code.when(found.differs(0)):
        with code.when(atomics.add(Record(found, SLOT).field("users"), 1) < _RETIRED):
            code.leave(found)
        code.call("release", found)


def _emit_release(code: Function) -> None:
    atomics.add(Record(code.parameters[0], SLOT).field("users"), -1)
