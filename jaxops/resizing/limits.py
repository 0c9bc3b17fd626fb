"""How large a resize may be. The checks use lengths alone, so a refusal allocates nothing."""

import math

from jaxops.arguments import Length
from jaxops.resizing.resampling import Resampling

MAX_LENGTH = 2**26
MAX_ELEMENTS = 2**36


def check_limits(input_shape: tuple[Length, ...], resampling: Resampling) -> None:
    shape = resampling.output_shape(input_shape)
    for each in resampling.passes:
        before, after = input_shape[each.axis], shape[each.axis]
        if any(isinstance(length, int) and length > MAX_LENGTH for length in (before, after)):
            raise ValueError(
                f"the size takes axis {each.axis} from length {before} to {after}, past the limit of "
                f"{MAX_LENGTH:,} for a resized axis; resize the data in pieces"
            )
    if math.prod(length for length in shape if isinstance(length, int)) > MAX_ELEMENTS:
        raise ValueError(
            f"the size gives a result of shape {shape}, past the limit of {MAX_ELEMENTS:,} elements; "
            "ask for a smaller size, or resize the batch in pieces"
        )
