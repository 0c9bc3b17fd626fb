"""The meaning of a resampling, in plain JAX. It runs wherever no kernel applies."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import is_float, saturating_cast
from jaxops.resizing.resampling import Resampling, Rounding, TabledPass
from jaxops.resizing.taps import TableArray, TapTable

_UNROLLED_TAPS = 24
_TERMS_PER_STEP = 2**13  # fewer would not pay for a step of XLA's loop
_MAX_TAPS_PER_STEP = 256  # they are summed without compensation


def resample(x: jax.Array, resampling: Resampling) -> jax.Array:
    """Needs 64-bit types enabled if the accumulator is float64 or a length is symbolic."""
    shape = resampling.output_shape(x.shape)
    if 0 in shape or 0 in x.shape:
        return jnp.zeros_like(x, resampling.dtype, shape)
    passes, pads = resampling.tabled_passes()
    if not resampling.is_ordered and not any(each.table.is_traced for each in passes):
        passes.sort(key=_cheapest_first)
    if resampling.zero_point or resampling.gain != 1:
        x = (x.astype(resampling.accumulator) - resampling.zero_point) * resampling.gain
    for index, (axis, table, rounding) in enumerate(passes + pads):
        if resampling.accumulator is None:
            x = _pick(x, axis, table)
            continue
        if index:
            # XLA would otherwise redo the earlier pass for every tap of this one.
            x = jax.lax.optimization_barrier(x)
        apply = _filter_transposed if resampling.transposed and table.is_traced else _filter
        x = apply(x, axis, table, resampling.accumulator)
        if rounding:
            x = round_sums(x, rounding)
    if passes and resampling.accumulator is not None and is_float(resampling.dtype):
        x = jnp.where(x == 0, 0, x)  # Sums start from +0, but XLA would drop that term.
    return saturating_cast(x, resampling.dtype)


def round_sums(sums: jax.Array, rounding: Rounding) -> jax.Array:
    if is_float(sums.dtype):
        sums = jax.lax.round(sums * 2.0**-rounding.shift, jax.lax.RoundingMethod.AWAY_FROM_ZERO)
    elif rounding.shift:
        sums = (sums + (1 << rounding.shift - 1)) >> rounding.shift
    if rounding.saturate_to is None:
        return sums
    limits = jnp.iinfo(rounding.saturate_to)
    return jnp.clip(sums, np.asarray(limits.min, sums.dtype), np.asarray(limits.max, sums.dtype))


def _cheapest_first(each: TabledPass) -> tuple[bool, int]:
    """Gathers cost most along inner axes, so those passes go where the array is smallest."""
    grows = each.table.output_length > each.table.input_length
    return grows, -each.axis if grows else each.axis


def _take(x: jax.Array, indices: TableArray, axis: int) -> jax.Array:
    return jnp.take(x, indices.astype(np.int32), axis=axis, mode="clip")


def _along(axis: int, rank: int, values: TableArray) -> TableArray:
    return jax.lax.expand_dims(values, range(1, rank - axis))


def _pick(x: jax.Array, axis: int, table: TapTable) -> jax.Array:
    picked, present = _take(x, table.first, axis), table.weights[:, 0] != 0
    if not table.is_traced and present.all():
        return picked
    return jnp.where(_along(axis, x.ndim, present), picked, np.zeros((), x.dtype))


def _tap(x: jax.Array, axis: int, indices: TableArray, weights: TableArray) -> jax.Array:
    term = _take(x, indices, axis).astype(weights.dtype) * _along(axis, x.ndim, weights)
    if not is_float(x.dtype) or (isinstance(weights, np.ndarray) and weights.all()):
        return term
    return jnp.where(_along(axis, x.ndim, weights != 0), term, 0)


def _sum_taps(term: Callable[[TableArray], jax.Array], taps: TableArray) -> jax.Array:
    """Sums in a loop. The compensation keeps thousands of float32 terms as accurate as a few."""

    def add(tap: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total, lost = state
        addend = term(tap) + lost
        result = total + addend
        return result, jnp.where(jnp.isfinite(result), addend - (result - total), 0)

    start = term(0)
    return jax.lax.fori_loop(1, taps, add, (start, jnp.zeros_like(start)))[0]


def _filter(x: jax.Array, axis: int, table: TapTable, accumulator: np.dtype) -> jax.Array:
    weights = table.weights.astype(accumulator).T
    if isinstance(table.taps, int) and table.taps <= _UNROLLED_TAPS:
        terms = [_tap(x, axis, table.first + tap, weights[tap]) for tap in range(table.taps)]
        return sum(terms[1:], terms[0])
    shape = (*x.shape[:axis], table.output_length, *x.shape[axis + 1 :])
    is_known = not table.is_traced and isinstance(size := math.prod(shape), int)
    if is_known and (count := min(_TERMS_PER_STEP // size, _MAX_TAPS_PER_STEP, table.taps)) > 1:
        return _filter_in_steps(x, axis, table.first, weights, count)
    first, weights = jnp.asarray(table.first), jnp.asarray(weights)
    return _sum_taps(lambda tap: _tap(x, axis, first + tap, weights[tap]), table.taps)


def _filter_in_steps(
    x: jax.Array, axis: int, first: np.ndarray, weights: np.ndarray, count: int
) -> jax.Array:
    """For a few long sums, of which each step takes `count` taps."""
    indices = (np.arange(count)[:, None] + first).ravel()
    steps = jnp.asarray(np.pad(weights, ((0, -len(weights) % count), (0, 0))).reshape(-1, indices.size))

    def term(step: TableArray) -> jax.Array:
        terms = _tap(x, axis, indices + step * count, steps[step])
        return terms.reshape(*x.shape[:axis], count, len(first), *x.shape[axis + 1 :]).sum(axis, terms.dtype)

    return _sum_taps(term, len(steps))


def _filter_transposed(x: jax.Array, axis: int, table: TapTable, accumulator: np.dtype) -> jax.Array:
    """Applies the transpose of a table that exists only at run time, and whose windows move forward."""
    inputs = jnp.arange(table.input_length)
    start = _count_at_most(table.first + table.taps, inputs)
    stop = _count_at_most(table.first, inputs)

    def term(tap: TableArray) -> jax.Array:
        outputs = jnp.minimum(start + tap, table.output_length - 1)
        weights = table.weights[outputs, inputs - table.first[outputs]]
        return _tap(x, axis, outputs, jnp.where(start + tap < stop, weights, 0).astype(accumulator))

    return _sum_taps(term, jnp.max(stop - start))


def _count_at_most(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """A binary search, since jnp.searchsorted refuses symbolic lengths."""

    def set_next_bit(step: jax.Array, count: jax.Array) -> jax.Array:
        more = count + (1 << 30 - step)
        fits = (more <= ascending.size) & (_take(ascending, more - 1, 0) <= limits)
        return jnp.where(fits, more, count)

    return jax.lax.fori_loop(0, 31, set_next_bit, jnp.zeros_like(limits))
