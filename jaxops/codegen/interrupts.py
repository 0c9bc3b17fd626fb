"""Keeps Ctrl-C, and whatever else a signal handler raises, out of llvmlite.

An exception between two of its steps can free an object twice, or leave its lock held for good. Python runs
signal handlers on the main thread alone, so the work moves to another, and no handler has to be replaced.

`Thread` and `Future` wait in Python code, where an interrupt can leave their locks held too. So this uses
only primitives that are written in C.
"""

import _thread
import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A handler's exception reaches the caller before `function` starts, or once it has finished."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if threading.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        return _on_another_thread(functools.partial(function, *args, **kwargs))

    return run


def _on_another_thread(function: Callable[[], Result]) -> Result:
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    permit = threading.RLock()

    def work() -> None:
        if permit.acquire(blocking=False):
            try:
                outcomes.put((function(), None))
            except BaseException as error:
                outcomes.put((None, error))
            permit.release()

    try:
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # Python starts no thread once it is exiting.
            work()
        result, error = outcomes.get()
    finally:
        _take_back(permit)
    if error is not None:
        raise error
    return result


def _take_back(permit: _thread.RLock) -> None:
    """Waits for work that has started, through further Ctrl-Cs: an exit would destroy LLVM under it."""
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            permit.acquire()
            return
