import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxops
from jaxops.kernels import ffi_layout, platforms
from tests.jaxops.resizing import oracle


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_offsets_are_those_that_a_compiler_finds_in_the_header():
    lines = ['#include "xla/ffi/api/c_api.h"']
    for name, struct in ffi_layout.STRUCTS.items():
        for field, (_, offset) in struct.fields.items():
            member = f"XLA_FFI_{field}" if field[0].isupper() else field
            if not field.startswith("_"):
                lines.append(f"static_assert(offsetof(XLA_FFI_{name}, {member}) == {offset});")
    lines.append(f"static_assert(XLA_FFI_Error_Code_INTERNAL == {ffi_layout.ERROR_INTERNAL});")
    lines.append(f"static_assert(XLA_FFI_Extension_Metadata == {ffi_layout.METADATA_EXTENSION});")
    lines.append(f"static_assert(XLA_FFI_ExecutionStage_INSTANTIATE == {ffi_layout.STAGE_INSTANTIATE});")
    traits = "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE"
    lines.append(f"static_assert({traits} == {ffi_layout.COMMAND_BUFFER_COMPATIBLE});")
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-fpermissive",
        "-w",
        "-I",
        jax.ffi.include_dir(),
        "-xc++",
        "-",
    ]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("#define XLA_FFI_API_MAJOR 0", "#define XLA_FFI_API_MAJOR 1", "version 1."),
        ("  XLA_FFI_Args args;", "  void* extra;\n  XLA_FFI_Args args;", "CallFrame"),
        ("int major_version;", "int64_t major_version;", "Api_Version"),
        ("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_State_Set);", "", "Api"),
    ],
)
def test_an_unknown_layout_runs_the_definition_and_logs_why(monkeypatch, caplog, old, new, reason):
    assert ffi_layout.why_unknown(ffi_layout.header()) is None
    changed = ffi_layout.header().replace(old, new)
    monkeypatch.setattr(ffi_layout, "header", lambda: changed)
    jax.clear_caches()
    function = jax.jit(lambda x: jaxops.resize(x, 3))
    assert "jaxops_" not in function.lower(np.float32([0, 2])).as_text()
    assert function(np.float32([0, 2])).tolist() == [0, 1, 2]
    assert reason in platforms.why_unavailable("cpu") and reason in caplog.text


def test_concurrent_compiles_and_calls_neither_hang_nor_mix():
    def work(number):
        size = (300 + number % 4, 400)
        x = oracle.noise(np.random.default_rng(number), (200, 250, 3), "float32")
        results = [jaxops.resize(x, size) for _ in range(20)]
        oracle.assert_rounded(results[0], oracle.resize(x, size, (0, 1)))
        return all(np.array_equal(result, results[0]) for result in results)

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16), timeout=300))


def test_kernels_that_run_side_by_side_in_one_program(rng):
    images = [oracle.noise(rng, (300, 300, 3), "float32") for _ in range(12)]
    results = jax.jit(lambda images: [jaxops.resize(x, (410, 390)) for x in images])(images)
    for x, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result, jaxops.resize(x, (410, 390)))


def test_the_persistent_cache_serves_a_new_process_that_exits_with_work_in_flight(tmp_path):
    script = f"""
import jax, jaxops
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = jax.numpy.full((900, 900), 3.0)
print(jaxops.resize(x, (2000, 2000)).mean().round(2))
pending = [jaxops.resize(x, (2000, 2000)) for _ in range(8)]
"""
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3.0"
    assert any(tmp_path.glob("jit_resize*"))
