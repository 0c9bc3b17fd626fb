"""Which instruction sets a processor gets, and that each kind of kernel compiles for each, on any host."""

import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

from jaxops.codegen import compiler, targets
from jaxops.codegen.dots import dot_for
from jaxops.elementwise.kernel import elementwise_kernel
from jaxops.layers.kernels.kernel import layer_kernel
from jaxops.layers.weights import WinogradBlocks
from jaxops.reordering.boxes import boxes
from jaxops.reordering.kernel import reorder_kernel
from jaxops.resizing.kernels.cpu.kernel import resize_kernel, write_kernel
from jaxops.resizing.kernels.cpu.plan import candidate_plans
from layouts import Layout
from tests.jaxops.layers.problems import SAME_3X3, make_layer, make_problem
from tests.jaxops.resizing.kernels.problems import post_ops_of, resize_problem

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
HASWELL = "+avx2 +fma +f16c +bmi +bmi2 +lzcnt +movbe"
SKYLAKE = f"{HASWELL} +avx512f +avx512bw +avx512dq +avx512vl"
ZEN_4 = f"{SKYLAKE} +avx512vbmi +avx512vnni +avx512bf16"
# The triple, the features, and what the code for float32 and for int8 layers has to use
PROCESSORS = {
    "haswell": (X86, HASWELL, "%ymm", "vpmaddwd"),
    "alder-lake": (X86, f"{HASWELL} +avxvnni", "%ymm", "vpdpbusd"),
    "skylake": (X86, SKYLAKE, "%zmm", "vpmaddwd"),
    "zen-4": (X86, ZEN_4, "%zmm", "vpdpbusd"),
    "cortex-a72": (ARM, "+neon", "fmla", "saddlp"),
    "graviton-2": (ARM, "+neon +dotprod", "fmla", "sdot"),
}


def kernels(target):
    """A float32 layer, an int8 layer, and then the other kinds."""
    dense = "convolution", (1, 32, 14, 14), 32, SAME_3X3
    layers = [make_layer(*dense, dtype) for dtype in ("float32", "uint8")]
    for dtype in ("float32", "uint8"):
        layers += [make_layer(*dense, dtype, groups=32), make_layer("max", *dense[1:], dtype)]
    for layer in (*layers, make_layer(*dense, "float32", weights=WinogradBlocks())):
        yield layer_kernel(make_problem(layer), target)
    yield resize_kernel(resize_problem(np.zeros((480, 640, 3), "uint8"), (224, 224), (0, 1)), target)
    for dtype in ("uint8", "bfloat16", "float16", "float64"):
        problem = resize_problem(np.zeros((19, 50, 3), dtype), (23, 37), (0, 1))
        yield from map(write_kernel, candidate_plans(problem, target))
    yield reorder_kernel(boxes(Layout("bfyx"), Layout("nChw16c"), (2, 20, 9, 9), 1), 4, target)
    yield elementwise_kernel(post_ops_of(lambda x: jax.nn.gelu(x).astype("bfloat16"), "f4"), [(99,)], target)


def listings(triple, features):
    target, *_ = targets.targets_for(triple, set(features.split())).values()
    return [compiler.assembly(kernel.source, target.machine) for kernel in kernels(target)]


@pytest.fixture(scope="module")
def other_process():
    """LLVM aborts on code that it cannot compile."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_kind_of_kernel_compiles(other_process, processor):
    triple, features, for_floats, for_bytes = PROCESSORS[processor]
    floats, integers, *_ = other_process.submit(listings, triple, features).result()
    assert for_floats in floats and for_bytes in integers


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM lists absent features on x86 alone")
def test_llvm_can_report_each_x86_feature_that_targets_need():
    needed = {
        each for triple, features, *_ in PROCESSORS.values() if triple == X86 for each in features.split()
    }
    assert needed <= {f"+{name}" for name in llvm.get_host_cpu_features()}


@pytest.mark.parametrize("missing", HASWELL.split())
def test_a_virtual_machine_that_hides_a_feature_gets_no_code_that_uses_it(missing):
    assert not targets.targets_for(X86, set(ZEN_4.split()) - {missing})


@pytest.mark.parametrize(
    ("triple", "cpu_info", "dots_bytes"),
    [
        (ARM, "processor\t: 0\nFeatures\t: fp asimd atomics asimdhp asimdrdm asimddp ssbs\n", True),
        (ARM, "processor\t: 0\nFeatures\t: fp asimd evtstrm crc32 cpuid\n", False),
        (ARM, None, False),
        ("arm64-apple-darwin24.0.0", None, True),
    ],
)
def test_arms_dot_product_is_detected(monkeypatch, tmp_path, triple, cpu_info, dots_bytes):
    if cpu_info:
        (tmp_path / "cpuinfo").write_text(cpu_info)
    monkeypatch.setattr(targets, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(targets, "host_machine", lambda: compiler.Machine(triple, ""))
    monkeypatch.setattr(targets, "host_features", lambda: {"+neon", "+fp-armv8", "+crc", "+lse"})
    assert dot_for(targets.host_targets.__wrapped__()["neon"], np.dtype("int8")).is_emulated != dots_bytes
