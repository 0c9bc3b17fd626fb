"""Runs a CUDA kernel's code on the CPU, one thread after another, with every buffer between guard pages."""

import ctypes
import re

import numpy as np

from jaxops.codegen import compiler
from jaxops.codegen.conversions import saturating_cast
from jaxops.codegen.function import Module
from jaxops.codegen.targets import host_target
from jaxops.codegen.values import I32, I64, U8, select
from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.runtime.cuda.device import VECTOR_BYTES, Gpu, KernelWriter
from tests.jaxops.runtime.guarded import guarded_copy

TURING, HOPPER = Gpu(75, 40), Gpu(90, 132)

_ACCESS = re.compile(r"^.*\b(?:load|store) .*, (ptr %\w+), align (\d+).*$", re.MULTILINE)
_SUPPORT = """
@misaligned = global i64 0
define void @check(ptr %pointer, i64 %alignment) noinline {
  %address = ptrtoint ptr %pointer to i64
  %excess = urem i64 %address, %alignment
  %old = atomicrmw or ptr @misaligned, i64 %excess monotonic
  ret void
}
define i32 @pick_bytes(i32 %low, i32 %high, i32 %selector) alwaysinline {
  %lows = insertelement <2 x i32> poison, i32 %low, i32 0
  %words = insertelement <2 x i32> %lows, i32 %high, i32 1
  %bytes = bitcast <2 x i32> %words to i64
  %wide = insertelement <4 x i64> poison, i64 %bytes, i32 0
  %all = shufflevector <4 x i64> %wide, <4 x i64> poison, <4 x i32> zeroinitializer
  %short = trunc i32 %selector to i16
  %digits = bitcast i16 %short to <4 x i4>
  %places = zext <4 x i4> %digits to <4 x i64>
  %shifts = shl <4 x i64> %places, splat (i64 3)
  %moved = lshr <4 x i64> %all, %shifts
  %picked = trunc <4 x i64> %moved to <4 x i8>
  %word = bitcast <4 x i8> %picked to i32
  ret i32 %word
}
"""


class HostWriter(KernelWriter):
    """`kernel(buffers..., shared, block, backward)`. A race shows as a result that depends on the order."""

    def block(self):
        return self.code.parameters[-2].resized(I32)

    def threads(self):
        for thread in self.code.range(self.code.constant(0, I32), self.launch.threads):
            yield select(self.code.parameters[-1].differs(0), self.launch.threads - 1 - thread, thread)

    def barrier(self):
        pass

    def shared(self):
        return self.code.parameters[-3]

    def round_to_narrow(self, x, dtype):
        return saturating_cast(x, dtype)

    def as_narrow_register(self, x):
        return x

    def _start(self, buffer_count):
        return Module().function("kernel", *[None] * (buffer_count + 1), I64, I64)


class Emulation:
    def __init__(self, plan):
        self.kernel = write_kernel(plan, TURING, HostWriter)
        checked = _ACCESS.sub(r"call void @check(\1, i64 \2)\n\g<0>", self.kernel.source) + _SUPPORT
        checked = re.sub(r"declare .*nvvm.prmt.*", "", checked).replace("llvm.nvvm.prmt", "pick_bytes")
        self._entry, flag = compiler.load(checked, host_target().machine, "kernel", "misaligned")
        self._misaligned = ctypes.c_int64.from_address(flag)

    def run(self, result, inputs, blocks, *, forward):
        """`result` and `inputs` are addresses."""
        tables = _guarded(self.kernel.tables, forward)
        shared = _guarded(np.zeros(self.kernel.launch.shared_bytes or VECTOR_BYTES, U8), forward)
        addresses = [tables.ctypes.data, result, *inputs, shared.ctypes.data]
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(addresses) + 2))(self._entry)
        for block in blocks if forward else reversed(blocks):
            shared[:] = _junk(forward)
            function(*addresses, block, not forward)
        assert not self._misaligned.value, "a GPU would fault on a misaligned access"


def emulate(plan, *inputs):
    """The kernel's result. It runs twice: in order with the buffers' ends guarded, and backward."""
    problem, emulation, results = plan.problem, Emulation(plan), []
    size = np.prod(problem.output_shape) * problem.post_ops.dtype.itemsize
    for forward in (True, False):
        result = _guarded(np.full(size, _junk(forward), U8), forward)
        buffers = [_guarded(each, forward) for each in inputs]
        addresses = [each.ctypes.data for each in buffers]
        emulation.run(result.ctypes.data, addresses, range(plan.launch.blocks), forward=forward)
        assert np.all(result[size:] == _junk(forward)), "the kernel wrote past the end of its result"
        results.append(result[:size].tobytes())
    assert results[0] == results[1], "the result depends on uninitialized memory or on the order of threads"
    return np.frombuffer(results[0], problem.post_ops.dtype).reshape(problem.output_shape)


def _guarded(array, forward):
    """Kernels may load all of the aligned vector that holds a buffer's last byte."""
    data = np.frombuffer(np.asarray(array).tobytes(), U8)
    padding = np.full(-data.size % VECTOR_BYTES, _junk(forward), U8)
    return guarded_copy(np.concatenate([data, padding]), at_end=forward)


def _junk(forward):
    return 0xFF if forward else 0x7B
