"""Runs CPU kernels as XLA FFI targets, on XLA's own threads, with no Python at run time.

A kernel is `void kernel(i64* buffers, i8* constants, i8* scratch, i64 first_task, i64 stop_task)`, where
`buffers` holds the addresses of the result and then of the inputs. The thread that XLA calls on and some
helpers from XLA's pool claim runs of tasks, from a share of their own and then from the others'. Whoever
finishes the last run completes XLA's future, so no thread ever waits for another. A helper that starts
late finds nothing to claim, and touches only the job.
"""

import ctypes
import functools
import mmap
import os
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.kernels import compiler
from jaxops.kernels.cpu.targets import Target
from jaxops.kernels.ffi_layout import (
    CALL_FRAME,
    MAX_BUFFERS,
    Record,
    answer_metadata_query,
    buffer_address,
    call_api,
)
from jaxops.kernels.ir.constants import Constants
from jaxops.kernels.ir.function import Function, Module
from jaxops.kernels.ir.values import I32, I64, Pointer, Value, maximum, minimum

_CYCLES_PER_WORKER = 60_000  # less work than this is done before a sleeping thread would have woken
_MAX_SHARES = 32
_HUGE_PAGE = 2 << 20


class Schedule(NamedTuple):
    """The start of a kernel's constants, which tells the runtime how to run it."""

    tasks: int
    workers: int
    scratch_bytes: int  # for each worker
    result_bytes: int

    @classmethod
    def of(cls, tasks: int, cycles: float, scratch_bytes: int, result_bytes: int) -> "Schedule":
        workers = max(1, min(tasks, processor_count(), int(cycles / _CYCLES_PER_WORKER)))
        return cls(tasks, workers, scratch_bytes, result_bytes)


_SCHEDULE = np.dtype([(name, I64) for name in Schedule._fields])
_JOB_FIELDS = "api future kernel constants scratch scratch_bytes tasks workers owners joined finished"
_JOB = np.dtype(
    [
        *((name, I64) for name in _JOB_FIELDS.split()),
        ("claimed", I64, _MAX_SHARES),
        ("buffers", I64, MAX_BUFFERS),
    ]
)


def processor_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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

    def finish(self) -> Kernel:
        return Kernel(self.target, str(self.code.module), self.constants.pack(), self._schedule)

    def _buffer(self, index: int, dtype: np.dtype) -> Pointer:
        with self.code.at_entry():
            return self.code.pointer(self._buffers.to(I64)[index]).to(dtype)


def call(kernel: Kernel, result: jax.ShapeDtypeStruct, *inputs: jax.Array) -> jax.Array:
    """Calls `kernel` from a lowering rule."""
    scratch = jax.ShapeDtypeStruct((kernel.schedule.workers, kernel.schedule.scratch_bytes), np.uint8)
    return jax.ffi.ffi_call(_register(kernel), (result, scratch))(kernel.constants, *inputs)[0]


_registered: set[str] = set()
_registering = threading.Lock()


def _register(kernel: Kernel) -> str:
    """Targets are named after their code, so equal kernels compile once and JAX's caches stay right."""
    machine = kernel.target.machine
    name = f"jaxops_{compiler.fingerprint(kernel.source, machine)}"
    with _registering:
        if name not in _registered:
            handler = Module().function("handler", None, returns="i64")
            dispatch = handler.pointer(handler.constant(_dispatcher(machine)))
            arguments = handler.parameters[0], Pointer(handler, "@kernel")
            handler.leave(handler.call(dispatch, *arguments, like=handler.constant(0)))
            (address,) = compiler.load(f"{kernel.source}\n{handler.module}", machine, "handler")
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
            _registered.add(name)
    return name


@functools.cache
def _dispatcher(machine: compiler.Machine) -> int:
    module = Module()
    _emit_work(module.function("work", None))
    _emit_dispatch(module.function("dispatch", None, None, returns="i64"))
    return compiler.load(str(module), machine, "dispatch")[0]


def _emit_dispatch(code: Function) -> None:
    frame, kernel = Record(code.parameters[0], CALL_FRAME), code.parameters[1]
    answer_metadata_query(frame)
    api, constants, scratch = frame["api"], buffer_address(frame, "args", 0), buffer_address(frame, "rets", 1)
    schedule, job = Record(constants, _SCHEDULE), Record.on_stack(code, _JOB)
    job.update(api=api, kernel=kernel, constants=constants, scratch=scratch)
    job.field("buffers")[0] = result = buffer_address(frame, "rets", 0)
    for index in code.range(1, frame["args"]["size"]):
        job.field("buffers")[index] = buffer_address(frame, "args", index)
    _advise_huge_pages(result, schedule["result_bytes"])

    with code.when(schedule["workers"] > 1):
        threads = code.stack(I64, 1)
        threads[0] = 1
        _succeeds(api, "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=threads)
        workers = minimum(schedule["workers"], threads[0])
        with code.when(workers > 1):
            job.update(workers=workers, owners=workers, joined=0, finished=0)
            job.field("claimed").store(code.constant(0, I64, _MAX_SHARES))
            job.update(tasks=schedule["tasks"], scratch_bytes=schedule["scratch_bytes"])
            _share_job(frame, job)
    _run(job, job["scratch"], code.constant(0), schedule["tasks"])


def _share_job(frame: Record, template: Record) -> None:
    """Runs the job with helpers and returns from the handler, unless there is no memory to share it in."""
    code, api, size = frame.start.code, frame["api"], frame.start.code.constant(_JOB.itemsize)
    job = Record(code.call("malloc", size, like=frame.start), _JOB)
    with code.when(job.start.address().differs(0)):
        error, created = call_api(api, "Future_Create")
        with code.when(error.differs(0)):
            code.call("free", job.start)
            code.leave(error)
        code.call("memcpy", job.start, template.start, size, like=job.start)
        job.update(future=created["future"])
        frame.update(future=created["future"])
        for _ in code.range(1, template["workers"]):
            task = {"ctx": frame["ctx"], "task": Pointer(code, "@work"), "data": job.start}
            with code.when(~_succeeds(api, "ThreadPool_Schedule", **task)):
                _add_atomically(job.field("owners"), -1)
        code.call("work", job.start)
        code.leave(code.constant(0))


def _emit_work(code: Function) -> None:
    code.attributes += " noinline"
    job = Record(code.parameters[0], _JOB)
    worker = _add_atomically(job.field("joined"), 1)
    scratch, tasks = job["scratch"] + worker * job["scratch_bytes"], job["tasks"]
    shares = minimum(job["workers"], _MAX_SHARES)
    for turn in code.range(0, shares):
        share = (worker + turn) % shares
        start, end = tasks * share // shares, tasks * (share + 1) // shares
        claimed = job.field("claimed") + share
        with code.repeat() as go_on:
            # Long runs keep neighbouring tasks on one core, and short ones at the end even out the load.
            count = maximum((end - start - _add_atomically(claimed, 0)) // 4, 1)
            first = start + _add_atomically(claimed, count)
            go_on(first < end)
            stop = minimum(first + count, end)
            _run(job, scratch, first, stop)
            finished = _add_atomically(job.field("finished"), stop - first) + stop - first
            with code.when(finished.equals(tasks)):
                _succeeds(job["api"], "Future_SetAvailable", future=job["future"])
    with code.when(_add_atomically(job.field("owners"), -1).equals(1)):
        code.call("free", job.start)


def _run(job: Record, scratch: Value, first: Value, stop: Value) -> None:
    code = job.start.code
    constants = code.pointer(job["constants"])
    code.call(
        code.pointer(job["kernel"]), job.field("buffers"), constants, code.pointer(scratch), first, stop
    )


def _add_atomically(counter: Pointer, amount: Value | int) -> Value:
    """Returns the value before."""
    addend = counter.code.value(amount)
    return addend.derive(f"atomicrmw add {counter}, {addend} acq_rel")


def _succeeds(api: Value, function: str, **arguments: Any) -> Value:
    error, _ = call_api(api, function, **arguments)
    with api.code.when(error.differs(0)):
        call_api(api, "Error_Destroy", error=error)
    return error.equals(0)


def _advise_huge_pages(start: Value, size: Value) -> None:
    """A large result is often fresh memory, and faulting it in by small pages costs more than the work."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    code = start.code
    with code.when(size >= 2 * _HUGE_PAGE):
        first, stop = (start + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (start + size) & -_HUGE_PAGE
        advice = code.constant(mmap.MADV_HUGEPAGE, I32)
        code.call("madvise", code.pointer(first), stop - first, advice, like=advice)
