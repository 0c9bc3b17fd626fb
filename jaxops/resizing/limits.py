"""How large a resize may be. The checks use lengths alone, so a refusal allocates nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from jaxops.core.arguments import Length

if TYPE_CHECKING:
    from jaxops.resizing.resampling import Pass, Resampling

MAX_LENGTH = 2**26
MAX_ELEMENTS = 2**36
MAX_INPUT_ELEMENTS = 2**40


def check_passes(passes: Sequence[Pass]) -> None:
    """What can be checked without the data. It runs before anything can ask for a table."""
    for each in passes:
        before, after = each.sampling.input_length, each.sampling.output_length
        if max(_known([before]), _known([after])) > MAX_LENGTH:
            raise ValueError(
                f"the size takes axis {each.axis} from length {before} to {after}, past the limit of "
                f"{MAX_LENGTH:,} for a resized axis; resize the data in pieces"
            )
    _check_result(
        "the size gives the resized axes the lengths", [each.sampling.output_length for each in passes]
    )


def check_limits(input_shape: tuple[Length, ...], resampling: Resampling) -> None:
    if _known(input_shape) > MAX_INPUT_ELEMENTS:
        raise ValueError(
            f"the input has shape {input_shape}, past the limit of {MAX_INPUT_ELEMENTS:,} elements; "
            "resize it in pieces"
        )
    _check_result("the size gives a result of shape", resampling.output_shape(input_shape))
    if resampling.is_ordered:  # Other resizes shrink first.
        shape = list(input_shape)
        for each in resampling.passes:
            shape[each.axis] = each.sampling.output_length
            _check_result(f"this convention resizes axis {each.axis} first, which gives the shape", shape)


def _check_result(cause: str, shape: Sequence[Length]) -> None:
    if _known(shape) > MAX_ELEMENTS:
        raise ValueError(
            f"{cause} {tuple(shape)}, past the limit of {MAX_ELEMENTS:,} elements; "
            "ask for a smaller size, or resize the batch in pieces"
        )


def _known(lengths: Sequence[Length]) -> int:
    """The product of those that are not symbolic."""
    return math.prod(length for length in lengths if isinstance(length, int))


def require_short(cause: str, length: float) -> None:
    """For a length that could overflow some arithmetic before it reaches `check_passes`."""
    if not length <= MAX_LENGTH:
        raise ValueError(
            f"{cause} gives length {Decimal(length):.10g}, past the limit of {MAX_LENGTH:,} "
            "for a resized axis; ask for less, or resize the data in pieces"
        )
