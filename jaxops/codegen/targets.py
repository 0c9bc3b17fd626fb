"""The vector instruction sets that CPU kernels are generated for."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxops.codegen.compiler import Machine, host_features, host_machine
from jaxops.codegen.function import Function, Module
from jaxops.core.arguments import choice


class Permute(NamedTuple):
    """Picks `unit`-byte lanes from registers of `width` bytes, by a vector of indices."""

    unit: int
    width: int
    intrinsics: tuple[str, ...]  # for one source register, for two, ...

    def lanes(self, dtype: np.dtype) -> int:
        return self.width // dtype.itemsize


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    vector_bytes: int
    permutes: tuple[Permute, ...]  # widest unit first
    native_bfloat16: bool = False

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    def with_byte_dots(self) -> "Target":
        """For a processor that has VNNI, or Arm's dot product."""
        features = f"{self.machine.features},{_BYTE_DOTS[self.vector_bytes]}"
        return replace(self, machine=self.machine._replace(features=features))

    @property
    def registers(self) -> int:
        return 16 if self.name == "avx2" else 32

    def permute(self, dtype: np.dtype) -> Permute:
        return next(each for each in self.permutes if each.unit <= dtype.itemsize)

    def function(self, name: str, *parameters: np.dtype | None) -> Function:
        """Starts a new module with a function that may use the full width of the vectors."""
        code = Module(native_bfloat16=self.native_bfloat16).function(name, *parameters)
        bits = 8 * self.vector_bytes
        code.attributes += f' "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        return code


_X86 = "x86_64-unknown-linux-gnu"
_BYTE_SHUFFLE = Permute(1, 16, ("x86.ssse3.pshuf.b.128",))
_WORD_PERMUTE = Permute(4, 32, ("x86.avx2.permd",))
_AVX512_PERMUTES = tuple(
    Permute(unit, 64, (f"x86.avx512.permvar.{one}.512", f"x86.avx512.vpermi2var.{two}.512"))
    for unit, one, two in ((8, "di", "q"), (4, "si", "d"), (2, "hi", "hi"), (1, "qi", "qi"))
)
_AVX2 = "+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe"  # what x86-64-v3 lets LLVM use
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_BYTE_DOTS = {64: "+avx512vnni", 32: "+avxvnni", 16: "+dotprod"}  # by the width of a vector
_CPU_INFO = Path("/proc/cpuinfo")
_TABLE_LOOKUP = Permute(1, 16, tuple(f"aarch64.neon.tbl{count}.v16i8" for count in range(1, 5)))

# Best first. Each machine lists the features that the target needs.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512vbmi", Machine(_X86, "x86-64", f"{_AVX512},+avx512vbmi"), 64, _AVX512_PERMUTES),
        Target("avx512", Machine(_X86, "x86-64", _AVX512), 64, (*_AVX512_PERMUTES[:3], _BYTE_SHUFFLE)),
        Target("avx2", Machine(_X86, "x86-64", _AVX2), 32, (_WORD_PERMUTE, _BYTE_SHUFFLE)),
        Target("neon", Machine("aarch64-unknown-linux-gnu", "generic", "+neon"), 16, (_TABLE_LOOKUP,)),
    )
}


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that this processor runs, best first."""
    triple = host_machine().triple
    return targets_for(triple, host_features() | _features_that_llvm_misses(triple))


def targets_for(triple: str, features: set[str]) -> dict[str, Target]:
    """The targets that a processor with these features runs, best first."""
    if "windows" in triple:
        return {}
    if triple.startswith(("aarch64", "arm64")):
        neon = replace(TARGETS["neon"], machine=Machine(triple, "generic", "+neon"))
        return {"neon": neon.with_byte_dots() if "+dotprod" in features else neon}
    targets = {}
    for name, target in TARGETS.items():
        needed = target.machine.features.split(",")
        if features.issuperset(needed):
            bfloat16 = target.vector_bytes == 64 and "+avx512bf16" in features
            machine = Machine(triple, "x86-64-v3", ",".join(needed + ["+avx512bf16"] * bfloat16))
            targets[name] = replace(target, machine=machine, native_bfloat16=bfloat16)
            if _BYTE_DOTS[target.vector_bytes] in features:
                targets[name] = targets[name].with_byte_dots()
    return targets


def _features_that_llvm_misses(triple: str) -> set[str]:
    """It asks an x86 processor itself, but passes on only some of what the system says of an Arm."""
    if triple.startswith(("aarch64-apple", "arm64-apple")):
        return {"+dotprod"}
    try:
        return {"+dotprod"} if "asimddp" in _CPU_INFO.read_text(errors="replace").split() else set()
    except OSError:
        return set()


def host_target() -> Target | None:
    """The best target for this processor, or the one that `JAXOPS_CPU_TARGET` names."""
    targets = host_targets()
    if name := os.getenv("JAXOPS_CPU_TARGET"):
        return targets[choice("JAXOPS_CPU_TARGET", name, targets)]
    return next(iter(targets.values()), None)


def usable_target() -> Target:
    """The same, once it is known that there is one."""
    target = host_target()
    assert target is not None
    return target
