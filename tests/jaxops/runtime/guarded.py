"""Runs a CPU kernel with every buffer against a page that kills the process when touched."""

import ctypes
import functools
import mmap

import numpy as np

from jaxops.codegen import compiler

_libc = ctypes.CDLL(None)
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


def guarded_copy(array, at_end):
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert _libc.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@functools.cache
def _entry_point(source, machine):
    return _SIGNATURE(*compiler.load(source, machine, "kernel"))


def run_guarded(kernel, shape, dtype, *inputs, defined=None):
    """The kernel's result. It runs twice: with the buffers' ends guarded, and with their starts.

    `defined` masks the elements that the kernel has to write, if that is not all of them.
    """
    results = []
    for at_end, junk in ((True, 0xFF), (False, 0x7B)):
        result = np.full(np.prod(shape) * np.dtype(dtype).itemsize, junk, np.uint8).view(dtype).reshape(shape)
        scratch = np.full(kernel.schedule.scratch_bytes, junk, np.uint8)
        constants, scratch, *buffers = (
            guarded_copy(np.asarray(each), at_end) for each in (kernel.constants, scratch, result, *inputs)
        )
        addresses = np.array([each.ctypes.data for each in buffers], np.int64)
        run = _entry_point(kernel.source, kernel.target.machine)
        run(addresses.ctypes.data, constants.ctypes.data, scratch.ctypes.data, 0, kernel.schedule.tasks)
        results.append(
            buffers[0].copy() if defined is None else np.where(defined, buffers[0], result.dtype.type(0))
        )
    assert results[0].tobytes() == results[1].tobytes(), "the result depends on uninitialized memory"
    return results[0]
