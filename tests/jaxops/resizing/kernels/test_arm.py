"""The AArch64 build always compiles. It also runs where a cross compiler and QEMU are installed."""

import shutil
import subprocess

import numpy as np
import pytest

from jaxops.codegen import compiler
from jaxops.codegen.targets import TARGETS
from jaxops.resizing.kernels.cpu.kernel import write_kernel
from jaxops.resizing.kernels.cpu.plan import candidate_plans
from tests.jaxops.resizing import oracle
from tests.jaxops.resizing.kernels.problems import exact_result, resize_problem

DRIVER = """
#include <stdio.h>
void kernel(void**, void*, void*, long, long);
static _Alignas(64) char constants[%d], input[%d], result[%d], scratch[%d + 1];
int main(void) {
    if (!fread(constants, sizeof constants, 1, stdin) || !fread(input, sizeof input, 1, stdin)) return 1;
    kernel((void*[]){result, input}, constants, scratch, 0, %d);
    return !fwrite(result, sizeof result, 1, stdout);
}
"""
CASES = [("uint8", "cubic"), ("float16", "linear"), ("uint16", "nearest"), ("float64", "area")]


def kernels(dtype, mode):
    x = oracle.noise(np.random.default_rng(0), (19, 50, 3), dtype)
    problem = resize_problem(x, (23, 37), (0, 1), mode)
    return x, problem, [write_kernel(plan) for plan in candidate_plans(problem, TARGETS["neon"])]


@pytest.mark.parametrize(("dtype", "mode"), CASES)
def test_compiles_to_neon_without_library_calls(dtype, mode):
    listings = [compiler.assembly(each.source, each.target.machine) for each in kernels(dtype, mode)[2]]
    assert any("\ttbl\t" in listing or "\tfmla\t" in listing for listing in listings)
    assert not any("\tbl\t" in listing for listing in listings)


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs QEMU and gcc for Arm",
)
@pytest.mark.parametrize(("dtype", "mode"), CASES)
def test_runs_under_emulation(tmp_path, dtype, mode):
    x, problem, candidates = kernels(dtype, mode)
    for kernel in candidates:
        tasks, _, scratch_bytes, result_bytes = kernel.schedule
        (tmp_path / "main.c").write_text(
            DRIVER % (kernel.constants.size, x.nbytes, result_bytes, scratch_bytes, tasks)
        )
        (tmp_path / "kernel.s").write_text(compiler.assembly(kernel.source, kernel.target.machine))
        subprocess.run(["aarch64-linux-gnu-gcc", "-static", "main.c", "kernel.s"], cwd=tmp_path, check=True)
        output = subprocess.check_output(
            ["qemu-aarch64", tmp_path / "a.out"], input=kernel.constants.tobytes() + x.tobytes()
        )
        oracle.assert_rounded(
            np.frombuffer(output, x.dtype).reshape(problem.output_shape), exact_result(problem, x)
        )
