"""The built-in rules, one file per family."""

from fusion_rules.rewriting.rules import RuleSet
from fusion_rules.rules import (
    choose_kernel,
    choose_layout,
    folding,
    fusion,
    image_resize,
    loads,
    padding,
    reorders,
    resize_input,
    upstream,
    winograd,
)
from fusion_rules.rules.quantized import integer_layers, keep_nan, move_dequantize, requantization

DEFAULT_RULES = RuleSet(
    rule
    for family in (
        image_resize,
        reorders,
        padding,
        folding,
        move_dequantize,
        integer_layers,
        keep_nan,
        requantization,
        resize_input,
        fusion,
        loads,
        choose_layout,
        winograd,
        choose_kernel,
    )
    for rule in family.RULES
)
"""The built-in rules, as a `RuleSet` in order of priority."""
NETWORK_FLAGS = (upstream.FSV32_NETWORK,)
