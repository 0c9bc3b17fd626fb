"""The resize benchmark with jaxops and its peers held to AVX2. ONNX Runtime has no such switch."""

import os
import subprocess
import sys

from benchmarks import workloads
from jaxops.kernels.cpu.targets import host_targets

LIMITS = {
    "JAXOPS_CPU_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-ICL",
    "OPENCV_IPP": "avx2",
}


def main():
    if "avx512" not in host_targets():
        print("\nSkipping the AVX2 comparison, which is for processors with AVX-512")
        return
    print("\n# Held to AVX2", flush=True)
    subprocess.run(
        [sys.executable, "-m", "benchmarks", "resize", *workloads.options()],
        env=os.environ | LIMITS,
        check=True,
    )
