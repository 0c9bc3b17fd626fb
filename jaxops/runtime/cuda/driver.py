"""NVIDIA's driver library, which is all that kernels need of CUDA."""

import contextlib
import ctypes
import functools

from jaxops.runtime.cuda.device import OLDEST_CAPABILITY, Gpu

_LIBRARY = "libcuda.so.1"
_OLDEST_VERSION = 12_000  # the first that loads code for all devices at once
_PROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_JIT_ERROR_LOG, _JIT_ERROR_LOG_BYTES = 5, 6
_LIBRARY_BYTES, _BYTES_PER_CHARACTER = 100_000, 4  # what the driver keeps for a kernel and its PTX


class DriverError(RuntimeError):
    """A call into the driver failed."""


@functools.cache
def gpu_or_reason() -> Gpu | str:
    """The oldest GPU of this machine, whose code the others run too; or else why kernels cannot run."""
    try:
        version = _query("cuDriverGetVersion")
        if version < _OLDEST_VERSION:
            return f"CUDA kernels need a driver for CUDA 12 or newer, and this one is for {version // 1000}"
        _call("cuInit", 0)
        gpus = list(map(_describe, _devices()))
    except (OSError, DriverError) as error:
        return f"NVIDIA's driver is not usable ({error})"
    if not gpus:
        return "NVIDIA's driver finds no GPU"
    if (oldest := min(gpus)).capability < OLDEST_CAPABILITY:
        return (
            f"CUDA kernels need compute capability {OLDEST_CAPABILITY / 10} or newer, "
            f"and a visible GPU has {oldest.capability / 10}"
        )
    return oldest


class Library:
    """One kernel's PTX in the driver. Its `entry` belongs to no device: a launch runs it on its stream's."""

    def __init__(self, ptx: str) -> None:
        self._handle, kernel, log = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(1024)
        options = (ctypes.c_int * 2)(_JIT_ERROR_LOG, _JIT_ERROR_LOG_BYTES)
        values = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
        self._jit_options = options, values, log  # the driver compiles again for a context that is made later
        jit, no_library_options = (options, values, len(options)), (None, None, 0)
        try:
            _call("cuLibraryLoadData", ctypes.byref(self._handle), ptx.encode(), *jit, *no_library_options)
            _call("cuLibraryGetKernel", ctypes.byref(kernel), self._handle, b"kernel")
            _load_on_active_devices(kernel)
        except DriverError as error:
            self.close()
            details = log.value.decode(errors="replace")
            raise DriverError(
                f"{error} {details}; JAXOPS_BACKEND=xla runs without generated kernels"
            ) from None
        self.entry = kernel.value or 0
        self.size = _LIBRARY_BYTES + _BYTES_PER_CHARACTER * len(ptx)

    def close(self) -> None:
        if self._handle:
            _library().cuLibraryUnload(self._handle)


def _load_on_active_devices(kernel: ctypes.c_void_p) -> None:
    """A load at the first launch may wait for running kernels, such as a collective that waits for us."""
    for device in _devices():
        flags, is_active, context = ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
        _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active:
            with contextlib.ExitStack() as undo:
                _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
                undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
                _call("cuCtxPushCurrent_v2", context)
                undo.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
                _call("cuKernelGetFunction", ctypes.byref(ctypes.c_void_p()), kernel)


def address_of(function: str) -> int:
    return ctypes.cast(getattr(_library(), function), ctypes.c_void_p).value or 0


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} failed with {name.value.decode() if name.value else status}")


def _query(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value


def _devices() -> list[int]:
    return [_query("cuDeviceGet", number) for number in range(_query("cuDeviceGetCount"))]


def _describe(device: int) -> Gpu:
    major, minor, processors = (
        _query("cuDeviceGetAttribute", attribute, device)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _PROCESSOR_COUNT)
    )
    return Gpu(10 * major + minor, processors)
