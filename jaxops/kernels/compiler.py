"""Runs LLVM: from IR text to object code or assembly, and from object code to callable addresses."""

import functools
import hashlib
import itertools
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str = ""


def host_machine() -> Machine:
    """Any processor that could run this process, for code whose speed does not matter."""
    return Machine(llvm.get_process_triple(), "")


def fingerprint(source: str, machine: Machine) -> str:
    return hashlib.sha256(f"{machine}\n{source}".encode()).hexdigest()[:24]


def assembly(source: str, machine: Machine) -> str:
    target, module = _optimized(source, machine)
    return target.emit_assembly(module)


def load(source: str, machine: Machine, *symbols: str) -> list[int]:
    """Compiles `source` into this process for good, and returns the addresses of `symbols`."""
    target, module = _optimized(source, machine)
    builder = llvm.JITLibraryBuilder().add_object_img(target.emit_object(module)).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    library = builder.link(_linker(), f"library{next(_library_numbers)}")
    library.detach()  # XLA cannot unregister a target, so its code must stay
    return [library[symbol] for symbol in symbols]


_library_numbers = itertools.count()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _linker() -> Any:
    # The older linker maps code and constants apart, and aborts if they land over 2 GB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _optimized(source: str, machine: Machine) -> tuple[Any, Any]:
    _initialize()
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    # The generators vectorize and unroll for themselves; LLVM doing so again would only cost time.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return target, module
