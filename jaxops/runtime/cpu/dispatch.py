"""The generated FFI handler for CPU kernels. It spreads a kernel's tasks over XLA's own threads.

The thread that XLA calls on and some helpers from XLA's pool claim runs of tasks, from a share of their own
and then from the others'. Whoever finishes the last run completes XLA's future, so nothing ever depends on
a helper starting. One that starts late finds nothing to claim, and touches only the job.

Waking a thread takes as long as a small layer of a network. So a helper that runs out of work lingers
briefly at a mailbox, where the next kernel can hand it a job. Every wait has a deadline.
"""

import mmap
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.codegen import atomics
from jaxops.codegen.function import Function
from jaxops.codegen.values import I32, I64, Pointer, Value, maximum, minimum
from jaxops.runtime.cpu.schedule import Schedule
from jaxops.runtime.ffi_layout import MAX_BUFFERS, Frame, Record, call_api

_MAX_SHARES = 32
_HUGE_PAGE = 2 << 20
_STRAGGLER_NANOSECONDS = 300_000  # how long a thread waits for tasks that others are still running
_LINGER_NANOSECONDS = 30_000
_MAILBOXES, _MAILBOX_SPACING = 256, 8
_NOBODY, _WAITING = 0, 1  # in a mailbox; anything else is the address of a job

_SCHEDULE = np.dtype([(name, I64) for name in Schedule._fields])
_JOB_FIELDS = "api future kernel constants scratch scratch_bytes tasks workers owners joined finished is_done"
_JOB = np.dtype(
    [
        *((name, I64) for name in _JOB_FIELDS.split()),
        ("claimed", I64, _MAX_SHARES),
        ("buffers", I64, MAX_BUFFERS),
    ]
)


def emit_dispatch(frame: Frame, kernel: Value) -> None:
    """Writes the body of the FFI handler, and the functions that it shares with its helpers."""
    code, module = frame.code, frame.code.module
    mailboxes = f"[{_MAILBOXES * _MAILBOX_SPACING} x i64] zeroinitializer, align 64"
    module.declarations["mailboxes"] = f"@mailboxes = internal global {mailboxes}"
    _emit_work(module.function("work", None, I64))
    _emit_help(module.function("help", None))

    api, constants, scratch = frame["api"], frame.buffer_address("args", 0), frame.buffer_address("rets", 1)
    schedule, job = Record(constants, _SCHEDULE), Record.on_stack(code, _JOB)
    job.update(api=api, kernel=kernel, constants=constants, scratch=scratch)
    job.field("buffers")[0] = result = frame.buffer_address("rets", 0)
    for index in code.range(1, frame["args"]["size"]):
        job.field("buffers")[index] = frame.buffer_address("args", index)
    _advise_huge_pages(result, schedule["result_bytes"])

    with code.when(schedule["workers"] > 1):
        threads = code.stack(I64, 1)
        threads[0] = 1
        _succeeds(api, "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=threads)
        workers = minimum(schedule["workers"], threads[0])
        with code.when(workers > 1):
            job.update(workers=workers, owners=workers, joined=1, finished=0, is_done=0)
            job.field("claimed").store(code.constant(0, I64, _MAX_SHARES))
            job.update(tasks=schedule["tasks"], scratch_bytes=schedule["scratch_bytes"])
            _share_job(frame, job)
    _run(job, job["scratch"], code.constant(0), schedule["tasks"])


def _share_job(frame: Frame, template: Record) -> None:
    """Runs the job with helpers and returns from the handler, unless there is no memory to share it in."""
    code, api, size = frame.code, frame["api"], frame.code.constant(_JOB.itemsize)
    job = Record(code.call("malloc", size, like=frame.start), _JOB)
    with code.when(job.start.address().differs(0)):
        error, created = call_api(api, "Future_Create")
        with code.when(error.differs(0)):
            code.call("free", job.start)
            code.leave(error)
        code.call("memcpy", job.start, template.start, size, like=job.start)
        job.update(future=created["future"])
        frame.update(future=created["future"])
        for worker in code.range(1, template["workers"]):
            with code.when(~atomics.replace(_mailbox(worker), _WAITING, job.start.address())):
                task = {"ctx": frame["ctx"], "task": Pointer(code, "@help"), "data": job.start}
                with code.when(~_succeeds(api, "ThreadPool_Schedule", **task)):
                    atomics.add(job.field("owners"), -1)
        code.call("work", job.start, code.constant(0))
        # If the future is ready on return, XLA goes on in this thread, whose cache holds its share.
        _wait(code, _STRAGGLER_NANOSECONDS, lambda: atomics.load(job.field("is_done")).differs(0))
        _release(job)
        code.leave(code.constant(0))


def _emit_help(code: Function) -> None:
    current = code.variable(code.parameters[0].address())
    with code.repeat() as go_on:
        job = Record(current.value, _JOB)
        worker = atomics.add(job.field("joined"), 1)
        code.call("work", job.start, worker)
        mailbox = _mailbox(worker)

        def has_mail() -> Value:
            return atomics.load(mailbox).differs(_WAITING)

        lingers = atomics.replace(mailbox, _NOBODY, _WAITING)
        with code.when(lingers):
            is_done = job.field("is_done")
            _wait(code, _STRAGGLER_NANOSECONDS, lambda: has_mail() | atomics.load(is_done).differs(0))
            _wait(code, _LINGER_NANOSECONDS, has_mail)
        _release(job)
        go_on(lingers)
        current.value = atomics.update("xchg", mailbox, _NOBODY)
        go_on(current.value.differs(_WAITING))


def _emit_work(code: Function) -> None:
    code.attributes += " noinline"
    job, worker = Record(code.parameters[0], _JOB), code.parameters[1]
    scratch, tasks = job["scratch"] + worker * job["scratch_bytes"], job["tasks"]
    shares = minimum(job["workers"], _MAX_SHARES)
    for turn in code.range(0, shares):
        share = (worker + turn) % shares
        start, end = tasks * share // shares, tasks * (share + 1) // shares
        claimed = job.field("claimed") + share
        with code.repeat() as go_on:
            # Long runs keep neighbouring tasks on one core, and short ones at the end even out the load.
            remaining = end - start - atomics.load(claimed)
            go_on(remaining > 0)
            count = maximum(remaining // 3, 1)
            first = start + atomics.add(claimed, count)
            go_on(first < end)
            stop = minimum(first + count, end)
            _run(job, scratch, first, stop)
            with code.when((atomics.add(job.field("finished"), stop - first) + stop - first).equals(tasks)):
                _succeeds(job["api"], "Future_SetAvailable", future=job["future"])
                atomics.add(job.field("is_done"), 1)


def _run(job: Record, scratch: Value, first: Value, stop: Value) -> None:
    code = job.code
    constants, memory = code.pointer(job["constants"]), code.pointer(scratch)
    code.call(code.pointer(job["kernel"]), job.field("buffers"), constants, memory, first, stop)


def _release(job: Record) -> None:
    with job.code.when(atomics.add(job.field("owners"), -1).equals(1)):
        job.code.call("free", job.start)


def _mailbox(worker: Value) -> Pointer:
    return Pointer(worker.code, "@mailboxes", I64) + worker % _MAILBOXES * _MAILBOX_SPACING


def _wait(code: Function, nanoseconds: int, is_over: Callable[[], Value]) -> None:
    """Polls, and gives way to any thread that wants this core."""
    clock, status = code.stack(I64, 2), code.constant(0, I32)

    def now() -> Value:
        code.call("clock_gettime", code.constant(time.CLOCK_MONOTONIC, I32), clock, like=status)
        return clock[0] * 10**9 + clock[1]

    deadline = now() + nanoseconds
    with code.repeat() as go_on:
        go_on(~is_over())
        go_on(now() < deadline)
        code.call("sched_yield", like=status)


def _succeeds(api: Value, function: str, **arguments: Any) -> Value:
    error, _ = call_api(api, function, **arguments)
    with api.code.when(error.differs(0)):
        call_api(api, "Error_Destroy", error=error)
    return error.equals(0)


def _advise_huge_pages(start: Value, size: Value) -> None:
    """A large result is often fresh memory, and faulting it in by small pages costs more than the work.

    The advice stays with the memory. NumPy gives the same for each array this large, so its switch applies.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE") or os.getenv("NUMPY_MADVISE_HUGEPAGE") == "0":
        return
    code = start.code
    with code.when(size >= 2 * _HUGE_PAGE):
        first, stop = (start + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (start + size) & -_HUGE_PAGE
        advice = code.constant(mmap.MADV_HUGEPAGE, I32)
        code.call("madvise", code.pointer(first), stop - first, advice, like=advice)
