"""PTX for every kind of kernel, which needs no GPU. NVIDIA's assembler checks it where that is installed."""

import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops.codegen import compiler
from jaxops.codegen.post_op_emitter import why_no_code
from jaxops.codegen.values import DTYPES
from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.resizing.kernels.cuda.launches import launches
from jaxops.resizing.kernels.cuda.planner import first_plans
from jaxops.resizing.resampling import Rounding
from tests.jaxops.resizing import oracle
from tests.jaxops.resizing.kernels.cuda.emulator import HOPPER, TURING
from tests.jaxops.resizing.kernels.problems import post_ops_of, problem_for, ragged_resampling, resize_problem

each_gpu = pytest.mark.parametrize("gpu", [TURING, HOPPER], ids=["turing", "hopper"])


def zeros(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


def checked_ptx(plan, gpu):
    kernel = write_kernel(plan, gpu)
    ptx = compiler.assembly(kernel.source, kernel.machine)
    assert ".entry kernel" in ptx
    assert not re.search(r"\b(atom|red|call|extern|local)\b", ptx)
    if shutil.which("ptxas"):
        command = ["ptxas", f"-arch=sm_{gpu.capability}", "-O0", "-o", "/dev/null", "-"]
        assembled = subprocess.run(command, input=ptx, text=True, capture_output=True)
        assert assembled.returncode == 0, assembled.stderr
    return ptx


@each_gpu
@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_every_dtype(gpu, dtype):
    can_filter = dtype.name not in ("bool", "int64", "uint64")
    for mode in ["nearest", "linear"][: 1 + can_filter]:
        (plan,) = launches(resize_problem(zeros((64, 101, 203, 3), dtype), (150, 301), (1, 2), mode), gpu)
        checked_ptx(plan, gpu)


@each_gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("mode", oracle.MODES)
def test_every_mode_forward_and_backward(gpu, mode, backward):
    problem = resize_problem(zeros((8, 21, 300, 200), "float32"), (90, 411), (2, 3), mode, backward=backward)
    checked_ptx(launches(problem, gpu)[0], gpu)


@each_gpu
def test_every_pipeline(gpu):
    x = zeros((40, 50, 61, 4), "uint8")
    rounded = ragged_resampling(x, {2: 90, 1: 19}, 4, np.int32, Rounding(1, x.dtype))
    for problem in (resize_problem(x, (70, 2), (1, 2), "cubic"), problem_for(x, rounded)):
        for plan in first_plans(problem):
            checked_ptx(plan, gpu)


FLOATS = (
    lax.exp,
    lax.exp2,
    lax.expm1,
    lax.log,
    lax.log1p,
    lax.logistic,
    lax.tanh,
    lax.erf,
    lax.erfc,
    lax.sqrt,
    lax.rsqrt,
    lax.floor,
    lax.ceil,
    lax.round,
    jnp.round,
    lax.sign,
    lambda x: x**x,
    lambda x: 1 / x,
    jax.nn.relu6,
)
INTEGERS = (
    lax.clz,
    lax.population_count,
    lax.bitwise_not,
    lambda x: lax.div(x, x + 1),
    lambda x: lax.rem(x, x + 1),
    lambda x: x << x,
    lambda x: x >> x,
    lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
)


@each_gpu
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float64", "uint8", "int16", "int32", "int64"]
)
def test_every_post_op(gpu, dtype):
    functions = FLOATS if "float" in dtype else INTEGERS
    functions = [each for each in functions if not why_no_code(post_ops_of(each, dtype))]
    assert len(functions) >= len(FLOATS if "float" in dtype else INTEGERS) - 2 * (dtype == "float64")
    problem = resize_problem(
        zeros((4, 4), dtype), (8,), (0,), "nearest", post_op=lambda y: sum(f(y) for f in functions)
    )
    checked_ptx(launches(problem, gpu)[0], gpu)


def test_wide_channels_move_in_vectors_of_16_bytes():
    (plan,) = launches(resize_problem(zeros((32, 96, 96, 128), "bfloat16"), (192, 192), (1, 2)), HOPPER)
    assert re.search(r"st\.global\.v(4\.[bu]32|2\.[bu]64)", checked_ptx(plan, HOPPER))
