"""The thin layer between the generator and the GPU: blocks, threads, shared memory and barriers.

A kernel is `void kernel(tables, result, input, operands...)`. Everything that only a GPU can do is a method
of `KernelWriter`, so that a subclass can run the same generated code on a CPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxops.codegen.compiler import Machine
from jaxops.codegen.function import Function, Module
from jaxops.codegen.values import I32, U8, U16, Pointer, Value

WARP = 32
VECTOR_BYTES = 16  # the widest load or store, and the alignment of every buffer
SECTOR_BYTES = 32  # memory is written in these units, and a store to part of one is slow
MAX_SHARED_BYTES = 48 * 1024  # what every card gives a block without being asked
MAX_BLOCKS = 2**31 - 1
OLDEST_CAPABILITY = 75

_GLOBAL, _SHARED = 1, 3  # address spaces
_TABLES, _RESULT, _INPUTS = range(3)  # parameters


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    processors: int

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def machine(self) -> Machine:
        """The driver compiles PTX for any newer card, and kernels use nothing newer than Ampere."""
        return Machine("nvptx64-nvidia-cuda", "sm_80" if self.has_bfloat16 else "sm_75", "+ptx71")


class Launch(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Kernel:
    machine: Machine
    source: str
    tables: np.ndarray
    launch: Launch


class KernelWriter:
    """A kernel under construction."""

    def __init__(self, gpu: Gpu, launch: Launch, input_count: int) -> None:
        self.gpu, self.launch = gpu, launch
        self.code = self._start(_INPUTS + input_count)
        self._tables = bytearray()

    def result(self, dtype: np.dtype) -> Pointer:
        return self._buffer(_RESULT, dtype, read_only=False)

    def input(self, index: int, dtype: np.dtype) -> Pointer:
        return self._buffer(_INPUTS + index, dtype, read_only=True)

    def table(self, array: np.ndarray) -> Pointer:
        start = self._buffer(_TABLES, U8, read_only=True) + len(self._tables)
        self._tables += array.tobytes() + bytes(-array.nbytes % VECTOR_BYTES)
        return start.to(array.dtype)

    def finish(self) -> Kernel:
        tables = np.frombuffer(self._tables or bytes(VECTOR_BYTES), np.uint8)
        return Kernel(self.gpu.machine, str(self.code.module), tables, self.launch)

    def block(self) -> Value:
        return self._register("ctaid.x")

    def threads(self) -> Iterator[Value]:
        """Runs the body of a `for` loop on every thread of the block."""
        yield self._register("tid.x")

    def barrier(self) -> None:
        self.code.call("llvm.nvvm.barrier0")

    def shared(self) -> Pointer:
        array = f"[{self.launch.shared_bytes} x i8] undef, align {VECTOR_BYTES}"
        self.code.module.declarations["tile"] = f"@tile = internal addrspace({_SHARED}) global {array}"
        return Pointer(self.code, "@tile", space=_SHARED)

    def round_to_narrow(self, x: Value, dtype: np.dtype) -> Value:
        """`saturating_cast` from float32 to an 8- or 16-bit integer, in one instruction."""
        name = ("s" if dtype.kind == "i" else "u") + str(8 * dtype.itemsize)
        call = f'call i32 asm "cvt.rni.sat.{name}.f32 $0, $1;", "=r,f"({x}) nounwind memory(none)'
        return x.derive(call, I32).resized(dtype)

    def as_narrow_register(self, x: Value) -> Value:
        """Asked to store the low bits of a float's register, NVIDIA's assembler converts the float."""
        bits = x.as_unsigned()
        call = f'call i16 asm "mov.b16 $0, $1;", "=h,h"({bits.resized(U16)}) nounwind memory(none)'
        return x.derive(call, U16).resized(bits.dtype).view(x.dtype)

    def _start(self, buffer_count: int) -> Function:
        module = Module(native_bfloat16=self.gpu.has_bfloat16)
        code = module.function("kernel", *[None] * buffer_count, returns="ptx_kernel void")
        code.parameters = [Pointer(code, each.name, space=_GLOBAL) for each in code.parameters]
        for number, parameter in enumerate(code.parameters):
            parameter.type += " noalias" if number == _RESULT else " noalias readonly"
        code.attributes += f' convergent "nvvm.maxntid"="{self.launch.threads}"'
        return code

    def _buffer(self, index: int, dtype: np.dtype, *, read_only: bool) -> Pointer:
        parameter = self.code.parameters[index]
        return Pointer(self.code, parameter.name, dtype, read_only=read_only, space=parameter.space)

    def _register(self, name: str) -> Value:
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{name}", like=self.code.constant(0, I32))
