"""Prints the API reference, from the docstrings of the public names. `make docs` stores it in api.md."""

import enum
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator

import fusion_rules
import jaxops
import layouts

MODULES = (jaxops, jaxops.conventions, layouts, fusion_rules)
BUILT_BY_USERS = {"Blocked", "Layout", "Match", "QParams", "QTensor"}
# Members that the packages use among themselves, and that the reference must not promise
PLUMBING = {
    "check",
    "from_end",
    "is_call",
    "physical_axis",
    "post_ops",
    "ragged_axes",
    "resampling",
    "unchecked",
    "with_axis",
}
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. The [manual](../README.md#manual) explains each subject."""


class Shown(str):
    """A default value, as a caller would write it."""

    def __repr__(self) -> str:
        return str(self)


def shown(default: object) -> object:
    if default is fusion_rules.DEFAULT_RULES:
        return Shown("DEFAULT_RULES")
    if isinstance(default, enum.Enum):
        return Shown(f"{type(default).__name__}.{default.name}")
    if isinstance(default, type) and default is not inspect.Parameter.empty:
        return default.__name__
    return Shown("...") if default is ... else default


def signature(function: object) -> str:
    """Without annotations, since most arguments take several kinds of array."""
    listed = inspect.signature(function).parameters.values()
    plain = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in listed
        if each.name != "self"
    ]
    return str(inspect.Signature(plain))


def as_markdown(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        body = textwrap.dedent(body)
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
            yield "\n".join(f"- `{names}`: {meaning}" for names, meaning in entries)
        elif title in ("Returns:", "Raises:"):
            yield f"{title} {' '.join(body.split())}"
        else:
            yield paragraph


def members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        is_property = isinstance(member, property | functools.cached_property)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        is_public = not name.startswith("_") and name not in PLUMBING
        if is_public and (is_property or is_method) and (text := inspect.getdoc(getattr(cls, name))):
            call = "" if is_property else signature(getattr(cls, name))
            yield f"- `.{name}{call}`: {' '.join(text.split())}"


def heading(name: str, value: object) -> str:
    """Links ignore letter case, so they could not tell `Rule` from `rule`."""
    return f"class {name}" if inspect.isclass(value) else name


def entry(name: str, value: object) -> Iterator[str]:
    yield f"### {heading(name, value)}"
    if inspect.isfunction(value) or name in BUILT_BY_USERS:
        yield f"`{name}{signature(value)}`"
    yield from as_markdown(inspect.getdoc(value))
    if inspect.isclass(value) and (listed := "\n".join(members(value))):
        yield listed


def page() -> str:
    parts, seen = [INTRODUCTION], set()
    for module in MODULES:
        values = {name: getattr(module, name) for name in module.__all__ if name not in seen}
        values = {name: value for name, value in values.items() if callable(value)}
        seen.update(values)
        index = ", ".join(
            f"[`{name}`](#{heading(name, value).lower().replace(' ', '-')})" for name, value in values.items()
        )
        parts += [f"## {module.__name__}", inspect.getdoc(module), index]
        parts += [part for name, value in values.items() for part in entry(name, value)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
