"""Runs the float function once on every batch, and gathers all that calibration needs to know of it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.graph.graph import Graph, Value, run_nodes
from fusion_rules.graph.sources import mention
from fusion_rules.int8 import ranges
from fusion_rules.int8.calibrating import batches
from fusion_rules.int8.calibrating.progress import Progress
from fusion_rules.int8.calibrating.results import Judge, Shape, compared
from fusion_rules.int8.calibrating.sample import Batch, Sample
from fusion_rules.int8.layers import WeightedLayer
from fusion_rules.int8.simplification import Simplifier
from fusion_rules.int8.stored import has_weights, weight_checks
from fusion_rules.optimizing import tracing
from fusion_rules.optimizing.transform import optimize
from fusion_rules.rewriting.rules import Rule

_SAME_RANGE = 0.2  # as a share of it


class Program(NamedTuple):
    """No scales are folded into its layers. Rounding each output channel's weights commutes with those."""

    graph: Graph
    layers: list[WeightedLayer]
    arrays: dict[Value, Any]  # for the graph's inputs


def read(fn: Callable[..., Any], rules: Sequence[Rule], arguments: Any) -> Program:
    traced = tracing.trace(fn, arguments, {})
    graph = traced.read(())
    layers = Simplifier(rules).simplify(graph)
    return Program(graph, layers, dict(zip(graph.inputs, traced.arrays, strict=True)))


class _Observation(NamedTuple):
    """Of one layer's input, on one batch."""

    samples: Any
    extremes: Any
    size: int
    channel_means: Any


class Survey:
    """Its lists have an entry for each layer of `first`, the program for batch 0.

    Attributes:
      shape_dependent: the layers whose weights or input range change with the shapes of the arguments.
    """

    def __init__(self, reader: Callable[[Any], Program], data: Iterable[Any], progress: Progress) -> None:
        self.read, self.progress, self.sample = reader, progress, Sample()
        self._observe = tracing.jit_arrays(optimize(self._observed))
        self.shape_dependent: set[int] = set()
        self._other_shapes: list[tuple[int, list[Shape]]] = []
        for number, arguments in enumerate(batches.checked(data)):
            progress.show(f"ranges, batch {number + 1}")
            if number == 0:
                self._start(arguments)
            self._add(number, arguments)
        self._vary_batch_size()

    def _start(self, arguments: tuple[Any, ...]) -> None:
        with batches.explaining_failure(0, arguments):
            self.first_arguments, self.first = arguments, self.read(arguments)
        values, self._is_label = compared(self.first.graph, self.first.layers)
        last = values[len(self._is_label) :]
        self._last_layers = [layer for layer in self.first.layers if layer.node.output in last]
        self._weight_checks = list(map(weight_checks, self.first.layers))
        self.statistics = [ranges.Statistics() for _ in self.first.layers]
        self._sums = [np.zeros(layer.channels) for layer in self.first.layers]
        self._sizes = np.zeros(len(self.first.layers))

    def _add(self, number: int, arguments: tuple[Any, ...]) -> None:
        with batches.explaining_failure(number, arguments):
            observations, results = jax.device_get(self._observe(arguments))
        _require_same("layers", number, len(observations), len(self.first.layers))
        _require_same("results", number, len(results) - len(self._last_layers), len(self._is_label))
        for place, (samples, extremes, size, means) in enumerate(observations):
            if not (np.isfinite(extremes).all() and np.isfinite(means).all()):
                raise ValueError(
                    f"on batch {number}, the input of the {mention(self.first.layers[place].node)} holds a "
                    "NaN or an infinity; calibrate on data that the function can handle"
                )
            self.statistics[place].add(samples, extremes, size)
            if means.shape == self._sums[place].shape:
                self._sums[place] += size * means.astype(float)
                self._sizes[place] += size
        # What is rare may show only in one of the last layers' channels.
        last = results[len(self._is_label) :]
        extremes = [each.extremes for each in observations] + self._channel_extremes(last)
        reach = np.nan_to_num(np.vstack([np.zeros((0, 2)), *extremes]), posinf=0, neginf=0) * [-1, 1]
        self.sample.add(Batch(arguments, batches.batch_size(arguments), results, reach))

    def _channel_extremes(self, last: Sequence[np.ndarray]) -> list[np.ndarray]:
        extremes = []
        for layer, x in zip(self._last_layers, last, strict=True):
            channels = np.moveaxis(np.asarray(x, np.float32), layer.result_channel_axis, 0)
            rows = channels.reshape(len(channels), -1)
            # Every batch needs as many as the first, even if the channels follow a length.
            extremes.append(np.resize(np.stack([rows.min(1), rows.max(1)], axis=1), (len(layer.weights), 2)))
        return extremes

    def _observed(self, arguments: Any) -> tuple[list[_Observation], list[Any]]:
        """This is traced once for each shape."""
        graph, layers, arrays = self.read(arguments)
        if len(layers) == len(self.first.layers):
            for place, (layer, first) in enumerate(zip(layers, self.first.layers, strict=True)):
                if layer.geometry != first.geometry or not has_weights(layer, self._weight_checks[place]):
                    self.shape_dependent.add(place)
        wanted = [layer.data for layer in layers] + compared(graph, layers).values
        values = [jnp.asarray(x) for x in run_nodes(graph.live_nodes(), arrays, wanted)]
        observations = []
        for layer, x in zip(layers, values, strict=False):
            x = x.astype(np.float32)
            means = x.mean([axis for axis in range(x.ndim) if axis != layer.channel_axis])
            extremes = jnp.stack([x.min(), x.max()])
            observations.append(_Observation(ranges.spread_samples(x), extremes, x.size, means))
        return observations, values[len(layers) :]

    def _vary_batch_size(self) -> None:
        """Repeating examples shows where they lie in each result, and which inputs grow with their number."""
        indices = np.arange(max(batches.batch_size(self.first_arguments) // 2, 1))
        runs = []
        for chosen in (indices, np.tile(indices, 2)):
            try:
                runs.append(self._observe(batches.with_examples(self.first_arguments, chosen)))
            except Exception:  # The function takes no other batch size, or its first axis is no batch.
                return
        if any(len(observations) != len(self.first.layers) for observations, _ in runs):
            return
        (once, _), (twice, _) = runs = jax.device_get(runs)
        for size, (_, results) in zip((len(indices), 2 * len(indices)), runs, strict=True):
            self._other_shapes.append((size, [x.shape for x in results]))
        for place, (before, after) in enumerate(zip(once, twice, strict=True)):
            if abs(after.extremes - before.extremes).max() > _SAME_RANGE * abs(before.extremes).max():
                self.shape_dependent.add(place)

    def channel_means(self, place: int) -> np.ndarray:
        return (self._sums[place] / self._sizes[place]).astype(np.float32)

    def judge(self) -> Judge:
        kept = self.sample.batches
        shapes = [(batch.size, [x.shape for x in batch.results]) for batch in kept]
        return Judge([batch.results for batch in kept], self._is_label, shapes + self._other_shapes)


def _require_same(name: str, number: int, count: int, first_count: int) -> None:
    if count != first_count:
        raise ValueError(
            f"fn has {count} {name} on batch {number}, and {first_count} on batch 0; "
            "pad the batches to one shape"
        )
