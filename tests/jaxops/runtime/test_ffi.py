import ctypes
import functools
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest

import jaxops
from fusion_rules import optimize
from jaxops.codegen import compiler
from jaxops.codegen.function import Module
from jaxops.codegen.values import I64
from jaxops.runtime import ffi_layout, platforms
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
    lines += [f"static_assert(XLA_FFI_{name} == {value});" for name, value in ffi_layout.CONSTANTS.items()]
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
        ("void** args;", "void** args; void* more;", "CallFrame has changed at field args.more"),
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


def header_with(pattern, replacement):
    changed, count = re.subn(pattern, replacement, ffi_layout.header(), count=1, flags=re.DOTALL)
    assert count == 1
    return changed


def header_with_longer(struct):
    return header_with(rf"(struct XLA_FFI_{struct} {{.*?)}}", r"\1 void* more; }")


@pytest.mark.parametrize(
    "struct",
    [
        *("Api_Version", "Args", "Rets", "Attrs", "TypeId", "(?:Extension_Base|InternalExtension)"),
        *("TypeInfo", "State_Get_Args", "Future_Create_Args"),
    ],
)
def test_a_struct_that_is_embedded_or_that_we_allocate_may_not_grow(struct):
    assert ffi_layout.why_unknown(header_with_longer(struct)).endswith("more")


@pytest.mark.parametrize("struct", ["Api", "CallFrame", "Buffer", "Metadata"])
def test_a_struct_that_xla_lends_us_may_grow(struct):
    assert ffi_layout.why_unknown(header_with_longer(struct)) is None


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("int minor_version;", "int16_t minor_version;", "minor_version"),
        ("int minor_version;", "double minor_version;", "minor_version"),
        ("int minor_version;", "int minor_version; char name[16];", "name[16]"),
        ("int minor_version;", "int minor_version; int flag : 1;", "flag"),
        ("XLA_FFI_Args args;", "XLA_FFI_Buffer args;", "args.size"),
        ("XLA_FFI_Args args;", "XLA_FFI_Args* args;", "field args"),
        ("typedef uint32_t XLA_FFI_Handler_Traits", "typedef uint64_t XLA_FFI_Handler_Traits", "traits"),
        (r"(XLA_FFI_Extension_Metadata = 1,.*?)size_t struct_size;", r"\1", "extension_base.struct_size"),
        ("INSTANTIATE = 0", "INSTANTIATE = 1", "INSTANTIATE"),
        ("1u << 0", "1u << 1", "COMMAND_BUFFER"),
        (r"XLA_FFI_API_MINOR \d+", "XLA_FFI_API_MINOR 2", "version 0.2"),
        (".*", "", "no header"),
    ],
)
def test_any_other_change_to_what_handlers_use_is_noticed(old, new, reason):
    assert reason in ffi_layout.why_unknown(header_with(old, new))


def test_handlers_tell_xla_the_version_that_they_were_written_for(monkeypatch):
    newer = header_with(r"XLA_FFI_API_MINOR \d+", "XLA_FFI_API_MINOR 99")
    monkeypatch.setattr(ffi_layout, "header", lambda: newer)
    code = Module().function("handler", None, returns="i64")
    frame = ffi_layout.Frame(code.parameters[0], ffi_layout.CALL_FRAME)
    frame.answer_metadata_query(0, code.stack(I64, 1))
    (handler,) = compiler.load(str(code.module), compiler.host_machine(), "handler")
    frame, query, metadata = (
        np.zeros(1, each) for each in (ffi_layout.CALL_FRAME, ffi_layout.METADATA_QUERY, ffi_layout.METADATA)
    )
    frame["extension_start"], query["metadata"] = query.ctypes.data, metadata.ctypes.data
    query["extension_base"]["type"] = ffi_layout.METADATA_EXTENSION
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(handler)(frame.ctypes.data)
    assert metadata["api_version"][["major_version", "minor_version"]].item() == (0, 3)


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
    (equation,) = (each for each in all_equations(optimize(layer), *args) if each.primitive.name == "fused")
    assert len(equation.invars) + 1 == ffi_layout.MAX_BUFFERS
    assert_close(jax.jit(optimize(layer))(*args), jax.jit(layer)(*args))
