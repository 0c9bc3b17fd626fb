"""Loops that sum. A running float sum loses more digits the longer it gets, so long ones are split."""

from collections.abc import Callable, Sequence

from jaxops.codegen.conversions import convert
from jaxops.codegen.function import Index
from jaxops.codegen.values import F32, F64, Value, minimum
from jaxops.core.counts import ceil_div

_MAX_RUN = 512
_MAX_FLOAT32_RUNS = 16

AddTerm = Callable[[Index, list[Value]], list[Value]]


def sum_in_loop(count: int, zeros: Sequence[Value], add_term: AddTerm) -> list[Value]:
    """`sums = add_term(n, sums)` for each n below `count`, from `zeros`."""
    if count <= _MAX_RUN or zeros[0].dtype != F32:
        return in_loop(count, zeros, add_term)
    code, runs = zeros[0].code, ceil_div(count, _MAX_RUN)
    length, wide = (ceil_div(count, runs), F32) if runs <= _MAX_FLOAT32_RUNS else (_MAX_RUN // 2, F64)
    totals = [code.variable(convert(zero, wide)) for zero in zeros]
    for first in code.range(0, count, length):
        sums = in_loop(minimum(first + length, count), zeros, add_term, first)
        for total, part in zip(totals, sums, strict=True):
            total.value += convert(part, wide)
    return [convert(total.value, F32) for total in totals]


def in_loop(stop: Index, starts: Sequence[Value], add_term: AddTerm, first: Index = 0) -> list[Value]:
    """The same in one run, as for a maximum."""
    code = starts[0].code
    variables = [code.variable(start) for start in starts]
    for term in code.range(first, stop):
        sums = add_term(term, [variable.value for variable in variables])
        for variable, total in zip(variables, sums, strict=True):
            variable.value = total
    return [variable.value for variable in variables]


def zero_for(terms: int) -> float:
    """What a sum starts from. As in XLA, a lone product keeps its sign, and a longer sum of zeros is +0."""
    return -0.0 if terms == 1 else 0.0
