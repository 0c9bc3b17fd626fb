"""Times kernels by the GPU's own clock. Through JAX, the cost of a call would hide the short ones."""

import ctypes
import fcntl
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.tuning.model import noise
from jaxops.codegen import compiler
from jaxops.runtime.cuda import driver
from jaxops.runtime.cuda.device import Kernel
from jaxops.runtime.cuda.driver import _call

_LOCK = Path(tempfile.gettempdir()) / "jaxops-gpu-timer.lock"
_INPUT_BYTES, _RESULT_BYTES, _TABLE_BYTES = 512 << 20, 1 << 30, 1 << 30  # more than any case needs
_DELAY_BYTES = 256 << 20


class GpuTimer:
    """One for each process. They take turns on the first GPU."""

    def __init__(self) -> None:
        context = ctypes.c_void_p()
        _call("cuInit", 0)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        _call("cuCtxSetCurrent", context)
        self._input, self._result, self._tables = map(_allocate, (_INPUT_BYTES, _RESULT_BYTES, _TABLE_BYTES))
        _upload(self._input, noise(_INPUT_BYTES))
        self._start, self._stop = ctypes.c_void_p(), ctypes.c_void_p()
        for event in (self._start, self._stop):
            _call("cuEventCreate", ctypes.byref(event), 0)
        self._libraries: list[driver.Library] = []

    def timers(self, kernels: list[Kernel], input_count: int) -> list[Callable[[], float]]:
        """They replace those of the last call."""
        while self._libraries:
            self._libraries.pop().close()
        timers, tables = [], self._tables
        for kernel in kernels:
            self._libraries.append(driver.Library(compiler.assembly(kernel.source, kernel.machine)))
            assert tables + kernel.tables.nbytes <= self._tables + _TABLE_BYTES
            _upload(tables, kernel.tables)
            buffers = np.array([tables, self._result, *[self._input] * input_count], np.uint64)
            timers.append(functools.partial(self._seconds, self._libraries[-1].entry, kernel, buffers))
            tables += kernel.tables.nbytes
        return timers

    def _seconds(self, entry: int, kernel: Kernel, buffers: np.ndarray) -> float:
        parameters = (ctypes.c_void_p * len(buffers))(*(buffers[n:].ctypes.data for n in range(len(buffers))))
        shape = kernel.launch.blocks, 1, 1, kernel.launch.threads, 1, 1
        arguments = ctypes.c_void_p(entry), *shape, 0, None, parameters, None
        milliseconds = ctypes.c_float()
        with _LOCK.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # While the GPU fills memory, Python gets ahead of it. The first launch warms the caches.
            _call("cuMemsetD8Async", ctypes.c_uint64(self._result), 0, ctypes.c_size_t(_DELAY_BYTES), None)
            _call("cuLaunchKernel", *arguments)
            _call("cuEventRecord", self._start, None)
            _call("cuLaunchKernel", *arguments)
            _call("cuEventRecord", self._stop, None)
            _call("cuEventSynchronize", self._stop)
        _call("cuEventElapsedTime", ctypes.byref(milliseconds), self._start, self._stop)
        return milliseconds.value / 1e3


def gpu_name() -> str:
    name = ctypes.create_string_buffer(256)
    _call("cuInit", 0)
    _call("cuDeviceGetName", name, len(name), 0)
    return name.value.decode()


def _allocate(byte_count: int) -> int:
    address = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(byte_count))
    return address.value


def _upload(address: int, array: np.ndarray) -> None:
    source = ctypes.c_void_p(array.ctypes.data)
    _call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), source, ctypes.c_size_t(array.nbytes))
