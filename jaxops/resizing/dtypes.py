"""Which dtypes a resize accepts, and what it sums them in."""

import numpy as np

from jaxops.core.casting import is_float, is_integer
from jaxops.resizing.resampling import accumulator_for


def checked_accumulator(input_dtype: np.dtype, dtype: np.dtype, *, copies: bool) -> np.dtype | None:
    """The accumulator of a `Resampling` from `input_dtype` to `dtype`, which either copies or filters."""
    for name, each in (("the input", input_dtype), ("the result", dtype)):
        if not (is_float(each) or is_integer(each) or each == np.bool_):
            raise TypeError(
                f"{name} has dtype {each}, but resizing takes floats, integers and booleans; "
                "resize the real and imaginary parts of complex data separately"
            )
    if copies:
        return None
    if dtype == np.bool_:
        raise TypeError(
            "filtering cannot give dtype bool; use mode 'nearest', or cast the data to a float dtype"
        )
    if is_integer(dtype) and is_integer(input_dtype) and input_dtype.itemsize > 4:
        raise TypeError(
            f"no sum is wide enough to filter dtype {input_dtype} exactly; "
            "use mode 'nearest', or a float dtype"
        )
    return accumulator_for(input_dtype, dtype)
