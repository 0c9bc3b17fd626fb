"""Lets glibc reuse the memory of results from 32 to 64 MB, as it does that of smaller ones.

glibc returns each freed block above a threshold to the system, so the next call gets fresh pages, and
clearing those takes twice as long as a kernel does. It raises that threshold by itself as a program frees
larger blocks, but only up to 32 MB. This takes it one step further, once a kernel has such a result.
"""

import ctypes
import functools
import os
import platform

_GLIBC_CEILING = 31 << 20  # a little under, for the allocator's own overhead
_REUSED_UP_TO = 64 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def expect_result(size: int) -> None:
    if _GLIBC_CEILING <= size < _REUSED_UP_TO:
        _raise_thresholds()


@functools.cache
def _raise_thresholds() -> None:
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if (
        is_tuned
        or "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "")
        or os.getenv("JAXOPS_REUSE_MEMORY") == "0"
    ):
        return
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _REUSED_UP_TO):
            mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED_UP_TO)  # glibc's own proportion
