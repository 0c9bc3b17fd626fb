"""`to_int8`."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fusion_rules.int8.calibrating.choice import calibrate
from fusion_rules.int8.optimization import Int8Optimization
from fusion_rules.int8.stored import Calibration
from fusion_rules.optimizing import tracing
from fusion_rules.optimizing.transform import Optimization, as_function, optimization_of
from fusion_rules.rules import DEFAULT_RULES

DEFAULT_MAX_ERROR = 0.15


def to_int8(
    fn: Callable[..., Any],
    batches: Iterable[Any] | None = None,
    *,
    max_error: float | None = None,
    calibration: Mapping[str, Any] | None = None,
) -> Any:
    """`fn` with its convolutions and matmuls in 8 bits, except those that this would ruin.

    >>> fast = to_int8(functools.partial(model.apply, params), batches)
    >>> np.savez("calibration.npz", **fast.calibration)
    >>> again = to_int8(functools.partial(model.apply, params), calibration=np.load("calibration.npz"))

    Args:
      fn: a function that `jax.jit` could trace, which closes over its weights.
      batches: any iterable of typical batches, without labels, read once. About 100 examples are enough.
        A tuple is unpacked into arguments.
      max_error: layers stay in float until the error of every result, relative to how it varies across
        examples, is within this. The default is 0.15.
      calibration: an earlier result's, instead of `batches`.

    Returns:
      An optimized and jitted function with the arguments and results of `fn`, for any batch size.
      Its attribute `calibration` is a flat dict of NumPy arrays. Off a CPU it stays in float.
    """
    settings = optimization_of(fn) or Optimization(fn, DEFAULT_RULES)
    if (batches is None) == (calibration is None):
        raise TypeError("to_int8 takes either batches, such as [x] for one batch, or a stored calibration=")
    if max_error is not None and batches is None:
        raise TypeError("max_error has no effect on a stored calibration; pass batches, or leave it out")
    if max_error is not None and not (isinstance(max_error, numbers.Real) and max_error >= 0):
        raise ValueError(f"max_error={max_error!r} is invalid; pass a relative error from 0 up, such as 0.05")
    if batches is None:
        measured = Calibration.from_pytree(calibration)
    else:
        limit = DEFAULT_MAX_ERROR if max_error is None else max_error
        measured = calibrate(settings.fn, settings.rules, batches, limit)
    if not len(measured.geometry):
        warnings.warn(
            "to_int8 found no convolution or matmul with closed-over weights outside loops, so fn stays in "
            "float; bind the weights first, as in functools.partial(fn, weights)",
            stacklevel=2,
        )
    optimization = Int8Optimization(
        settings.fn, settings.rules, settings.network_flags, settings.layout, calibration=measured
    )
    result = as_function(optimization, tracing.jit_arrays(optimization))
    vars(result)["calibration"] = measured.as_pytree()
    return result
