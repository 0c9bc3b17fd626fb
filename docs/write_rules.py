"""Prints the rule reference, from the rules and their docstrings. `make docs` stores it in rules.md."""

import inspect
from collections.abc import Callable, Iterator, Sequence

from fusion_rules import DEFAULT_RULES, Guard, Rule

INTRODUCTION = """# The built-in rules

`make docs` writes this page from the rules. [The fusion pass](fusion.md) is the guide, and
[Writing a rule](writing-rules.md) shows how to add your own.

Rules are listed by [stage](api.md#class-stage), and within one by priority. Under each are its guards.
A guard's sentence is what must hold, and its name is what `explain` gives for a refusal.

A dequantization is `(float(q) - zero_point) * scale` for 8- or 16-bit `q`: as `jaxops.dequantize`, written
by hand, or inside a `fake_quantize` with constant ranges and at most 256 levels. To move that one, the pass
splits it into integers and a dequantization, and keeps its straight-through gradient. If the real values
are also read elsewhere, they are computed there too, with the same rounding.

## Every rule

The engine checks these, for your rules too.

- `single-consumer`: No intermediate is read elsewhere or is an output, unless the rule has `duplicates=True`.
- `no-effects`: No matched op has a side effect.
- `same-placement`: The ops have the same `compute_on` and XLA metadata.
- `not-yet-fused`: No op to be replaced is part of a fused group.
- `keeps-derivatives`: The rule keeps them, or the function has no side effects other than debug callbacks.
- `traces`: The replacement does not raise.
- `same-type`: It gives the shapes, dtypes and shardings of what it replaces."""


def text(function: Callable) -> str:
    return " ".join((inspect.getdoc(function) or "").split())


def conditions(rule: Rule, explained: set[Guard]) -> Iterator[str]:
    """Each guard is explained where it first appears."""
    for each in rule.guards:
        if each not in explained:
            yield f"- `{each.name}`: {text(each.check)}".rstrip()
    if earlier := [f"`{each.name}`" for each in rule.guards if each in explained]:
        yield f"- As above: {', '.join(earlier)}."
    explained.update(rule.guards)


def section(forms: Sequence[Rule], explained: set[Guard]) -> Iterator[str]:
    """Rules that share a name are the forms of one."""
    stages = " and ".join(dict.fromkeys(each.stage.name for each in forms))
    systems = " and ".join(dict.fromkeys(each.follows for each in forms if each.follows))
    yield f"## {forms[0].name}"
    yield f"Stage: {stages}. Follows {systems}." if systems else f"Stage: {stages}."
    for form in forms:
        yield text(form.action)
        yield "\n".join(conditions(form, explained))


def page() -> str:
    parts, explained = [INTRODUCTION], set()
    for name in dict.fromkeys(each.name for each in sorted(DEFAULT_RULES, key=lambda each: each.stage)):
        parts += section(DEFAULT_RULES.only(name), explained)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
