"""Measures the function's error with any set of layers rounding as they would in 8 bits."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.graph.graph import run_nodes
from fusion_rules.int8 import ranges
from fusion_rules.int8.calibrating.results import compared
from fusion_rules.int8.calibrating.survey import Program, Survey
from fusion_rules.int8.layers import WeightedLayer
from fusion_rules.int8.placement import Conversions, Placement
from fusion_rules.optimizing import tracing
from fusion_rules.optimizing.transform import optimize

_PROBED_EXAMPLES = 8


class Trials:
    """One compiled program serves every trial. Batches go by their number in the survey's sample."""

    def __init__(self, survey: Survey, layers: dict[int, WeightedLayer]) -> None:
        self._batches, self._judge = survey.sample.batches, survey.judge()
        self._progress, self._count = survey.progress, 0
        self._errors: dict[Any, float] = {}
        self._run = tracing.jit_arrays(optimize(functools.partial(_simulated, survey.read)))
        self._exact, self._rounded = {}, {}
        for place, layer in layers.items():
            weights, bias = layer.rounded(survey.channel_means(place))
            self._rounded[place] = jax.device_put((weights, bias))
            no_grid = np.zeros(3, np.float32)
            self._exact[place] = jax.device_put((no_grid, layer.in_own_order(layer.weights), 0 * bias))

    def error(
        self, chosen: Collection[int], limits: np.ndarray, batches: Iterable[int] | None = None
    ) -> float:
        numbers = sorted(range(len(self._batches)) if batches is None else batches)
        key = tuple((place, *limits[place]) for place in sorted(chosen)), tuple(numbers)
        if key not in self._errors:
            self._errors[key] = self._judge.error(self._results(chosen, limits, numbers)) if chosen else 0.0
        return self._errors[key]

    def probe(self, chosen: Collection[int], limits: np.ndarray) -> list[int]:
        """Few enough batches to try each layer on: by turns, the one that suffers most and a random one."""
        numbers = list(range(len(self._batches)))
        if sum(batch.size for batch in self._batches[:-1]) < _PROBED_EXAMPLES:
            return numbers
        results = self._results(chosen, limits, numbers)
        worst = sorted(results, key=lambda number: -self._judge.error({number: results[number]}))
        probe: list[int] = []
        for number in dict.fromkeys(number for pair in zip(worst, numbers, strict=True) for number in pair):
            if sum(self._batches[each].size for each in probe) < _PROBED_EXAMPLES:
                probe.append(number)
        return probe

    def extreme_batches(self, places: Sequence[int]) -> list[int]:
        """Those where these layers' inputs are lowest and highest."""
        reach = np.stack([batch.reach[places].max(axis=0) for batch in self._batches])
        return reach.argmax(axis=0)[reach.max(axis=0) > 0].tolist()

    def _results(
        self, chosen: Collection[int], limits: np.ndarray, numbers: Iterable[int]
    ) -> dict[int, list[np.ndarray]]:
        self._count += 1
        self._progress.show(f"errors, trial {self._count}")
        settings = dict(self._exact)
        for place in chosen:
            scale, zero_point = ranges.grid(*limits[place])
            grid = np.array([scale, -zero_point, 255 - zero_point], np.float32)
            settings[place] = (jax.device_put(grid), *self._rounded[place])
        return {each: jax.device_get(self._run(settings, self._batches[each].arguments)) for each in numbers}


def _simulated(read: Callable[[Any], Program], settings: dict[int, Any], arguments: Any) -> list[jax.Array]:
    """The values of `Compared`. A scale of 0 in a layer's settings leaves its input as it is."""
    graph, layers, arrays = read(arguments)
    graph.outputs = compared(graph, layers).values

    def snapped(x: jax.Array, place: int) -> jax.Array:
        (scale, low, high), x = settings[place][0], x.astype(np.float32)
        return jnp.where(scale > 0, jnp.clip(jnp.rint(x / scale), low, high) * scale, x)

    conversions = Conversions(snapped, lambda x, dtype, _: x.astype(dtype), lambda place: settings[place][1:])
    Placement(graph, {place: layers[place] for place in settings}).rewrite(conversions)
    return [jnp.asarray(x) for x in run_nodes(graph.live_nodes(), arrays, graph.outputs)]
