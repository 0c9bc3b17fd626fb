"""The way from JAX to the driver, against a stand-in for NVIDIA's library. It needs no GPU."""

import ctypes
import re
import subprocess
from collections import OrderedDict
from ctypes import CFUNCTYPE, c_int, c_int64, c_uint
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import compute_on

import jaxops
from fusion_rules import explain
from jaxops.codegen import compiler
from jaxops.codegen.function import Module
from jaxops.runtime import cache, ffi_layout, platforms
from jaxops.runtime.cuda import calls, driver

X = np.zeros((2, 30, 40, 3), np.float32)
KERNEL, ERROR, BLOCKS, THREADS = 0x1230, 0x4560, 77, 128
HEADERS = Path("/usr/local/cuda/include")
_OUT_OF_RESOURCES = ctypes.create_string_buffer(b"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")


def word(address):
    return c_int64.from_address(address)


class FakeDriver:
    def __init__(self):
        self.version, self.capabilities, self.status, self.load_status = 13_000, [90, 80], 0, 0
        self.loaded, self.launched, self.unloaded, self.contexts, self.prepared = [], [], 0, [], []
        self.cuLaunchKernel = CFUNCTYPE(c_int, c_int64, *[c_uint] * 7, *[c_int64] * 3)(self._launch)
        self.cuGetErrorName = CFUNCTYPE(c_int, c_int, ctypes.c_void_p)(self._name)

    def cuInit(self, flags):
        return 0

    def cuDriverGetVersion(self, answer):
        answer._obj.value = self.version

    def cuDeviceGetCount(self, answer):
        answer._obj.value = len(self.capabilities)

    def cuDeviceGet(self, answer, number):
        answer._obj.value = number

    def cuDeviceGetAttribute(self, answer, attribute, device):
        major, minor = divmod(self.capabilities[device], 10)
        answer._obj.value = {16: 100, 75: major, 76: minor}[attribute]

    def cuLibraryLoadData(self, library, text, *options):
        self.loaded.append(text.decode())
        library._obj.value = len(self.loaded)
        return self.load_status

    def cuLibraryGetKernel(self, kernel, library, name):
        kernel._obj.value = KERNEL

    def cuLibraryUnload(self, library):
        self.unloaded += 1

    def cuDevicePrimaryCtxGetState(self, device, flags, is_active):
        is_active._obj.value = device == 1

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = device

    def cuDevicePrimaryCtxRelease_v2(self, device):
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def cuKernelGetFunction(self, function, kernel):
        self.prepared.append((kernel.value, *self.contexts))

    def _launch(self, function, *arguments):
        *sizes, stream, parameters, extra = arguments
        buffers = [word(word(parameters + 8 * index).value).value for index in range(3)]
        self.launched.append((function, sizes, stream, buffers, extra))
        return self.status

    def _name(self, status, answer):
        word(answer).value = ctypes.addressof(_OUT_OF_RESOURCES)
        return 0


@pytest.fixture
def fake(monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "_library", lambda: fake)
    monkeypatch.setattr(driver, "gpu_or_reason", driver.gpu_or_reason.__wrapped__)
    monkeypatch.setattr(cache, "_loaded", OrderedDict())
    monkeypatch.setattr(calls._TARGET, "_register", lambda: None)
    yield fake
    jax.clear_caches()


def lowered_for_cuda(function):
    return jax.jit(function).trace(X).lower(lowering_platforms=("cuda",)).as_text()


def resize(x):
    return jaxops.resize(x, (50, 21))


def struct(layout, **fields):
    array = np.zeros(1, layout)
    for name, value in fields.items():
        array[name] = value
    return array


def call_handler(stream, tables, result, x):
    """Calls as XLA does, and returns the message of the error that the handler made, if any."""
    code = Module().function("handler", None, returns="i64")
    calls.emit_launch(ffi_layout.Frame(code.parameters[0], ffi_layout.CALL_FRAME), code.constant(KERNEL))
    (handler,) = compiler.load(str(code.module), compiler.host_machine(), "handler")
    messages = []

    @CFUNCTYPE(c_int64, c_int64)
    def get_stream(arguments):
        word(arguments + ffi_layout.STRUCTS["Stream_Get_Args"].fields["stream"][1]).value = stream
        return 0

    @CFUNCTYPE(c_int64, c_int64)
    def create_error(arguments):
        offset = ffi_layout.STRUCTS["Error_Create_Args"].fields["message"][1]
        messages.append(ctypes.string_at(word(arguments + offset).value).decode())
        return ERROR

    slots = SimpleNamespace(Stream_Get=get_stream, Error_Create=create_error)
    api = struct(
        ffi_layout.API, **{name: ctypes.cast(f, ctypes.c_void_p).value for name, f in vars(slots).items()}
    )
    buffers = [struct(ffi_layout.BUFFER, data=address) for address in (tables, x, result)]
    pointers = np.array([each.ctypes.data for each in buffers])
    frame = struct(ffi_layout.CALL_FRAME, api=api.ctypes.data)
    frame["args"]["size"], frame["args"]["args"] = 2, pointers.ctypes.data
    frame["rets"]["size"], frame["rets"]["rets"] = 1, pointers[2:].ctypes.data
    numbers = np.array([0, BLOCKS, THREADS])
    scalars = [struct(ffi_layout.SCALAR, value=numbers[index:].ctypes.data) for index in range(3)]
    attributes = np.array([each.ctypes.data for each in scalars])
    frame["attrs"]["attrs"] = attributes.ctypes.data
    assert CFUNCTYPE(c_int64, c_int64)(handler)(frame.ctypes.data) == (ERROR if messages else 0)
    return messages[0] if messages else None


@pytest.mark.skipif(not (HEADERS / "cuda.h").exists(), reason="needs NVIDIA's header")
def test_constants_and_calls_are_those_of_nvidias_header():
    names = {
        "JIT_ERROR_LOG_BUFFER": driver._JIT_ERROR_LOG,
        "JIT_ERROR_LOG_BUFFER_SIZE_BYTES": driver._JIT_ERROR_LOG_BYTES,
        "DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": driver._PROCESSOR_COUNT,
        "DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": driver._CAPABILITY_MAJOR,
        "DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": driver._CAPABILITY_MINOR,
    }
    lines = ["#include <cuda.h>", "#include <string_view>", "#define TEXT(x) #x", "#define SYMBOL(x) TEXT(x)"]
    lines += [f"static_assert(CU_{name} == {value});" for name, value in names.items()]
    # The header maps some names to newer symbols, and the older ones are still in the library.
    for symbol in re.findall(
        r'"(cu[A-Z]\w+)"', Path(driver.__file__).read_text() + Path(calls.__file__).read_text()
    ):
        name = symbol.removesuffix("_v2")
        lines.append(f'static_assert(sizeof(&{name}) && std::string_view(SYMBOL({name})) == "{symbol}");')
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", HEADERS, "-xc++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


def test_a_kernel_is_loaded_on_the_devices_in_use_before_its_first_launch(fake):
    lowered_for_cuda(resize)
    assert fake.prepared == [(KERNEL, 1)] and not fake.contexts


def test_a_kernel_that_no_program_needs_is_unloaded(fake, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_MB", "0")
    lowered_for_cuda(resize)
    jax.clear_caches()
    lowered_for_cuda(lambda x: resize(x.astype(np.float16)))
    assert (len(fake.loaded), fake.unloaded) == (2, 1)


def test_forward_and_backward_are_one_call_each_for_the_oldest_gpu(fake):
    assert lowered_for_cuda(resize).count("custom_call @jaxops_") == 1
    assert lowered_for_cuda(jax.grad(lambda x: (resize(x) ** 2).sum())).count("custom_call @jaxops_") == 2
    assert len(fake.loaded) == 2 and all(".target sm_80" in ptx for ptx in fake.loaded)


def test_each_launch_goes_to_the_stream_that_xla_gives_it(fake):
    for stream in (0xA0, 0xB0):
        assert call_handler(stream, 0x100, 0x200, 0x300) is None
        assert fake.launched.pop() == (
            KERNEL,
            [BLOCKS, 1, 1, THREADS, 1, 1, 0],
            stream,
            [0x100, 0x200, 0x300],
            0,
        )


def test_a_failed_launch_is_an_xla_error(fake):
    fake.status = 701
    assert "LAUNCH_OUT_OF_RESOURCES" in call_handler(1, 0x100, 0x200, 0x300)


def test_a_misaligned_buffer_is_an_error_before_any_launch(fake):
    assert "not aligned" in call_handler(1, 0x100, 0x200, 0x304)
    assert not fake.launched


def test_code_that_the_driver_refuses_names_the_way_out(fake):
    fake.load_status = 218
    with pytest.raises(driver.DriverError, match=r"cuLibraryLoadData failed.*JAXOPS_BACKEND=xla"):
        lowered_for_cuda(resize)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("capabilities", [90, 70], "GPU has 7.0"),
        ("capabilities", [], "no GPU"),
        ("version", 11_080, "CUDA 12"),
    ],
)
def test_an_unfit_machine_runs_the_definition_and_says_why(fake, name, value, reason):
    setattr(fake, name, value)
    assert reason in platforms.why_unavailable("gpu")
    assert "jaxops_" not in lowered_for_cuda(resize)


def test_a_machine_without_the_driver_runs_the_definition(fake, monkeypatch):
    monkeypatch.setattr(driver, "_library", lambda: ctypes.CDLL("libjaxops-absent.so"))
    assert "driver is not usable" in platforms.why_unavailable("cuda")
    assert "jaxops_" not in lowered_for_cuda(resize)


@pytest.mark.parametrize("platform", ["rocm", "oneapi"])
def test_another_makers_gpu_is_not_asked_for_nvidias_driver(monkeypatch, caplog, platform):
    backends = {"cpu": SimpleNamespace(platform="cpu"), platform: SimpleNamespace(platform="gpu")}
    monkeypatch.setattr(platforms, "backends", lambda: backends, raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert f"no kernels for the {platform} platform" in str(explain(resize, X))
    assert "NVIDIA" not in caplog.text


def test_a_program_for_rocm_runs_the_definition(fake):
    assert "jaxops_" not in jax.jit(resize).trace(X).lower(lowering_platforms=("rocm",)).as_text()
    assert not fake.loaded


def test_work_that_a_gpu_program_moves_to_the_host_runs_the_definition(fake):
    """The GPU's runtime knows nothing of the CPU's handlers."""
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)
    on_host = offload(resize, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    assert "jaxops_" not in lowered_for_cuda(on_host)
    np.testing.assert_array_equal(jax.jit(on_host)(X + 1).round(4), 1)


def test_quantize_avoids_the_gpus_approximate_division(fake):
    def quantize(x):
        return jaxops.quantize(x, jaxops.QParams(0.1)).values

    assert re.search(r"divide.*xf64", lowered_for_cuda(quantize))
