"""Reads structs and constants from the text of a C header. What it does not understand never matches."""

import re
from pathlib import Path
from typing import NamedTuple

_POINTER_BYTES, _ENUM_BYTES = 8, 4
_INTEGER_BYTES = {"int": 4, "int32_t": 4, "uint32_t": 4, "int64_t": 8, "uint64_t": 8, "size_t": 8}


class Field(NamedTuple):
    type: str
    name: str


def without_comments(path: Path) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)


def fields(text: str, struct: str) -> list[Field]:
    """An array, a bit field or the like comes out as a field without a type."""
    body = re.search(rf"struct {re.escape(struct)} {{(.*?)}}", text, re.DOTALL)
    declarations = body[1].split(";")[:-1] if body else []
    return [_field(each.strip()) for each in declarations]


def scalar_bytes(text: str, c_type: str) -> int | None:
    """The size of a pointer, an integer or an enum."""
    if c_type.endswith("*"):
        return _POINTER_BYTES
    if re.search(rf"typedef enum {{[^}}]*}} {c_type};", text):
        return _ENUM_BYTES
    if alias := re.search(rf"typedef (\w+) {c_type};", text):
        return scalar_bytes(text, alias[1])
    return _INTEGER_BYTES.get(c_type)


def constant(text: str, name: str) -> int | None:
    """The value of a macro or an enumerator that is a number, or a shifted one."""
    value = re.search(rf"\b{name} (?:= )?(\d+)u?(?: << (\d+))?[,\n]", text)
    return int(value[1]) << int(value[2] or 0) if value else None


def _field(declaration: str) -> Field:
    if function := re.fullmatch(r"[\w *]+\(\*(\w+)\)\([^()]*\)", declaration):
        return Field("void*", function[1])
    plain = re.fullmatch(r"([\w ]+?\**) +(\w+)", declaration)
    return Field(plain[1], plain[2]) if plain else Field("", declaration)
