"""The resize benchmark again under other settings, which have to be made before a process starts."""

import os
import subprocess
import sys

from benchmarks import workloads
from jaxops.codegen.targets import host_targets

# ONNX Runtime has no such switch.
AVX2 = {
    "JAXOPS_CPU_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-ICL",
    "OPENCV_IPP": "avx2",
}
REUSED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def run(title, settings):
    print(f"\n# {title}", flush=True)
    command = [sys.executable, "-m", "benchmarks", "resize", *workloads.options()]
    subprocess.run(command, env=os.environ | settings, check=True)


def main():
    if "avx512" in host_targets():
        run("With jaxops and its peers held to AVX2", AVX2)
    if sys.platform == "linux":
        run("With glibc reusing large blocks of memory", REUSED_MEMORY)
