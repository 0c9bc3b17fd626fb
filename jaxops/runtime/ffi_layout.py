"""The parts of XLA's FFI structs that generated handlers touch, checked against jaxlib's own header."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.codegen.function import Function
from jaxops.codegen.values import I64, U8, Pointer, Value
from jaxops.runtime import c_header

API_VERSION = (0, 3)  # the one that this file describes
METADATA_EXTENSION = 1
ERROR_INTERNAL = 13
STAGE_INSTANTIATE = 0
COMMAND_BUFFER_COMPATIBLE = 1
MAX_BUFFERS = 66  # the inputs and the result that handlers have room for

CONSTANTS = {
    "Extension_Metadata": METADATA_EXTENSION,
    "Error_Code_INTERNAL": ERROR_INTERNAL,
    "ExecutionStage_INSTANTIATE": STAGE_INSTANTIATE,
    "HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE": COMMAND_BUFFER_COMPATIBLE,
}
STRUCTS: dict[str, np.dtype] = {}


def _struct(name: str, **fields: Any) -> np.dtype:
    """Pointers are "i8". A leading underscore marks a field that only takes up room, under any name."""
    STRUCTS[name] = np.dtype(list(fields.items()), align=True)
    return STRUCTS[name]


def _versioned(name: str, **fields: Any) -> np.dtype:
    return _struct(name, struct_size="i8", extension_start="i8", **fields)


def _unused(first: int, count: int) -> dict[str, str]:
    return {f"_{first + index}": "i8" for index in range(count)}


VERSION = _versioned("Api_Version", major_version="i4", minor_version="i4")
TYPE_ID = _struct("TypeId", type_id="i8")
TYPE_INFO = _versioned("TypeInfo", deleter="i8")
SCALAR = _struct("Scalar", dtype="i4", value="i8")
METADATA = _struct("Metadata", struct_size="i8", api_version=VERSION, traits="i4", state_type_id=TYPE_ID)
EXTENSION = np.dtype([("struct_size", "i8"), ("type", "i4"), ("next", "i8")], align=True)
METADATA_QUERY = _struct("Metadata_Extension", extension_base=EXTENSION, metadata="i8")
BUFFER = _versioned("Buffer", dtype="i4", data="i8")
CALL_FRAME = _versioned(
    "CallFrame",
    api="i8",
    ctx="i8",
    stage="i4",
    args=_versioned("Args", size="i8", types="i8", args="i8"),
    rets=_versioned("Rets", size="i8", types="i8", rets="i8"),
    attrs=_versioned("Attrs", size="i8", types="i8", names="i8", attrs="i8"),
    future="i8",
)
API = _versioned(
    "Api",
    api_version=VERSION,
    internal_api="i8",
    Error_Create="i8",
    **_unused(0, 1),
    Error_Destroy="i8",
    **_unused(1, 1),
    Stream_Get="i8",
    **_unused(2, 2),
    State_Set="i8",
    State_Get="i8",
    **_unused(4, 2),
    ThreadPool_Schedule="i8",
    ThreadPool_NumThreads="i8",
    Future_Create="i8",
    Future_SetAvailable="i8",
)
_versioned("Error_Create_Args", message="i8", errc="i4")
_versioned("Error_Destroy_Args", error="i8")
_versioned("State_Set_Args", ctx="i8", stage="i4", type_id="i8", state="i8")
_versioned("State_Get_Args", ctx="i8", stage="i4", type_id="i8", state="i8")
_versioned("Stream_Get_Args", ctx="i8", stream="i8")
_versioned("ThreadPool_Schedule_Args", ctx="i8", task="i8", data="i8")
_versioned("ThreadPool_NumThreads_Args", ctx="i8", num_threads="i8")
_versioned("Future_Create_Args", future="i8")
_versioned("Future_SetAvailable_Args", future="i8")


@functools.cache
def header() -> str:
    """The text of XLA's header without comments, or nothing if jaxlib has none."""
    path = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    return c_header.without_comments(path) if path.exists() else ""


@functools.cache
def why_unknown(text: str) -> str | None:
    """How the header `text` differs from the description above, if it does."""
    major, minor = (c_header.constant(text, f"XLA_FFI_API_{part}") for part in ("MAJOR", "MINOR"))
    if major is None or minor is None:
        return "jaxlib has no header that gives the version of XLA's FFI"
    if major != API_VERSION[0] or minor < API_VERSION[1]:
        return f"XLA's FFI has version {major}.{minor}, and jaxops speaks {API_VERSION[0]}.{API_VERSION[1]}"
    for name, value in CONSTANTS.items():
        if c_header.constant(text, f"XLA_FFI_{name}") != value:
            return f"XLA's FFI constant {name} has changed"
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", text)
    for name, struct in STRUCTS.items():
        is_ours = name.endswith("_Args") or struct is TYPE_INFO  # XLA wants all of a struct that we allocate.
        if field := _changed_field(text, f"XLA_FFI_{name}", struct, may_grow=not is_ours):
            return f"XLA's FFI struct {name} has changed at field {field}"
    return None


def _changed_field(text: str, c_type: str, struct: np.dtype, *, may_grow: bool) -> str | None:
    """The first field that differs. An embedded struct may not grow, as that moves whatever follows it."""
    names, declared = struct.names or (), c_header.fields(text, c_type)
    for name, field in itertools.zip_longest(names, declared[: len(names)] if may_grow else declared):
        if name is None:
            return field.name
        if field is None or not (name == field.name or name.startswith("_")):
            return name
        if struct[name].names:
            if inner := _changed_field(text, field.type, struct[name], may_grow=False):
                return f"{name}.{inner}"
        elif c_header.scalar_bytes(text, field.type) != struct[name].itemsize:
            return name
    return None


class Record:
    """A struct in generated code, whose fields are read and written by name."""

    def __init__(self, address: Pointer | Value, layout: np.dtype) -> None:
        self.start = address if isinstance(address, Pointer) else address.code.pointer(address)
        self.code, self.layout = address.code, layout

    @classmethod
    def on_stack(cls, code: Function, layout: np.dtype) -> "Record":
        return cls(code.stack(U8, layout.itemsize), layout)

    def field(self, name: str) -> Pointer:
        assert self.layout.fields is not None
        dtype, offset = self.layout.fields[name][:2]
        return (self.start + offset).to(dtype.base)

    def __getitem__(self, name: str) -> Any:
        field = self.field(name)
        return Record(field.to(U8), field.dtype) if field.dtype.names else field.load()

    def update(self, **values: Any) -> None:
        for name, value in values.items():
            self.field(name)[0] = value.address() if isinstance(value, Pointer) else value


def call_api(api: Value, function: str, **arguments: Any) -> tuple[Value, Record]:
    """Calls into XLA. Returns the address of its error, which is 0 on success, and the argument struct."""
    code, layout = api.code, STRUCTS[f"{function}_Args"]
    record = Record.on_stack(code, layout)
    record.update(struct_size=layout.itemsize, extension_start=0, **arguments)
    return code.call(code.pointer(Record(api, API)[function]), record.start, like=api), record


class Frame(Record):
    """What XLA passes to a handler."""

    def answer_metadata_query(self, traits: int, state_type: Pointer) -> None:
        """Emits the opening of every handler: XLA first calls it only to ask which API it speaks."""
        with self.code.when(self["extension_start"].differs(0)):
            query = Record(self["extension_start"], METADATA_QUERY)
            with self.code.when(query["extension_base"]["type"].equals(METADATA_EXTENSION)):
                metadata = Record(query["metadata"], METADATA)
                major, minor = API_VERSION
                metadata["api_version"].update(
                    struct_size=VERSION.itemsize, extension_start=0, major_version=major, minor_version=minor
                )
                metadata.update(traits=traits)
                metadata["state_type_id"].update(type_id=state_type[0])
                self.code.leave(self.code.constant(0))

    def access_state(self, function: str, state_type: Pointer, state: Value | int) -> tuple[Value, Record]:
        api, ctx = self["api"], self["ctx"]
        return call_api(api, function, ctx=ctx, stage=STAGE_INSTANTIATE, type_id=state_type, state=state)

    def buffer_address(self, group: str, index: Value | int) -> Value:
        """The data of one operand (`group` "args") or result ("rets")."""
        return Record(self._member(group, index), BUFFER)["data"]

    def integer_attribute(self, index: int) -> Value:
        """An int64 attribute, by its place in the order of their names."""
        return self.code.pointer(Record(self._member("attrs", index), SCALAR)["value"]).to(I64)[0]

    def fail(self, message: Pointer) -> None:
        """Returns from the handler with an XLA error."""
        self.code.leave(call_api(self["api"], "Error_Create", message=message, errc=ERROR_INTERNAL)[0])

    def _member(self, group: str, index: Value | int) -> Value:
        return self.code.pointer(self[group][group]).to(I64)[index]


def c_string(code: Function, text: str, size: int = 0) -> Pointer:
    """Text on the stack, with room to grow to `size` bytes."""
    characters = np.frombuffer(text.encode() + b"\0", U8)
    string = code.stack(U8, max(size, len(characters)))
    string.store(code.vector(characters, U8))
    return string
