"""Applies rules to a graph. The refusals that are common to all rules are made here."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusion_rules.graph.bodies import inside
from fusion_rules.graph.graph import Graph, Node
from fusion_rules.graph.reading import splice
from fusion_rules.graph.sources import mention
from fusion_rules.graph.views import Operand
from fusion_rules.rewriting.patterns import Match
from fusion_rules.rewriting.replacing import trace_over
from fusion_rules.rewriting.rules import Guard, Rule, arguments_of
from layouts.jax_compat import placement, type_key

# A rule that matches its own replacement would otherwise never stop.
_REWRITES_PER_NODE = 64


class Refusal(NamedTuple):
    guard: str
    reason: str


class Record(NamedTuple):
    rule: str
    node: Node
    guard: str | None  # None if the rule applied
    reason: str


@dataclass
class Engine:
    """One run of the pass."""

    rules: Sequence[Rule]
    # If set, the reason to refuse rewrites whose own derivatives are not the original's.
    why_keep_derivatives: str | None = None
    records: list[Record] | None = None  # a list to fill, if anyone will read it
    changed_derivatives: bool = field(default=False, init=False)

    def run(self, graph: Graph) -> None:
        for stage in sorted({rule.stage for rule in self.rules}):
            self._sweep(graph, [rule for rule in self.rules if rule.stage == stage])

    def _sweep(self, graph: Graph, rules: list[Rule]) -> None:
        by_name: dict[str, list[Rule]] = {}
        budget = _REWRITES_PER_NODE * len(graph.nodes)
        for node in graph.sweep():
            for body in node.bodies:
                inside(node, functools.partial(self._sweep, body, rules))
            if not node.is_pure or not node.outputs or node.output.is_constant:
                continue
            if node.name not in by_name:
                by_name[node.name] = [r for r in rules if not r.pattern.names or node.name in r.pattern.names]
            applied = next((rule for rule in by_name[node.name] if self._try(rule, node)), None)
            budget -= applied is not None
            if applied and budget < 0:
                raise ValueError(
                    f"the rule {applied.name!r} keeps matching what the rules put in, near {mention(node)}; "
                    "add a guard that refuses its own replacement"
                )

    def _try(self, rule: Rule, node: Node) -> bool:
        """Applies the first match that nothing refuses, or else records why the first was refused."""
        first_refusal = None
        for match in rule.pattern.find(node):
            refusal = next(self._refusals(rule, match), None)
            if refusal is None:
                sentence = "" if self.records is None else _call(rule, rule.describe, match)
                refusal = _call(rule, rule.action, match) if rule.annotates else _replace(rule, match)
            if refusal is None:
                self.changed_derivatives |= not _keeps_derivatives(rule, match)
                self._record(Record(rule.name, match.nodes[-1], None, sentence))
                if rule.follow_up:
                    _follow_up(rule.follow_up, match)
                return True
            first_refusal = first_refusal or Record(rule.name, match.nodes[-1], *refusal)
        if first_refusal:
            self._record(first_refusal)
        return False

    def _record(self, record: Record) -> None:
        if self.records is not None:
            self.records.append(record)

    def _refusals(self, rule: Rule, match: Match) -> Iterator[Refusal]:
        for guard in rule.guards:
            if (reason := _why_refused(rule, guard, match)) is not None:
                yield Refusal(guard.name, reason)
        last = match.nodes[-1]
        if not rule.annotates and (fused := next((node for node in match.nodes if node.group), None)):
            yield Refusal("not-yet-fused", f"{mention(fused)} is already part of a fused group")
        for node in match.nodes[:-1]:
            if not node.is_pure:
                yield Refusal("no-effects", f"{mention(node)} has a side effect")
            if placement(node.eqn) != placement(last.eqn):
                yield Refusal("same-placement", f"{mention(node)} has other compute_on or XLA metadata")
            if not rule.duplicates and (reason := _why_still_needed(node, match.nodes)):
                yield Refusal("single-consumer", reason)
        if self.why_keep_derivatives and not _keeps_derivatives(rule, match):
            yield Refusal("keeps-derivatives", self.why_keep_derivatives)


def _follow_up(rule: Rule, applied: Match) -> None:
    for node in reversed(applied.nodes[:-1]):
        if node.replaced_by is None and (match := next(iter(rule.pattern.find(node)), None)):
            _replace(rule, match)


def _call(rule: Rule, function: Callable[..., Any], match: Match) -> Any:
    return function(**arguments_of(rule, function, match.captures))


def _why_refused(rule: Rule, guard: Guard, match: Match) -> str | None:
    try:
        reason = _call(rule, guard.check, match)
    except (TypeError, AttributeError) as error:
        error.add_note(f"The guard {guard.name!r} sees arrays as Values: use .shape, .dtype and .constant.")
        raise
    if reason is not None and not isinstance(reason, str):
        raise TypeError(f"the guard {guard.name!r} returned {reason!r}; return a sentence or None")
    return reason


def _keeps_derivatives(rule: Rule, match: Match) -> bool:
    keeps = rule.keeps_derivatives
    return _call(rule, keeps, match) if callable(keeps) else keeps


def _why_still_needed(node: Node, matched: Sequence[Node]) -> str | None:
    for value in node.outputs:
        if value.is_output:
            return f"the result of {mention(node)} is also an output"
        if other := next((user for user in value.users if user not in matched), None):
            return f"the result of {mention(node)} is also read by {mention(other)}"
    return None


def _replace(rule: Rule, match: Match) -> Refusal | None:
    old, captures = match.nodes[-1], arguments_of(rule, rule.action, match.captures)

    def replacement(captures: dict[str, Any]) -> Any:
        result = rule.action(**{name: _in_place(each) for name, each in captures.items()})
        if result is None:
            raise TypeError("it returned None; return the array that replaces the match")
        return result

    try:
        program, inputs = trace_over(old, replacement, captures)
    except Exception as error:  # The program is valid as it stands, so it must keep working.
        logging.getLogger(__name__).warning(
            "The rule %r failed on %s, which stays as it is.", rule.name, mention(old), exc_info=True
        )
        return Refusal("traces", f"the replacement raised {type(error).__name__}: {error}")
    before, after = [value.aval for value in old.outputs], list(program.out_avals)
    if list(map(type_key, before)) != list(map(type_key, after)):
        return Refusal("same-type", f"the replacement gives {after}, where the program has {before}")
    splice(old, program, inputs, match.nodes)
    return None


def _in_place(capture: Any) -> Any:
    if type(capture) is list:
        return list(map(_in_place, capture))
    return capture.array() if isinstance(capture, Operand) else capture
