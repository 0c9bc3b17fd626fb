"""Finds the user's line behind a node."""

import functools
import os
import sysconfig
from typing import Any

from fusion_rules.graph.equations import LIBRARY_FOLDERS
from fusion_rules.graph.graph import Node
from fusion_rules.graph.primitives import ANCHORS
from layouts.jax_compat import lines_of, origin_of, source_info_util

_FRAMEWORK = (*LIBRARY_FOLDERS, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


def source_of(node: Node) -> str:
    """`file:line` in the user's own code, or else in the installed library that the function came from."""
    # If the function is itself an op, the only line that the user wrote is the call of `explain`.
    return _user_line(node.source_info.traceback) or _user_line(source_info_util.current().traceback) or "?"


def _user_line(traceback: Any) -> str | None:
    in_library = None
    for file, line_number in lines_of(traceback):
        if not _is_framework(file):
            line = f"{file}:{line_number()}"
            if not file.startswith(_INSTALLED):
                return line
            in_library = in_library or line
    return in_library


@functools.lru_cache(maxsize=1024)
def _is_framework(filename: str) -> bool:
    return filename.startswith(_FRAMEWORK) or filename.endswith("contextlib.py")


def label_of(node: Node) -> str:
    """What reports call the node's op."""
    if node.name in ANCHORS:
        return ANCHORS[node.name]
    if node.name == "convert_element_type":
        return f"cast to {node.output.dtype}"
    if node.name.startswith("jaxops."):
        return repr(node.params["op"].function)
    if body := node.params.get("call_jaxpr"):
        return origin_of(body)[0]
    return node.name


def mention(node: Node) -> str:
    """The op and its place, for use in a sentence."""
    return f"{label_of(node)} at {os.path.basename(source_of(node))}"
