"""A pass that fuses, folds and quantizes the ops of any JAX function, and says what it did."""

import jaxops  # noqa: F401 (it checks that nothing hides layouts)
from fusion_rules.graph.graph import Node, Value
from fusion_rules.int8.transform import to_int8
from fusion_rules.optimizing.explanation import explain
from fusion_rules.optimizing.transform import optimize
from fusion_rules.report.report import Decision, LayerPrecision, Report
from fusion_rules.rewriting.patterns import (
    Match,
    Pattern,
    constant,
    either,
    maybe,
    op,
    pattern,
    recognised,
    reduced,
    through_views,
)
from fusion_rules.rewriting.rules import Guard, Rule, RuleSet, Stage, guard, rule
from fusion_rules.rules import DEFAULT_RULES

__all__ = [
    "DEFAULT_RULES",
    "Decision",
    "Guard",
    "LayerPrecision",
    "Match",
    "Node",
    "Pattern",
    "Report",
    "Rule",
    "RuleSet",
    "Stage",
    "Value",
    "constant",
    "either",
    "explain",
    "guard",
    "maybe",
    "op",
    "optimize",
    "pattern",
    "recognised",
    "reduced",
    "rule",
    "through_views",
    "to_int8",
]
