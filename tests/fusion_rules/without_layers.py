"""The helpers of `checks`, with convolutions, matmuls and pools left to XLA as they are on every device."""

import functools

import fusion_rules
from tests.fusion_rules import checks

RULES = fusion_rules.DEFAULT_RULES.without("choose-layout")

check, equations, explain, optimize, primitives = (
    functools.partial(function, rules=RULES)
    for function in (
        checks.check,
        checks.equations,
        fusion_rules.explain,
        fusion_rules.optimize,
        checks.primitives,
    )
)
