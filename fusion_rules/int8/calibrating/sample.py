"""Keeps some of the calibration batches in bounded memory: a fair sample, and those unlike all others."""

from typing import Any, NamedTuple

import jax
import numpy as np

_MAX_EXAMPLES, _MAX_BYTES = 128, 2**27
# Rare batches stay whatever their size, and so does one other.
_MIN_RARE, _MAX_RARE = 2, 4


class Batch(NamedTuple):
    arguments: tuple[Any, ...]
    size: int
    results: list[np.ndarray]  # of the float function
    reach: np.ndarray  # (tensors, 2): how far below and above 0 each of the watched tensors goes

    @property
    def nbytes(self) -> int:
        return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves((self.arguments, self.results)))


class Sample:
    """`batches` are in random order."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._kept: list[tuple[float, Batch]] = []

    @property
    def batches(self) -> list[Batch]:
        return [batch for _, batch in self._kept]

    def add(self, batch: Batch) -> None:
        self._kept.append((self._rng.random(), batch))
        self._kept.sort(key=lambda each: each[0])
        rare = int(np.clip(_MAX_EXAMPLES // batch.size, _MIN_RARE, _MAX_RARE))
        while len(self._kept) > rare + 1 and self._is_too_large():
            ordinary = np.argsort(self._rarity(), kind="stable")[:-rare]
            del self._kept[ordinary.max()]

    def _is_too_large(self) -> bool:
        examples, size = np.sum([(batch.size, batch.nbytes) for batch in self.batches], axis=0)
        return bool(examples > _MAX_EXAMPLES or size > _MAX_BYTES)

    def _rarity(self) -> np.ndarray:
        """For each batch, the largest share of a tensor's span that no other batch reaches."""
        reach = np.stack([batch.reach for batch in self.batches]).astype(float)
        second, first = np.sort(reach, axis=0)[-2:]
        spans = first.sum(axis=1, keepdims=True)
        shares = (reach - second) / np.where(spans > 0, spans, np.inf)
        return shares.max(axis=(1, 2), initial=0)
