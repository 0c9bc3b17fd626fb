"""Fits prices to timings, and measures their regret: how much slower their pick is than the best plan."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.optimize import minimize

from benchmarks.tuning.model import Model, Prices
from benchmarks.tuning.timings import PLANS, Timings

_FOLDS = 4
# Times are logarithms here, so these are ratios.
_TIE = 0.03  # smaller differences count as noise
_CONTENDER = 0.5  # a plan that is much further behind the best hardly needs a good prediction
# Parts of the loss, beside the regret and the errors within a problem.
_LEVEL_WEIGHT = 0.1  # whole times decide how many threads or launches a problem gets
_MOVE_WEIGHT = 3e-4  # keeps a price in place unless the timings speak against it


class Fit:
    """Its arrays have a row for each problem, and a column for each plan."""

    def __init__(self, model: Model, all_timings: Sequence[Timings]) -> None:
        self._model = model
        demands, microseconds, sources = [], [], []
        for source, (machine, _, records) in enumerate(all_timings):
            for case, plans, times in records:
                demands += _padded(model.demands(case.problem(), plans, machine))
                microseconds.append(_padded(times))
                sources.append(source)
        self.sources = np.array(sources)  # which timings each problem is from
        self._demands = jax.tree.map(_stacked, *demands)
        self._times = np.log(microseconds)
        self._regrets = self._times - self._times.min(axis=1, keepdims=True)

        # Each machine gets the clock that makes the present prices right on average.
        errors = np.asarray(self._predictions(self._demands, np.ones(len(model.prices)))) - self._times
        for source in range(len(all_timings)):
            self._times[self.sources == source] += errors[self.sources == source].mean()

    def prices(self) -> Prices:
        """Fitted to all problems, and rounded."""
        factors = self._factors(np.ones(len(self.sources), bool), without=None)
        return {name: float(f"{price:.3g}") for name, price in self._scaled(factors).items()}

    def present_regrets(self) -> np.ndarray:
        return self._regrets_at(np.ones(len(self._model.prices)))

    def held_out_regrets(self, without: str | None = None) -> np.ndarray:
        """Each problem's, at prices that were fitted to the other folds. `without` names a term to drop."""
        folds, regrets = np.arange(len(self.sources)) % _FOLDS, np.empty(len(self.sources))
        for fold in range(_FOLDS):
            regrets[folds == fold] = self._regrets_at(self._factors(folds != fold, without))[folds == fold]
        return regrets

    def _regrets_at(self, factors: jax.Array) -> np.ndarray:
        picks = np.argmin(self._predictions(self._demands, factors), axis=1)
        return self._regrets[np.arange(len(picks)), picks]

    def _scaled(self, factors: jax.Array) -> Prices:
        return {name: price * factors[n] for n, (name, price) in enumerate(self._model.prices.items())}

    @functools.partial(jax.jit, static_argnums=0)
    def _predictions(self, demands: Any, factors: jax.Array) -> jax.Array:
        return jnp.log(self._model.cycles(demands, self._scaled(factors)))

    def _factors(self, is_used: np.ndarray, without: str | None) -> jax.Array:
        """What to multiply the present prices by."""
        return self._solve(self._demands, is_used, np.array([name != without for name in self._model.prices]))

    @functools.partial(jax.jit, static_argnums=0)
    def _solve(self, demands: Any, is_used: jax.Array, is_kept: jax.Array) -> jax.Array:
        def loss(moves: jax.Array) -> jax.Array:
            losses = self._losses(self._predictions(demands, is_kept * jnp.exp(moves)))
            return losses.mean(where=is_used) + _MOVE_WEIGHT * (moves**2).sum()

        moves = minimize(loss, jnp.zeros(len(is_kept)), method="BFGS", options={"maxiter": 100}).x
        return is_kept * jnp.exp(moves)

    def _losses(self, predictions: jax.Array) -> jax.Array:
        """Regret is what matters, but alone it would fit the noise. The errors steady it."""
        regret = (jax.nn.softmax(-predictions / _TIE) * self._regrets).sum(axis=1)
        weights, errors = jax.nn.softmax(-self._regrets / _CONTENDER), predictions - self._times
        level = (weights * errors).sum(axis=1)
        spread = (weights * jnp.hypot(errors - level[:, None], _TIE)).sum(axis=1)
        return regret + spread + _LEVEL_WEIGHT * jnp.hypot(level, _TIE)


def _stacked(*amounts: Any) -> np.ndarray:
    return np.array(amounts, np.float32).reshape(-1, PLANS, *np.shape(amounts[0]))


def _padded(row: list) -> list:
    return row + row[-1:] * (PLANS - len(row))
