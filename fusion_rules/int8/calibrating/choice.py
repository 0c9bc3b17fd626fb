"""Chooses each layer's range, and decides which layers can run in 8 bits."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fusion_rules.int8.calibrating.progress import Progress
from fusion_rules.int8.calibrating.survey import Survey, read
from fusion_rules.int8.calibrating.trials import Trials
from fusion_rules.int8.placement import Placement
from fusion_rules.int8.simplification import Simplifier
from fusion_rules.int8.stored import Calibration, weight_checks
from fusion_rules.rewriting.rules import Rule

# A layer with more error tries its narrow range alone. The others try theirs all together.
_NOTABLE_ERROR = 0.04


def calibrate(
    fn: Callable[..., Any], rules: Sequence[Rule], batches: Iterable[Any], max_error: float
) -> Calibration:
    """`rules` must be those that will run with the result, since they decide what the weights are."""
    with contextlib.closing(Progress()) as progress:
        survey = Survey(functools.partial(read, fn, rules), batches, progress)
        graph, layers, _ = survey.first
        eligible = {
            place: layer
            for place, layer in enumerate(layers)
            if not layer.why_float and place not in survey.shape_dependent
        }
        groups = Placement(graph, eligible).groups()
        limits = _shared([each.full_range() for each in survey.statistics], groups)
        errors, is_int8, error = np.full(len(layers), -1, np.float32), np.zeros(len(layers), bool), 0.0
        if eligible:
            narrow = _shared([each.narrow_range() for each in survey.statistics], groups)
            trials = Trials(survey, eligible)
            probe = trials.probe(eligible, limits)
            for group in groups:
                errors[group] = trials.error(group, limits, probe)
                if errors[group[0]] > _NOTABLE_ERROR:
                    errors[group], limits[group] = _better_range(trials, probe, group, limits, narrow)
                    narrow[group] = limits[group]
            usable = [place for place in eligible if errors[place] <= max_error]
            limits = min(limits, narrow, key=lambda each: trials.error(usable, each))
            groups.sort(key=lambda group: errors[group[0]])
            chosen, error = _most_within(groups, lambda places: trials.error(places, limits), max_error)
            is_int8[chosen] = True
    folded = Simplifier(rules).fold(graph)
    order = list(folded)
    shapes = [x.shape for x in jax.tree.leaves(survey.first_arguments) if isinstance(x, jax.Array)]
    return Calibration(
        np.array([layer.geometry for layer in folded.values()], np.int32).reshape(-1, 6),
        np.array([weight_checks(layer) for layer in folded.values()], np.float32).reshape(-1, 2),
        limits[order],
        errors[order],
        is_int8[order],
        np.concatenate([np.zeros(0, np.float32), *map(survey.channel_means, order)]),
        model_error=np.array(error, np.float32),
        measured_int8=is_int8[order],
        argument_shapes=np.array([length for shape in shapes for length in shape], np.int64),
    )


def _shared(ranges: Sequence[tuple[float, float]], groups: list[list[int]]) -> np.ndarray:
    limits = np.array(ranges, np.float32).reshape(-1, 2)
    for group in groups:
        limits[group] = limits[group, 0].min(), limits[group, 1].max()
    return limits


def _better_range(
    trials: Trials, probe: list[int], group: list[int], full: np.ndarray, narrow: np.ndarray
) -> tuple[float, np.ndarray]:
    """The group's error and range. Clipping must lower the error even with the batches that it clips most."""
    batches = {*probe, *trials.extreme_batches(group)}
    unclipped, clipped = (trials.error(group, each, batches) for each in (full, narrow))
    return (clipped, narrow[group]) if clipped < unclipped else (unclipped, full[group])


def _most_within(
    groups: list[list[int]], measure: Callable[[list[int]], float], limit: float
) -> tuple[list[int], float]:
    """The layers of all groups but as few of the last as must go, and their error."""

    def without(count: int) -> list[int]:
        return [place for group in groups[: len(groups) - count] for place in group]

    def error(count: int) -> float:
        return measure(without(count))

    # Few must go as a rule, so the search starts from none.
    too_few, enough = -1, 0
    while error(enough) > limit:
        too_few, enough = enough, min(2 * enough + 1, len(groups))
    count = bisect.bisect_left(range(enough), True, too_few + 1, key=lambda count: error(count) <= limit)
    return without(count), error(count)
