"""A calibration as users store it: a flat dict of arrays. Every version must stay readable."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_rules.graph.sources import mention
from fusion_rules.int8.layers import WeightedLayer
from layouts.arrays import as_array

VERSION = 1
# Far above what another processor's rounding changes, and below what rounding to int8 does
_WEIGHT_TOLERANCE = 1e-3
_DTYPES = {"geometry": np.int32, "is_int8": bool, "measured_int8": bool, "argument_shapes": np.int64}


class Calibration(NamedTuple):
    """The first five arrays have one row per layer, in program order. Those with a default are optional."""

    geometry: np.ndarray  # as `WeightedLayer.geometry`
    weight_checks: np.ndarray  # as `weight_checks`
    input_ranges: np.ndarray
    errors: np.ndarray  # or -1 for a layer that was not tried
    is_int8: np.ndarray
    input_means: np.ndarray  # of each layer's input channels, end to end
    model_error: np.ndarray | None = None
    measured_int8: np.ndarray | None = None  # the choice that has this error, since users may edit `is_int8`
    argument_shapes: np.ndarray | None = None  # of the batch that the weights were read with, end to end

    def as_pytree(self) -> dict[str, np.ndarray]:
        arrays = {name: array.copy() for name, array in self._asdict().items() if array is not None}
        return {"version": np.array(VERSION, np.int32)} | arrays

    @classmethod
    def from_pytree(cls, tree: Any) -> "Calibration":
        remedy = (
            "pass the `calibration` of a function from to_int8, "
            "or np.load(path) after np.savez(path, **fast.calibration)"
        )
        if not isinstance(tree, Mapping) or "version" not in tree:
            got = f"the keys {list(tree)[:8]}" if isinstance(tree, Mapping) else type(tree).__name__
            raise TypeError(f"calibration must be a dict of arrays with a version, got {got}; {remedy}")
        if (version := np.ravel(tree["version"]).tolist()) != [VERSION]:
            raise ValueError(
                f"calibration has version {', '.join(map(str, version))}, and this release reads version "
                f"{VERSION}; upgrade jaxops, or calibrate again"
            )
        if missing := [name for name in cls._fields if name not in (*tree, *cls._field_defaults)]:
            raise ValueError(f"calibration lacks {missing[0]!r}; {remedy}")
        names = [name for name in cls._fields if name in tree]
        arrays = {name: as_array(f"calibration[{name!r}]", tree[name]) for name in names}
        found = cls(**{name: np.array(x, _DTYPES.get(name, np.float32)) for name, x in arrays.items()})
        for (name, array), shape in zip(found._asdict().items(), found._proper_shapes(), strict=True):
            if array is not None and (array.shape != shape or not np.isfinite(array).all()):
                raise ValueError(f"calibration[{name!r}] must be finite and of shape {shape}; {remedy}")
        low, high = found.input_ranges.T
        if (wrong := np.flatnonzero((low > 0) | (high < 0) | (low == high))).size:
            raise ValueError(f"calibration['input_ranges'][{wrong[0]}] must hold 0 and more; {remedy}")
        return found

    def _proper_shapes(self) -> list[tuple[int, ...]]:
        count = self.geometry.size // 6
        channels = int(self.geometry[:, 2].sum()) if self.geometry.shape == (count, 6) else 0
        axes = 0 if self.argument_shapes is None else self.argument_shapes.size
        return [(count, 6), (count, 2), (count, 2), (count,), (count,), (channels,), (), (count,), (axes,)]

    def means_of(self, number: int) -> np.ndarray:
        start = self.geometry[:number, 2].sum()
        return self.input_means[start : start + self.geometry[number, 2]]

    def error_with(self, is_int8: Sequence[bool]) -> float | None:
        """The whole function's, if it was measured with this choice of layers."""
        if self.model_error is None or self.measured_int8 is None:
            return None
        return float(self.model_error) if np.array_equal(self.measured_int8, is_int8) else None

    def first_difference(self, layers: Sequence[WeightedLayer]) -> str | None:
        rows = zip(layers, self.geometry, self.weight_checks, strict=False)
        for number, (layer, geometry, checks) in enumerate(rows):
            name = f"layer {number}, the {mention(layer.node)},"
            if layer.geometry != tuple(geometry):
                return f"{name} is a {describe(layer.geometry)}, but was a {describe(geometry)}"
            if not has_weights(layer, checks):
                return f"{name} has other weights"
        if len(layers) != (count := len(self.geometry)):
            return f"it has {count} layers with closed-over weights, and the function {len(layers)}"
        return None


def has_weights(layer: WeightedLayer, checks: np.ndarray) -> bool:
    return bool(abs(weight_checks(layer) - checks).max() <= _WEIGHT_TOLERANCE * checks[0])


def weight_checks(layer: WeightedLayer) -> np.ndarray:
    """The norm of the weights, and a sum of like size that depends on their order. Both tolerate rounding."""
    weights = np.nan_to_num(layer.weights.reshape(len(layer.weights), -1), posinf=0, neginf=0).astype(float)
    rows, columns = (np.cos(np.arange(length, dtype=float) ** 2) for length in weights.shape)
    return np.array([np.linalg.norm(weights), 2 * rows @ weights @ columns], np.float32)


def describe(geometry: Any) -> str:
    axes, features, channels, groups, taps, stride = map(int, geometry)
    if not axes:
        return f"matmul {channels} to {features}"

    def side(count: int, otherwise: str) -> str:
        length = round(count ** (1 / axes))
        return "x".join([str(length)] * axes) if length**axes == count else otherwise

    kind = "depthwise" if groups == channels else f"{groups}-group convolution"
    name = f"{side(taps, f'{taps}-tap')} {kind if groups > 1 else 'convolution'} {channels} to {features}"
    return f"{name}, stride {side(stride, f'{stride} in all')}" if stride > 1 else name
