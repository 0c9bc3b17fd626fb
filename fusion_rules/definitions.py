"""Rules as data: a pattern, guards that can refuse with a sentence, and a replacement in plain JAX."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusion_rules.patterns import Pattern
from jaxops import arguments


class Stage(enum.IntEnum):
    """The pass sweeps the program once per stage. Within a stage, earlier rules have priority."""

    SIMPLIFY = 10
    QUANTIZE = 20
    KERNELS = 25
    FUSE = 30
    LAYOUT = 40


@dataclass(frozen=True)
class Guard:
    """`check` takes captures by name, and returns None or the reason to refuse."""

    name: str
    check: Callable[..., str | None]


def guard(check: Callable[..., str | None]) -> Guard:
    """Makes a guard, named after the function. Its captures have a `shape`, a `dtype` and a `constant`."""
    return Guard(check.__name__.replace("_", "-"), check)


@dataclass(frozen=True)
class Rule:
    """Made by the `rule` decorator, which explains the fields. Several rules may share a name."""

    name: str
    pattern: Pattern = field(repr=False)
    guards: tuple[Guard, ...] = field(repr=False)
    action: Callable[..., Any] = field(repr=False)
    describe: Callable[..., str] = field(repr=False)
    stage: Stage = field(default=Stage.SIMPLIFY, repr=False)
    keeps_derivatives: bool | Callable[..., bool] = field(default=False, repr=False)
    duplicates: bool = field(default=False, repr=False)
    # Whether `action` only annotates nodes, instead of computing a replacement for them.
    annotates: bool = field(default=False, repr=False)


def rule(
    name: str,
    pattern: Pattern,
    *,
    requires: Sequence[Guard] = (),
    describe: Callable[..., str] | None = None,
    stage: Stage = Stage.SIMPLIFY,
    keeps_derivatives: bool | Callable[..., bool] = False,
    duplicates: bool = False,
) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a rule from its replacement: a JAX function that takes captures by name. Nothing is registered.

    >>> @rule("cancel-exp", op("log", op("exp", "x")))
    ... def cancel_exp(x):
    ...     return x

    Args:
      name: what reports call the rule.
      pattern: where it is considered.
      requires: guards, of which the first to return a sentence refuses.
      describe: gives the report's sentence from the captures. The default is the replacement's docstring.
      stage: the sweep that it runs in.
      keeps_derivatives: whether the replacement has the derivatives of what it replaces. If not, `optimize`
        takes derivatives from the program without this rule.
      duplicates: whether to apply even though an intermediate is read elsewhere, and is thus still computed.
    """
    if not isinstance(name, str) or not isinstance(pattern, Pattern):
        raise TypeError(f"rule takes a name and a pattern, got {name!r} and {pattern!r}; make one with op()")
    for each in requires:
        if not isinstance(each, Guard):
            raise TypeError(f"requires holds {each!r}, which is not a guard; decorate it with @guard")

    def make(replacement: Callable[..., Any]) -> Rule:
        summary = (inspect.getdoc(replacement) or f"replaced by {replacement.__name__}").splitlines()[0]
        sentence = describe or (lambda: summary)
        return Rule(
            name, pattern, tuple(requires), replacement, sentence, stage, keeps_derivatives, duplicates
        )

    return make


class RuleSet(tuple[Rule, ...]):
    """A tuple of rules in order of priority."""

    def __new__(cls, rules: Iterable[Rule]) -> RuleSet:
        listed = tuple(rules) if isinstance(rules, Iterable) else None
        if listed is None or not all(isinstance(each, Rule) for each in listed):
            raise TypeError(
                f"rules={rules!r} must be a sequence of rules; pass DEFAULT_RULES.without(name), "
                "DEFAULT_RULES.only(name) or [*DEFAULT_RULES, your_rule]"
            )
        return super().__new__(cls, listed)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.name for each in self))

    def without(self, *names: str) -> RuleSet:
        dropped = self.only(*names).names
        return RuleSet(each for each in self if each.name not in dropped)

    def only(self, *names: str) -> RuleSet:
        chosen = [arguments.choice("name", name, self.names) for name in names]
        return RuleSet(each for each in self if each.name in chosen)

    def __add__(self, other: Any) -> RuleSet:
        return RuleSet((*self, *RuleSet(other)))


def wanted_captures(function: Callable[..., Any], captures: dict[str, Any]) -> dict[str, Any]:
    """The captures that `function` has parameters for."""
    try:
        return {name: captures[name] for name in _parameter_names(function)}
    except KeyError as error:
        raise TypeError(
            f"{function.__name__} takes {error}, but its pattern captures only {sorted(captures)}; "
            "name each parameter after a capture"
        ) from None


@functools.lru_cache(maxsize=1024)
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
