"""Measures each layer's input and error, and decides which layers can run in 8 bits."""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules import tracing
from fusion_rules.definitions import Rule
from fusion_rules.engine import Engine
from fusion_rules.graph import Graph, Value, run_nodes
from fusion_rules.int8 import ranges
from fusion_rules.int8.batches import Batches, explaining_failure
from fusion_rules.int8.layers import WeightedLayer, simplifications, weighted_layers
from fusion_rules.int8.placement import Conversions, Placement
from fusion_rules.int8.progress import Progress
from fusion_rules.int8.stored import Calibration, weight_checks
from fusion_rules.sources import mention
from fusion_rules.transform import optimize
from jaxops.casting import is_float

_TRIMMED = 8  # One example in this many, the worst, may be an outlier.


class _Program(NamedTuple):
    graph: Graph
    layers: list[WeightedLayer]
    arrays: dict[Value, Any]  # for the graph's inputs


# Gives the simplified program for one batch's arguments.
_Reader = Callable[[Any], _Program]


class _Observation(NamedTuple):
    """Of one layer's input, on one batch."""

    samples: Any
    extremes: Any
    size: int
    channel_means: Any


def calibrate(
    fn: Callable[..., Any], rules: Sequence[Rule], batches: Iterable[Any], max_error: float
) -> Calibration:
    """`rules` must be those that will run with the result, since they decide what the weights are."""
    read, source, progress = functools.partial(_read, fn, rules), Batches(batches), Progress()
    try:
        observe = tracing.jit_arrays(optimize(functools.partial(_observed, read)))
        layers, groups, limits = _measure_ranges(read, source, observe, progress)
        means = _measure_means(source.kept, observe, limits, layers)
        trials = _Trials(read, source.kept, layers, limits, means, progress)
        errors, is_int8 = np.full(len(layers), -1, np.float32), np.zeros(len(layers), bool)
        for group in groups:
            errors[group] = trials.error(group)
        # Those that do the least harm go first, for as long as all of them together do little enough.
        groups.sort(key=lambda group: errors[group[0]])
        is_int8[_most_within(groups, trials.error, max_error)] = True
    finally:
        progress.close()
    return Calibration(
        np.array([layer.geometry for layer in layers], np.int32).reshape(-1, 6),
        np.array([weight_checks(layer) for layer in layers], np.float32).reshape(-1, 2),
        limits,
        errors,
        is_int8,
        np.concatenate([np.zeros(0, np.float32), *means]),
    )


def _most_within(groups: list[list[int]], error: Callable[[list[int]], float], limit: float) -> list[int]:
    def first(count: int) -> list[int]:
        return [number for group in groups[:count] for number in group]

    if not groups or error(first(len(groups))) <= limit:
        return first(len(groups))
    return first(bisect.bisect(range(1, len(groups)), False, key=lambda count: error(first(count)) > limit))


def _read(fn: Callable[..., Any], rules: Sequence[Rule], arguments: Any) -> _Program:
    traced = tracing.trace(fn, arguments, {})
    graph = traced.read(())
    Engine(simplifications(rules)).run(graph)
    return _Program(graph, weighted_layers(graph), dict(zip(graph.inputs, traced.arrays, strict=True)))


def _eligible(layers: Sequence[WeightedLayer]) -> dict[int, WeightedLayer]:
    return {number: layer for number, layer in enumerate(layers) if not layer.why_float}


def _observed(read: _Reader, limits: jax.Array, arguments: Any) -> list[_Observation]:
    """The means are of values clipped to each layer's `limits`."""
    graph, layers, arrays = read(arguments)
    inputs = run_nodes(graph.live_nodes(), arrays, [layer.data for layer in layers])
    observations = []
    for number, (layer, x) in enumerate(zip(layers, inputs, strict=True)):
        others = tuple(axis for axis in range(x.ndim) if axis != layer.channel_axis)
        means = jnp.clip(x.astype(np.float32), limits[number, 0], limits[number, 1]).mean(others)
        observations.append(_Observation(*ranges.summary(x), x.size, means))
    return observations


def _measure_ranges(
    read: _Reader, batches: Batches, observe: Callable[..., Any], progress: Progress
) -> tuple[list[WeightedLayer], list[list[int]], np.ndarray]:
    for number, arguments in enumerate(batches):
        if number == 0:
            with explaining_failure(arguments):
                graph, layers, _ = read(arguments)
            statistics, limits = [ranges.Statistics() for _ in layers], np.zeros((len(layers), 2), np.float32)
        progress.show(f"ranges, batch {number + 1}")
        observations = jax.device_get(observe(limits, arguments))
        for layer, totals, (samples, extremes, size, _) in zip(layers, statistics, observations, strict=True):
            if not np.isfinite(extremes).all():
                raise ValueError(
                    f"on batch {number}, the input of the {mention(layer.node)} holds a NaN or an infinity; "
                    "calibrate on data that the function can handle"
                )
            totals.add(samples, extremes, size)
    limits = np.array([each.best_range() for each in statistics], np.float32).reshape(-1, 2)
    groups = Placement(graph, _eligible(layers)).groups()
    for group in groups:
        limits[group] = limits[group, 0].min(), limits[group, 1].max()
    return layers, groups, limits


def _measure_means(
    batches: Sequence[Any], observe: Callable[..., Any], limits: np.ndarray, layers: Sequence[WeightedLayer]
) -> list[np.ndarray]:
    means = [[np.asarray(each.channel_means) for each in observe(limits, arguments)] for arguments in batches]
    return [np.mean([batch[number] for batch in means], axis=0) for number in range(len(layers))]


class _Trials:
    """One compiled program, in which any set of layers can be made to round as in 8 bits."""

    def __init__(
        self,
        read: _Reader,
        batches: Sequence[Any],
        layers: Sequence[WeightedLayer],
        limits: np.ndarray,
        means: Sequence[np.ndarray],
        progress: Progress,
    ) -> None:
        self._batches, self._progress, self._count = batches, progress, 0
        self._run = tracing.jit_arrays(optimize(functools.partial(_simulated, read)))
        self._exact, self._rounded = {}, {}
        for number, layer in _eligible(layers).items():
            (scale, zero_point), (weights, bias) = ranges.grid(*limits[number]), layer.rounded(means[number])
            grid = np.array([scale, -zero_point, 255 - zero_point], np.float32)
            self._rounded[number] = jax.device_put((grid, weights, bias))
            self._exact[number] = jax.device_put((0 * grid, layer.in_own_order(layer.weights), 0 * bias))
        self._expected = self._results([]) if self._exact else []

    def _results(self, chosen: list[int]) -> list[list[np.ndarray]]:
        """For each batch, each result with one row per example."""
        settings = self._exact | {number: self._rounded[number] for number in chosen}
        results = [self._run(settings, arguments) for arguments in self._batches]
        return [[np.asarray(x).reshape(len(x) if x.ndim > 1 else 1, -1) for x in each] for each in results]

    def error(self, chosen: list[int]) -> float:
        """The worst result's root-mean-square error, relative to how much it varies."""
        self._count += 1
        self._progress.show(f"errors, trial {self._count}")
        pairs = zip(zip(*self._results(chosen), strict=True), zip(*self._expected, strict=True), strict=True)
        return max((_relative_error(*pair) for pair in pairs), default=0.0)


def _relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    def typical_square(batches: Iterable[np.ndarray]) -> float:
        # Infinities that the function itself gives, such as masked logits, say nothing.
        rows = (np.where(np.isfinite(y), x, 0) for x, y in zip(batches, expected, strict=True))
        squares = np.sort(np.concatenate([np.mean(x * x, axis=1, dtype=float) for x in rows]))
        return float(squares[: len(squares) - len(squares) // _TRIMMED].mean())

    with np.errstate(all="ignore"):
        error = typical_square(x - y for x, y in zip(actual, expected, strict=True))
        centre = np.median(np.concatenate([np.nan_to_num(y).mean(axis=1) for y in expected]))
        centre = centre if abs(centre) < 1e30 else 0
        spread = typical_square(y - centre for y in expected) or typical_square(expected) or 1.0
    return min(float(np.nan_to_num(np.sqrt(error / spread), nan=np.inf)), 1e6)


def _simulated(read: _Reader, settings: dict[int, Any], arguments: Any) -> list[jax.Array]:
    """The float results. A scale of 0 in a layer's settings leaves its input as it is."""
    graph, layers, arrays = read(arguments)
    operands = {number: [Value(jax.typeof(x)) for x in each] for number, each in settings.items()}
    arrays |= {v: x for number in settings for v, x in zip(operands[number], settings[number], strict=True)}
    results = [value for value in graph.outputs if is_float(value.dtype) and value.size]
    graph.outputs = results or _last_results(graph, layers)

    def snapped(x: jax.Array, number: int, grid: jax.Array, *_: Any) -> jax.Array:
        steps = jnp.clip(jnp.rint(x.astype(np.float32) / grid[0]), grid[1], grid[2])
        return jnp.where(grid[0] > 0, steps * grid[0], x.astype(np.float32))

    conversions = Conversions(
        quantize=snapped,
        dequantize=lambda x, dtype, *_: x.astype(dtype),
        weights=lambda number, grid, weights, bias: (weights, bias),
        operands=operands.__getitem__,
    )
    Placement(graph, {number: layers[number] for number in settings}).rewrite(conversions)
    return [jnp.asarray(x, np.float32) for x in run_nodes(graph.live_nodes(), arrays, graph.outputs)]


def _last_results(graph: Graph, layers: Sequence[WeightedLayer]) -> list[Value]:
    """Of the layers that feed no other, for a function that returns only labels or the like."""
    feeding = {layer.data for layer in layers}
    for node in reversed(graph.live_nodes()):
        if not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return [layer.node.output for layer in layers if layer.node.output not in feeding]
