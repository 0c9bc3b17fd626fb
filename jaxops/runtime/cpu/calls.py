"""Runs CPU kernels through XLA's FFI, on XLA's own threads, with no Python at run time.

A kernel is `void kernel(i64* buffers, i8* constants, i8* scratch, i64 first_task, i64 stop_task)`, where
`buffers` holds the addresses of the result and then of the inputs.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxops.codegen import compiler
from jaxops.codegen.constants import Constants
from jaxops.codegen.targets import Target
from jaxops.codegen.values import I64, Pointer
from jaxops.runtime.cpu.dispatch import emit_dispatch
from jaxops.runtime.cpu.schedule import Schedule
from jaxops.runtime.ffi_target import FfiTarget, Keep


@dataclass(frozen=True)
class Kernel:
    target: Target
    source: str
    constants: np.ndarray
    schedule: Schedule


class KernelWriter:
    """A kernel under construction."""

    def __init__(self, target: Target, schedule: Schedule) -> None:
        self.target, self._schedule = target, schedule
        self.code = target.function("kernel", None, None, None, I64, I64)
        self._buffers, constants, self.scratch, self.first_task, self.stop_task = self.code.parameters
        self.constants = Constants(constants, schedule)

    def result(self, dtype: np.dtype) -> Pointer:
        return self._buffer(0, dtype)

    def input(self, index: int, dtype: np.dtype) -> Pointer:
        return Pointer(self.code, self._buffer(1 + index, dtype).name, dtype, read_only=True)

    def inputs(self, *groups: Sequence[np.dtype]) -> list[list[Pointer]]:
        """All of the inputs, in groups."""
        numbers = itertools.count()
        return [[self.input(next(numbers), dtype) for dtype in dtypes] for dtypes in groups]

    def finish(self) -> Kernel:
        return Kernel(self.target, str(self.code.module), self.constants.pack(), self._schedule)

    def _buffer(self, index: int, dtype: np.dtype) -> Pointer:
        with self.code.at_entry():
            return self.code.pointer(self._buffers.to(I64)[index]).to(dtype)


_TARGET = FfiTarget("cpu", emit_dispatch)


def call(keep: Keep, kernel: Kernel, result: jax.ShapeDtypeStruct, *inputs: jax.Array) -> jax.Array:
    """Calls `kernel` from a lowering rule."""
    scratch = jax.ShapeDtypeStruct((kernel.schedule.workers, kernel.schedule.scratch_bytes), np.uint8)
    code = kernel.source, kernel.target.machine
    load = functools.partial(compiler.Library, *code, "kernel")
    key = compiler.fingerprint(*code)
    return _TARGET.call(keep, key, load, (result, scratch), kernel.constants, *inputs)[0]
