import functools
import shutil
import subprocess

import jax
import numpy as np
import pytest

import jaxops
from fusion_rules import optimize
from jaxops.kernels import ffi_layout, platforms
from tests.fusion_rules.checks import assert_close, conv, floats
from tests.fusion_rules.int8.networks import all_equations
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


def test_kernels_that_run_side_by_side_in_one_program(rng):
    images = [oracle.noise(rng, (300, 300, 3), "float32") for _ in range(12)]
    results = jax.jit(lambda images: [jaxops.resize(x, (410, 390)) for x in images])(images)
    for x, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result, jaxops.resize(x, (410, 390)))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="layers have kernels on CPUs")
def test_handlers_have_room_for_the_widest_layer():
    """Winograd's weights and the scale come on top of the arrays that the pass counts."""
    weights = np.asarray(floats(3, 3, 64, 64))

    def layer(x, scale, bounds):
        return functools.reduce(jax.numpy.maximum, bounds, conv(x * scale, weights))

    args = floats(1, 56, 56, 64), floats(1, 1, 1, 64), list(np.asarray(floats(ffi_layout.MAX_BUFFERS, 64)))
    (equation,) = (each for each in all_equations(optimize(layer), *args) if each.primitive.name == "layer")
    assert len(equation.invars) + 1 == ffi_layout.MAX_BUFFERS
    assert_close(jax.jit(optimize(layer))(*args), jax.jit(layer)(*args))
