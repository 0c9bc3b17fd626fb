"""Runs CUDA kernels as XLA FFI targets, on XLA's stream, with no Python at run time.

A handler only launches: it allocates nothing and waits for nothing, so XLA may record it in a CUDA graph.
"""

import ctypes
import functools
import threading

import jax
import numpy as np

from jaxops.kernels import compiler
from jaxops.kernels.cuda import driver
from jaxops.kernels.cuda.device import VECTOR_BYTES, Kernel
from jaxops.kernels.ffi_layout import (
    CALL_FRAME,
    COMMAND_BUFFER_COMPATIBLE,
    ERROR_INTERNAL,
    MAX_BUFFERS,
    Record,
    answer_metadata_query,
    buffer_address,
    call_api,
)
from jaxops.kernels.ir.function import Function, Module
from jaxops.kernels.ir.values import I32, I64, U8, Pointer, Value

_MESSAGE_BYTES = 256


def call(kernel: Kernel, result: jax.ShapeDtypeStruct, *inputs: jax.Array) -> jax.Array:
    """Calls `kernel` from a lowering rule."""
    return jax.ffi.ffi_call(_register(kernel), result)(kernel.tables, *inputs)


_registered: set[str] = set()
_registering = threading.Lock()


def _register(kernel: Kernel) -> str:
    """Targets are named after their code, so equal kernels compile once and JAX's caches stay right."""
    name = f"jaxops_{compiler.fingerprint(f'{kernel.launch}{kernel.source}', kernel.machine)}"
    with _registering:
        if name not in _registered:
            handler = ctypes.c_void_p(handler_for(kernel))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="CUDA")
            _registered.add(name)
    return name


def handler_for(kernel: Kernel) -> int:
    """The address of an FFI handler that launches `kernel`."""
    function = driver.load_kernel(compiler.assembly(kernel.source, kernel.machine))
    dispatch = _dispatcher(driver.address_of("cuLaunchKernel"), driver.address_of("cuGetErrorName"))
    code = Module().function("handler", None, returns="i64")
    sizes = (code.constant(size, I32) for size in (kernel.launch.blocks, kernel.launch.threads))
    arguments = code.parameters[0], code.constant(function), *sizes
    code.leave(code.call(code.pointer(code.constant(dispatch)), *arguments, like=code.constant(0)))
    return compiler.load(str(code.module), compiler.host_machine(), "handler")[0]


@functools.cache
def _dispatcher(launch_kernel: int, get_error_name: int) -> int:
    code = Module().function("dispatch", None, I64, I32, I32, returns="i64")
    frame, (function, blocks, threads) = Record(code.parameters[0], CALL_FRAME), code.parameters[1:]
    answer_metadata_query(frame, COMMAND_BUFFER_COMPATIBLE)
    error, answer = call_api(frame["api"], "Stream_Get", ctx=frame["ctx"], stream=0)
    with code.when(error.differs(0)):
        code.leave(error)

    buffers, parameters = code.stack(I64, MAX_BUFFERS + 1), code.stack(I64, MAX_BUFFERS + 1)
    buffers[0], buffers[1] = buffer_address(frame, "args", 0), buffer_address(frame, "rets", 0)
    for index in code.range(1, frame["args"]["size"]):
        buffers[index + 1] = buffer_address(frame, "args", index)
    for index in code.range(0, frame["args"]["size"] + 1):
        parameters[index] = (buffers + index).address()
        # A misaligned access would ruin the device's context for the rest of the process.
        with code.when((buffers[index] % VECTOR_BYTES).differs(0)):
            _fail(frame, _text(code, f"a buffer is not aligned to {VECTOR_BYTES} bytes"))

    one, zero = code.constant(1, I32), code.constant(0, I32)
    arguments = function, blocks, one, one, threads, one, one, zero, answer["stream"], parameters
    status = code.call(code.pointer(code.constant(launch_kernel)), *arguments, code.constant(0), like=zero)
    with code.when(status.differs(0)):
        name = code.stack(I64, 1)
        unknown = code.call(code.pointer(code.constant(get_error_name)), status, name, like=zero)
        with code.when(unknown.differs(0)):
            _fail(frame, _text(code, "an unknown CUDA error"))
        _fail(frame, code.pointer(name[0]))
    return compiler.load(str(code.module), compiler.host_machine(), "dispatch")[0]


def _text(code: Function, text: str, size: int = 0) -> Pointer:
    """A C string on the stack, with room to grow to `size` bytes."""
    characters = np.frombuffer(text.encode() + b"\0", U8)
    string = code.stack(U8, max(size, len(characters)))
    string.store(code.vector(characters, U8))
    return string


def _fail(frame: Record, cause: Pointer) -> None:
    """Returns from the handler with an XLA error."""
    code, opening = frame.start.code, "jaxops could not launch a resize kernel: "
    message = _text(code, opening, _MESSAGE_BYTES)
    room: Value = code.constant(_MESSAGE_BYTES - len(opening) - 1)
    code.call("strncat", message, cause, room, like=message)
    code.leave(call_api(frame["api"], "Error_Create", message=message, errc=ERROR_INTERNAL)[0])
