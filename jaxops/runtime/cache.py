"""Keeps each kernel loaded while a program needs it, and the most recent of the others up to a budget.

A lowered program holds a `Lease`, and an executable counts as a user of the kernel's slot.
"""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from jaxops.codegen.interrupts import uninterrupted
from jaxops.runtime.slots import Slot

_DEFAULT_MEGABYTES = "32"


class Code(Protocol):
    size: int  # in bytes
    entry: int  # what the platform's handler runs

    def close(self) -> None: ...


class Lease:
    """While it lives, its kernel stays loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, ()  # JAX pickles what a program keeps alive along with it


_loaded: OrderedDict[int, tuple[Code, Slot]] = OrderedDict()  # the most recently asked for comes last
_leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@uninterrupted
def lease(key: int, load: Callable[[], Code]) -> Lease:
    """Makes executables find the code under `key`."""
    budget = _budget()
    with _lock:
        held = _leases.setdefault(key, Lease())
        if key not in _loaded:
            _loaded[key] = load(), Slot(key)
        _loaded.move_to_end(key)
        code, slot = _loaded[key]
        slot.fill(code.entry)
        _unload_beyond(budget)
    return held


def _unload_beyond(budget: int) -> None:
    for key, (code, slot) in reversed(list(_loaded.items())):
        if key not in _leases and not slot.is_used:
            budget -= code.size
            if budget < 0 and slot.retire():
                del _loaded[key]
                code.close()


def _budget() -> int:
    text = os.getenv("JAXOPS_CACHE_MB") or _DEFAULT_MEGABYTES
    if not text.isdecimal():
        raise ValueError(
            f"JAXOPS_CACHE_MB={text!r} is not a number of megabytes; use a whole one, such as 32"
        )
    return int(text) * 10**6
