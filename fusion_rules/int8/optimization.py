"""A function with a calibration, which each call first checks to be its own."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from fusion_rules.int8.engine import Int8Engine
from fusion_rules.int8.export_guard import not_for_export
from fusion_rules.int8.layers import WeightedLayer
from fusion_rules.int8.simplification import Simplifier
from fusion_rules.int8.stored import Calibration
from fusion_rules.optimizing import tracing
from fusion_rules.optimizing.transform import Optimization
from fusion_rules.report.report import LayerPrecision
from fusion_rules.rewriting.engine import Engine, Record
from layouts.arrays import as_array, is_foreign_array


@dataclass(frozen=True)
class Int8Optimization(Optimization):
    calibration: Calibration = field(kw_only=True)
    # The args and kwargs of the call in hand, with a ShapeDtypeStruct for each array
    call: Any = field(default=None, kw_only=True)

    def for_call(self, args: Any, kwargs: Any) -> "Int8Optimization":
        return replace(self, call=jax.tree.map(_described, (args, kwargs)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Optimization.__call__(self.for_call(args, kwargs), *args, **kwargs)

    def engine(self, traced: tracing.Traced, records: list[Record] | None = None) -> Engine:
        reason, folded = super().engine(traced, records).why_keep_derivatives, self._folded_layers(traced)
        if difference := self.calibration.first_difference(list(folded.values())):
            if not self._matches_as_calibrated():
                raise ValueError(f"the calibration is from another model: {difference}; calibrate this one")
            if len(folded) != len(self.calibration.geometry):
                raise ValueError(
                    f"fn has {len(folded)} layers with arguments of these shapes, and had "
                    f"{len(self.calibration.geometry)} when it was calibrated; pad them to the shapes of then"
                )
        return Int8Engine(self.rules, reason, records, calibration=self.calibration, folded=folded)

    @contextlib.contextmanager
    def rewritten(self, traced: tracing.Traced, engine: Engine) -> Iterator[Callable[..., Sequence[Any]]]:
        with super().rewritten(traced, engine) as run:
            if isinstance(engine, Int8Engine) and (reason := engine.why_not_here):
                yield lambda *arrays: [not_for_export(x, reason) for x in run(*arrays)]
            else:
                yield run

    def precisions(self, engine: Engine) -> tuple[tuple[LayerPrecision, ...], float | None]:
        assert isinstance(engine, Int8Engine)
        layers = tuple(engine.precisions)
        return layers, self.calibration.error_with([each.precision == "int8" for each in layers])

    def _folded_layers(self, traced: tracing.Traced) -> dict[int, WeightedLayer]:
        graph, simplifier = traced.read(self.network_flags, self.layout), Simplifier(self.rules)
        simplifier.simplify(graph)
        return simplifier.fold(graph)

    def _matches_as_calibrated(self) -> bool:
        """Folded weights may depend on shapes, as in `x @ w / len(x)`. So try those of the calibration."""
        shapes = self.calibration.argument_shapes
        ranks = [x.ndim for x in jax.tree.leaves(self.call) if isinstance(x, jax.ShapeDtypeStruct)]
        if shapes is None or sum(ranks) != len(shapes):
            return False
        lengths = iter(shapes.tolist())

        def resized(x: Any) -> Any:
            if not isinstance(x, jax.ShapeDtypeStruct):
                return x
            return jax.ShapeDtypeStruct(tuple(itertools.islice(lengths, x.ndim)), x.dtype)

        with contextlib.suppress(TypeError, ValueError):  # Another model may not take those shapes.
            traced = tracing.trace(self.fn, *jax.tree.map(resized, self.call), accepts_shapes=True)
            return not self.calibration.first_difference(list(self._folded_layers(traced).values()))
        return False


def _described(leaf: Any) -> Any:
    leaf = as_array("an argument", leaf) if is_foreign_array(leaf) else leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array | np.ndarray) else leaf
