"""Collects a tensor's statistics in constant memory, and offers ranges for its 256 levels to span."""

import math

import jax
import numpy as np

_SAMPLES = 1 << 15  # per batch
_KEPT_BITS = 15  # of a float32: its sign, its exponent, and 64 bins between powers of two
_LEVELS = 256
_LEAST_SPAN = 1e-32  # whose steps are still normal numbers


def spread_samples(x: jax.Array) -> jax.Array:
    step = max(x.size // _SAMPLES, 1)
    while math.gcd(step, x.size) > 1:  # so that every channel and position gets its turn
        step += 1
    return x.reshape(-1)[::step]


class Statistics:
    """A histogram whose bins are the leading bits of a float, so that it needs no range in advance."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << _KEPT_BITS, np.float32)
        self._low = self._high = 0.0

    def add(self, samples: np.ndarray, extremes: np.ndarray, size: int) -> None:
        self._counts += size / len(samples) * _histogram(samples)
        self._counts += _histogram(extremes)  # which the samples would nearly always miss
        self._low, self._high = min(self._low, float(extremes.min())), max(self._high, float(extremes.max()))

    def full_range(self) -> tuple[float, float]:
        return (self._low, self._high) if self._high - self._low > _LEAST_SPAN else (0.0, 1.0)

    def narrow_range(self) -> tuple[float, float]:
        """With the least squared error. It clips what is rare, whether or not that matters."""
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        middles = ((2 * bins + 1) << (31 - _KEPT_BITS)).view(np.float32).astype(float)
        counts, ends = self._counts[bins].astype(float), self.full_range()

        def error(low: float, high: float) -> float:
            clipping = (middles - middles.clip(low, high)) ** 2
            return counts @ (clipping + ((high - low) / (_LEVELS - 1)) ** 2 / 12)

        lows, highs = np.outer(ends, 2 ** -np.linspace(0, 3, 25))
        low, high = ends
        for _ in range(2):
            high = highs[np.argmin([error(low, each) for each in highs])]
            low = lows[np.argmin([error(each, high) for each in lows])]
        return low, high


def _histogram(values: np.ndarray) -> np.ndarray:
    """Zeros are left out, as every range holds them."""
    bins = np.ascontiguousarray(values[values != 0], np.float32).view(np.uint32) >> (32 - _KEPT_BITS)
    return np.bincount(bins, minlength=1 << _KEPT_BITS)


def grid(low: float, high: float) -> tuple[float, int]:
    """The scale and zero point of uint8 for a range that holds 0."""
    scale = (float(high) - float(low)) / (_LEVELS - 1)
    return float(np.float32(scale)), round(-float(low) / scale)
