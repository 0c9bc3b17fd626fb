"""Runs CUDA kernels through XLA's FFI, on XLA's stream, with no Python at run time.

The handler only launches: it allocates nothing and waits for nothing, so XLA may record it in a CUDA graph.
"""

from typing import Any

import jax

from jaxops.codegen import compiler
from jaxops.codegen.function import Function
from jaxops.codegen.values import I32, I64, Pointer, Value
from jaxops.runtime.cuda import driver
from jaxops.runtime.cuda.device import VECTOR_BYTES, Kernel
from jaxops.runtime.ffi_layout import COMMAND_BUFFER_COMPATIBLE, MAX_BUFFERS, Frame, c_string, call_api
from jaxops.runtime.ffi_target import FfiTarget, Keep

_MESSAGE_BYTES = 256


def call(keep: Keep, kernel: Kernel, result: jax.ShapeDtypeStruct, *inputs: jax.Array) -> jax.Array:
    """Calls `kernel` from a lowering rule."""

    def load() -> driver.Library:
        return driver.Library(compiler.assembly(kernel.source, kernel.machine))

    key, (blocks, threads, _) = compiler.fingerprint(kernel.source, kernel.machine), kernel.launch
    return _TARGET.call(keep, key, load, result, kernel.tables, *inputs, blocks=blocks, threads=threads)


def emit_launch(frame: Frame, kernel: Value) -> None:
    code = frame.code
    error, answer = call_api(frame["api"], "Stream_Get", ctx=frame["ctx"], stream=0)
    with code.when(error.differs(0)):
        code.leave(error)

    buffers, parameters = code.stack(I64, MAX_BUFFERS + 1), code.stack(I64, MAX_BUFFERS + 1)
    buffers[0], buffers[1] = frame.buffer_address("args", 0), frame.buffer_address("rets", 0)
    for index in code.range(1, frame["args"]["size"]):
        buffers[index + 1] = frame.buffer_address("args", index)
    for index in code.range(0, frame["args"]["size"] + 1):
        parameters[index] = (buffers + index).address()
        # A misaligned access would ruin the device's context for the rest of the process.
        with code.when((buffers[index] % VECTOR_BYTES).differs(0)):
            _fail(frame, c_string(code, f"a buffer is not aligned to {VECTOR_BYTES} bytes"))

    blocks, threads = (frame.integer_attribute(index).resized(I32) for index in (1, 2))
    one, zero = code.constant(1, I32), code.constant(0, I32)
    arguments = kernel, blocks, one, one, threads, one, one, zero, answer["stream"], parameters
    status = _call_driver(code, "cuLaunchKernel", *arguments, code.constant(0))
    with code.when(status.differs(0)):
        name = code.stack(I64, 1)
        with code.when(_call_driver(code, "cuGetErrorName", status, name).differs(0)):
            _fail(frame, c_string(code, "an unknown CUDA error"))
        _fail(frame, code.pointer(name[0]))


_TARGET = FfiTarget("CUDA", emit_launch, COMMAND_BUFFER_COMPATIBLE)


def _call_driver(code: Function, function: str, *arguments: Any) -> Value:
    address = code.pointer(code.constant(driver.address_of(function)))
    return code.call(address, *arguments, like=code.constant(0, I32))


def _fail(frame: Frame, cause: Pointer) -> None:
    code, opening = frame.code, "jaxops could not launch a resize kernel: "
    message = c_string(code, opening, _MESSAGE_BYTES)
    code.call("strncat", message, cause, code.constant(_MESSAGE_BYTES - len(opening) - 1), like=message)
    frame.fail(message)
