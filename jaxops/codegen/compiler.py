"""Runs LLVM: from IR text to assembly, or to callable addresses in this process."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from jaxops.codegen.interrupts import uninterrupted

_LINKER_BYTES = 170_000  # what a library takes beside its code, as measured


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str = ""


@functools.cache
@uninterrupted
def host_machine() -> Machine:
    """Any processor that could run this process, for code whose speed does not matter."""
    return Machine(llvm.get_process_triple(), "")


@uninterrupted
def host_features() -> set[str]:
    """Those that LLVM detects in this processor, such as "+avx2"."""
    try:
        return {f"+{name}" for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot tell on every system.
        return set()


def fingerprint(source: str, machine: Machine) -> int:
    """A 63-bit number for this code on this machine, which is the same in every process."""
    return int.from_bytes(hashlib.sha256(f"{machine}\n{source}".encode()).digest()[:8]) >> 1


def assembly(source: str, machine: Machine) -> str:
    with _optimized(source, machine) as (target, module):
        return target.emit_assembly(module)


class Library:
    """Machine code in this process. It stays until it is closed or collected."""

    def __init__(self, source: str, machine: Machine, *symbols: str) -> None:
        with _optimized(source, machine) as (target, module):
            image = target.emit_object(module)
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        # A shared linker would keep a part of every library that it has seen. The one without JITLink maps
        # code and constants apart, and aborts if they land over 2 GB from each other.
        with llvm.create_lljit_compiler(use_jit_link=True) as linker:
            self._tracker = builder.link(linker, "jaxops")  # it shares ownership of the linker
        self.addresses = [self._tracker[symbol] for symbol in symbols]
        self.entry = self.addresses[0]
        self.size = len(image) + _LINKER_BYTES

    def close(self) -> None:
        self._tracker.close()


def load(source: str, machine: Machine, *symbols: str) -> list[int]:
    """Compiles `source` into this process for good, and returns the addresses of `symbols`."""
    library = Library(source, machine, *symbols)
    library._tracker.detach()
    return library.addresses


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _features(machine: Machine) -> str:
    """Before LLVM 22, AVX-512's widest registers are a separate feature, and LLVM aborts without it."""
    if "+avx512f" in machine.features and llvm.llvm_version_info < (22,):
        return f"{machine.features},+evex512"
    return machine.features


@contextlib.contextmanager
def _optimized(source: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    """Closes the module itself: after an exception, the collector might free its context first."""
    _initialize()
    # The generators vectorize and unroll for themselves; LLVM doing so again would only cost time.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    with (
        llvm.Target.from_triple(machine.triple).create_target_machine(
            machine.cpu, _features(machine), opt=2, reloc="pic", codemodel="small"
        ) as target,
        llvm.parse_assembly(source, llvm.create_context()) as module,
        llvm.create_pass_builder(target, options) as builder,
    ):
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        # llvmlite's `close` finds an empty method first, and would lose 80 KB for each kernel.
        NewPassManager._dispose(passes)
        passes.detach()
        yield target, module
