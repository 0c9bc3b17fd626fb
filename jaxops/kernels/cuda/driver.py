"""NVIDIA's driver library, which is all that kernels need of CUDA."""

import ctypes
import functools

from jaxops.kernels.cuda.device import OLDEST_CAPABILITY, Gpu

_LIBRARY = "libcuda.so.1"
_OLDEST_VERSION = 12_000  # the first that loads code for all devices at once
_PROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_JIT_ERROR_LOG, _JIT_ERROR_LOG_BYTES = 5, 6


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
        gpus = [_describe(_query("cuDeviceGet", number)) for number in range(_query("cuDeviceGetCount"))]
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


def load_kernel(ptx: str) -> int:
    """Loads `ptx` for good. The handle belongs to no device: a launch runs it on its stream's."""
    library, kernel, log = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(4096)
    options = (ctypes.c_int * 2)(_JIT_ERROR_LOG, _JIT_ERROR_LOG_BYTES)
    values = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
    text = ptx.encode()
    _in_use.append((text, log, options, values))
    try:
        _call("cuLibraryLoadData", ctypes.byref(library), text, options, values, 2, None, None, 0)
        _call("cuLibraryGetKernel", ctypes.byref(kernel), library, b"kernel")
    except DriverError as error:
        raise DriverError(
            f"{error} {log.value.decode(errors='replace')}; JAXOPS_BACKEND=xla runs without generated kernels"
        ) from None
    return kernel.value or 0


# The driver may compile as late as the first launch on each device.
_in_use: list[object] = []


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


def _describe(device: int) -> Gpu:
    major, minor, processors = (
        _query("cuDeviceGetAttribute", attribute, device)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _PROCESSOR_COUNT)
    )
    return Gpu(10 * major + minor, processors)
