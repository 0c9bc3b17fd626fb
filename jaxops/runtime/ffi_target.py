"""The one FFI target through which XLA calls all kernels of a platform.

A call names its kernel by a key. When XLA builds an executable, the target's `instantiate` handler takes the
key's slot as the call's state, and XLA gives it back when it destroys the executable.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops.codegen import compiler
from jaxops.codegen.function import Function, Module
from jaxops.codegen.interrupts import uninterrupted
from jaxops.codegen.values import I64, Pointer, Value
from jaxops.runtime import cache, slots
from jaxops.runtime.ffi_layout import CALL_FRAME, MAX_BUFFERS, TYPE_INFO, Frame, Record, c_string

_NOT_LOADED = (
    "this executable calls a jaxops kernel that this process has not generated; lower the same function "
    "on the same kind of processor first, or compile it under jaxops.backend('xla')"
)

Keep = Callable[[object], None]  # keeps its argument for as long as the program that is being lowered


class FfiTarget:
    def __init__(self, platform: str, emit_run: Callable[[Frame, Value], None], traits: int = 0) -> None:
        """`emit_run(frame, entry)` writes the code that runs a kernel, given the `entry` of its `Code`."""
        self._platform, self._emit_run, self._traits = platform, emit_run, traits
        self._name = f"jaxops_{platform.lower()}_kernel"  # so that no handler gets another platform's code
        self._is_registered = False
        self._lock = threading.Lock()

    def call(
        self, keep: Keep, key: int, load: Callable[[], cache.Code], results: Any, *inputs: Any, **launch: int
    ) -> Any:
        """Calls the kernel with this `key`. XLA sorts attributes by name, and the key has to come first."""
        assert len(inputs) <= MAX_BUFFERS  # Handlers put the result in the place of the first, the tables.
        keep(cache.lease(key, load))
        if not self._is_registered:
            self._register()
        attributes = {f"launch_{name}": np.int64(value) for name, value in launch.items()}
        return jax.ffi.ffi_call(self._name, results)(*inputs, kernel=np.int64(key), **attributes)

    @uninterrupted
    def _register(self) -> None:
        with self._lock:
            if not self._is_registered:
                capsules = {k: jax.ffi.pycapsule(ctypes.c_void_p(v)) for k, v in self._addresses.items()}
                state_type: Any = {name: capsules[name] for name in ("type_id", "type_info")}
                jax.ffi.register_ffi_type(self._name, state_type, self._platform)
                stages = {name: capsules[name] for name in ("instantiate", "execute")}
                jax.ffi.register_ffi_target(self._name, stages, self._platform)
                self._is_registered = True

    @functools.cached_property
    def _addresses(self) -> dict[str, int]:
        """XLA accepts a second attempt to register only with the same ones."""
        module = Module()
        self._emit_instantiate(module.function("instantiate", None, returns="i64"))
        self._emit_execute(module.function("execute", None, returns="i64"))
        type_info = f"[i64 {TYPE_INFO.itemsize}, i64 0, i64 {slots.address_of('release')}]"
        source = f"@type_id = global i64 0\n@type_info = constant [3 x i64] {type_info}\n{module}"
        names = "instantiate", "execute", "type_id", "type_info"
        return dict(zip(names, compiler.load(source, compiler.host_machine(), *names), strict=True))

    def _emit_instantiate(self, code: Function) -> None:
        frame = self._open_handler(code)
        key = frame.integer_attribute(0)
        slot = code.call(code.pointer(code.constant(slots.address_of("hold"))), key, like=key)
        with code.when(slot.equals(0)):
            frame.fail(c_string(code, _NOT_LOADED))
        error, _ = frame.access_state("State_Set", Pointer(code, "@type_id"), slot)
        with code.when(error.differs(0)):
            code.call(code.pointer(code.constant(slots.address_of("release"))), slot)
        code.leave(error)

    def _emit_execute(self, code: Function) -> None:
        frame = self._open_handler(code)
        error, answer = frame.access_state("State_Get", Pointer(code, "@type_id"), 0)
        with code.when(error.differs(0)):
            code.leave(error)
        self._emit_run(frame, Record(answer["state"], slots.SLOT)["entry"])

    def _open_handler(self, code: Function) -> Frame:
        frame = Frame(code.parameters[0], CALL_FRAME)
        frame.answer_metadata_query(self._traits, Pointer(code, "@type_id", I64))
        return frame
