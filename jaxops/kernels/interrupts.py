"""Keeps Ctrl-C, and whatever else a signal handler raises, out of llvmlite.

An exception between two of its steps can free an object twice, or leave its lock held for good. Python runs
signal handlers on the main thread alone, so the work moves to another, and no handler has to be replaced.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A handler's exception reaches the caller once `function` has finished."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        with futures.ThreadPoolExecutor(1, "jaxops") as executor:
            try:
                work = executor.submit(function, *args, **kwargs)
            except RuntimeError:  # Python starts no thread once it is exiting.
                return function(*args, **kwargs)
            try:
                return work.result()
            finally:
                _wait_for(work)

    return run


def _wait_for(work: futures.Future) -> None:
    """Outlasts further Ctrl-Cs, since an exit would destroy LLVM's globals under it."""
    while not work.done():
        with contextlib.suppress(KeyboardInterrupt):
            futures.wait([work])
