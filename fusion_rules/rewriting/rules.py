"""Rules as data: a pattern, guards that can refuse with a sentence, and a replacement in plain JAX."""

from __future__ import annotations

import enum
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusion_rules.rewriting.patterns import Pattern, wanted_captures
from jaxops.core import arguments


class Stage(enum.IntEnum):
    """The pass sweeps the program once per stage, in this order. Within one, earlier rules have priority.

    Attributes:
      SIMPLIFY: replaces and merges ops. A rule of yours runs here by default.
      QUANTIZE: moves casts and dequantizations, so that ops read narrow data.
      KERNELS: picks the convolutions, matmuls and pools that get kernels.
      FOLD: folds scales into the weights of the others.
      FUSE: groups elementwise ops with their producers. A grouped op can no longer be replaced.
      LOADS: gives kernels the ops that they can apply as they load an input.
      LAYOUT: gives each region its layout.
      PASSES: decides which of the remaining elementwise ops and reorders repay a pass over memory.
    """

    SIMPLIFY = 10
    QUANTIZE = 20
    KERNELS = 25
    FOLD = 27
    FUSE = 30
    LOADS = 35
    LAYOUT = 40
    PASSES = 45


@dataclass(frozen=True)
class Guard:
    """A condition of a rule. Make one with `guard`.

    Attributes:
      name: what `Decision.guard` calls it.
      check: takes captures by name, and returns None or the reason to refuse.
    """

    name: str
    check: Callable[..., str | None]


def guard(check: Callable[..., str | None]) -> Guard:
    """Makes a `Guard`, named after the function with hyphens for underscores.

    >>> @guard
    ... def is_float32(x):
    ...     return None if x.dtype == "float32" else f"x is {x.dtype}"

    Args:
      check: takes the captures that it needs by name, each array as a `Value`. It returns None to accept,
        or a sentence to refuse.
    """
    if not callable(check) or not hasattr(check, "__name__"):
        raise TypeError(f"guard takes a named function, got {check!r}; write @guard, without arguments")
    return Guard(check.__name__.replace("_", "-"), check)


@dataclass(frozen=True)
class Rule:
    """One rewrite. Make one with `rule`, which describes the other fields.

    Attributes:
      name: what reports and `RuleSet` call it. Several rules may share a name.
      guards: those given as `requires`.
      action: the replacement.
      annotates: whether `action` only marks the matched nodes, as the built-in fusion rules do.
      follow_up: a rule to apply, with no guards, to each matched op whose result is still read afterwards.
    """

    name: str
    pattern: Pattern = field(repr=False)
    guards: tuple[Guard, ...] = field(repr=False)
    action: Callable[..., Any] = field(repr=False)
    describe: Callable[..., str] = field(repr=False)
    stage: Stage = field(default=Stage.SIMPLIFY, repr=False)
    keeps_derivatives: bool | Callable[..., bool] = field(default=False, repr=False)
    duplicates: bool = field(default=False, repr=False)
    follows: str = field(default="", repr=False)
    annotates: bool = field(default=False, repr=False)
    follow_up: Rule | None = field(default=None, repr=False)

    @functools.cached_property
    def _signature(self) -> Callable[..., inspect.Signature]:
        """Cached on the rule, so that its functions go when it does."""
        return functools.cache(inspect.signature)


def arguments_of(rule: Rule, function: Callable[..., Any], captures: Mapping[str, Any]) -> dict[str, Any]:
    """The captures that `function`, which is one of the rule's, has parameters for."""
    return wanted_captures(rule._signature(function), captures, f"a function of the rule {rule.name!r}")


def rule(
    name: str,
    pattern: Pattern,
    *,
    requires: Guard | Iterable[Guard] = (),
    describe: Callable[..., str] | None = None,
    stage: Stage = Stage.SIMPLIFY,
    keeps_derivatives: bool | Callable[..., bool] = False,
    duplicates: bool = False,
    follows: str = "",
) -> Callable[[Callable[..., Any]], Rule]:
    """A decorator that makes a `Rule` from its replacement. Nothing is registered: pass it to `optimize`.

    The replacement is a JAX function that takes the captures it needs by name, and returns what the last
    matched op did, with the same shape and dtype. If it raises or has another type, the rule is refused.

    >>> @rule("cancel-exp", op("log", op("exp", "x")))
    ... def cancel_exp(x):
    ...     return x
    >>> fast = optimize(fn, rules=[cancel_exp, *DEFAULT_RULES])

    Args:
      name: what reports call the rule.
      pattern: where it is considered, from `op` or `pattern`.
      requires: guards, of which the first to return a sentence refuses.
      describe: gives the report's sentence from the captures. The default is the replacement's docstring.
      stage: the sweep that it runs in.
      keeps_derivatives: whether the replacement has the derivatives of what it replaces, or a function of the
        captures that says so. If not, `optimize` takes derivatives from the program without this rule.
      duplicates: whether to apply even though an intermediate is read elsewhere, and is thus still computed.
      follows: the system that the rule is taken from, for a reference to name.
    """
    if not isinstance(name, str) or not isinstance(pattern, Pattern):
        raise TypeError(f"rule takes a name and a pattern, got {name!r} and {pattern!r}; make one with op()")
    guards = tuple(requires) if isinstance(requires, Iterable) else (requires,)
    for each in guards:
        if not isinstance(each, Guard):
            raise TypeError(f"requires holds {each!r}, which is not a guard; decorate it with @guard")
    if not isinstance(stage, Stage):
        raise TypeError(f"stage={stage!r} is not a Stage; pass one such as Stage.SIMPLIFY")
    if describe is not None and not callable(describe):
        raise TypeError(f"describe={describe!r} must be a function; put a fixed sentence in the docstring")

    def make(replacement: Callable[..., Any]) -> Rule:
        summary = (inspect.getdoc(replacement) or f"replaced by {replacement.__name__}").splitlines()[0]
        says = describe or (lambda: summary)
        return Rule(name, pattern, guards, replacement, says, stage, keeps_derivatives, duplicates, follows)

    return make


def annotation(name: str, pattern: Pattern, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    """As `rule`, for a function that only marks the matched nodes. It gets arrays as `Value`s."""
    make = rule(name, pattern, **options)
    return lambda mark: replace(make(mark), annotates=True)


class RuleSet(tuple[Rule, ...]):
    """A tuple of rules in order of priority, such as `DEFAULT_RULES`. `+` joins it with any list of rules."""

    def __new__(cls, rules: Iterable[Rule]) -> RuleSet:
        remedy = "pass DEFAULT_RULES.without(name), DEFAULT_RULES.only(name) or [your_rule, *DEFAULT_RULES]"
        if not isinstance(rules, Iterable) or isinstance(rules, str):
            raise TypeError(f"rules={rules!r} must be a sequence of rules; {remedy}")
        listed = tuple(rules)
        for each in listed:
            if not isinstance(each, Rule):
                advice = "decorate it with @rule(name, pattern)" if callable(each) else remedy
                raise TypeError(f"rules holds {reprlib.repr(each)}, which is not a rule; {advice}")
        return super().__new__(cls, listed)

    @property
    def names(self) -> tuple[str, ...]:
        """The rules' names, each once."""
        return tuple(dict.fromkeys(each.name for each in self))

    def without(self, *names: str) -> RuleSet:
        """All rules but those with these names. An unknown name is an error."""
        dropped = self.only(*names).names
        return RuleSet(each for each in self if each.name not in dropped)

    def only(self, *names: str) -> RuleSet:
        """The rules with these names, in their present order. An unknown name is an error."""
        chosen = [arguments.choice("name", name, self.names) for name in names]
        return RuleSet(each for each in self if each.name in chosen)

    def __add__(self, other: Any) -> RuleSet:
        return RuleSet((*self, *RuleSet(other)))

    def __radd__(self, other: Any) -> RuleSet:
        return RuleSet(other) + self
