"""Loops that sum. A running float sum loses more digits the longer it gets, so long ones are split."""

from collections.abc import Sequence

from jaxops.codegen.conversions import convert
from jaxops.codegen.function import Update
from jaxops.codegen.values import F32, F64, Value, minimum
from jaxops.core.counts import ceil_div

_MAX_RUN = 512
_MAX_FLOAT32_RUNS = 16


def sum_in_loop(count: int, zeros: Sequence[Value], add_term: Update) -> list[Value]:
    """`sums = add_term(n, sums)` for each n below `count`, from `zeros`."""
    code, runs = zeros[0].code, ceil_div(count, _MAX_RUN)
    if count <= _MAX_RUN or zeros[0].dtype != F32:
        return code.carry(0, count, zeros, add_term)
    length, wide = (ceil_div(count, runs), F32) if runs <= _MAX_FLOAT32_RUNS else (_MAX_RUN // 2, F64)
    totals = [code.variable(convert(zero, wide)) for zero in zeros]
    for first in code.range(0, count, length):
        sums = code.carry(first, minimum(first + length, count), zeros, add_term)
        for total, part in zip(totals, sums, strict=True):
            total.value += convert(part, wide)
    return [convert(total.value, F32) for total in totals]


def zero_for(terms: int) -> float:
    """What a sum starts from. As in XLA, a lone product keeps its sign, and a longer sum of zeros is +0."""
    return -0.0 if terms == 1 else 0.0
