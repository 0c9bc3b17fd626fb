"""`to_int8`."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusion_rules import tracing
from fusion_rules.definitions import Stage
from fusion_rules.engine import Engine, Record
from fusion_rules.graph import Graph
from fusion_rules.int8 import ranges
from fusion_rules.int8.calibration import calibrate
from fusion_rules.int8.layers import WeightedLayer, simplifications, weighted_layers, why_not_weighted
from fusion_rules.int8.placement import Conversions, Placement
from fusion_rules.int8.stored import Calibration, describe
from fusion_rules.report import LayerPrecision
from fusion_rules.rules import DEFAULT_RULES
from fusion_rules.rules.choose_layout import has_cpu_kernels
from fusion_rules.rules.integer_layers import past_product
from fusion_rules.sources import mention, source_of
from fusion_rules.transform import Optimization, as_function, optimization_of
from jaxops.layers.integer_products import INTEGER_PRODUCTS
from jaxops.quantization.conversions import dequantize, quantize
from jaxops.quantization.params import QParams
from jaxops.quantization.tensor import QTensor

DEFAULT_MAX_ERROR = 0.15


@dataclass
class _Int8Engine(Engine):
    """Quantizes between the rules that simplify and all the others."""

    calibration: Calibration = field(kw_only=True)
    precisions: list[LayerPrecision] = field(default_factory=list, init=False)

    def run(self, graph: Graph) -> None:
        rules, self.rules = self.rules, simplifications(self.rules)
        super().run(graph)
        self.rules = [each for each in rules if each.stage > Stage.SIMPLIFY]
        self._quantize(graph)
        super().run(graph)

    def _quantize(self, graph: Graph) -> None:
        layers, calibration = weighted_layers(graph), self.calibration
        calibration.require_match(layers)
        reasons = [self._why_float(number, layer) for number, layer in enumerate(layers)]
        if self.records is not None:
            self._report(graph, layers, reasons)
        chosen = {number: layer for number, layer in enumerate(layers) if not reasons[number]}
        placement = Placement(graph, chosen)
        params: dict[int, QParams] = {}
        for group in placement.groups():
            low, high = calibration.input_ranges[group].T
            params |= dict.fromkeys(group, QParams(*ranges.grid(low.min(), high.max()), "uint8"))
        conversions = Conversions(
            quantize=lambda x, number: quantize(x, params[number]).values,
            dequantize=lambda values, dtype, number: dequantize(QTensor(values, params[number]), dtype),
            weights=lambda number: layers[number].rounded(calibration.means_of(number)),
        )
        placement.rewrite(conversions)
        graph.has_layers |= bool(chosen)  # so that small layers get kernels too
        self.changed_derivatives |= bool(chosen)

    def _why_float(self, number: int, layer: WeightedLayer) -> tuple[str, str] | None:
        """A guard's name and its sentence."""
        if reason := layer.why_float:
            return "has-int8-kernel", reason
        if not self.calibration.is_int8[number]:
            return "accurate-enough", "8 bits would take the function's error above max_error"
        if reason := has_cpu_kernels.check(layer.node):
            return has_cpu_kernels.name, f"int8 needs the CPU kernels, and {reason}"
        if all(each.name != past_product.name for each in self.rules):
            return "has-int8-rule", f"int8 needs the rule {past_product.name}, which optimize was not given"
        if self.why_keep_derivatives:
            return "keeps-derivatives", self.why_keep_derivatives
        return None

    def _report(
        self, graph: Graph, layers: list[WeightedLayer], reasons: list[tuple[str, str] | None]
    ) -> None:
        for number, (layer, refusal) in enumerate(zip(layers, reasons, strict=True)):
            low, high = self.calibration.input_ranges[number].tolist()
            error = self.calibration.errors[number]
            guard, reason = refusal or (None, "")
            self._record(Record("to-int8", layer.node, guard, reason or f"layer {number} runs in int8"))
            self.precisions.append(
                LayerPrecision(
                    describe(layer.geometry),
                    source_of(layer.node),
                    str(layer.data.dtype) if refusal else "int8",
                    (low, high),
                    (float(layer.weights.min()), float(layer.weights.max())),
                    float(error) if error >= 0 else None,
                    reason,
                )
            )
        for node in graph.all_nodes():
            if node.name not in INTEGER_PRODUCTS or node.output.is_constant:
                continue
            why = (
                why_not_weighted(node) if node.graph is graph else "it is inside a loop, branch or shard_map"
            )
            if why:
                self._record(Record("to-int8", node, "is-a-layer", f"{mention(node)} stays as it is: {why}"))


@dataclass(frozen=True)
class _Int8Optimization(Optimization):
    calibration: Calibration = field(kw_only=True)

    def engine(self, traced: tracing.Traced, records: list[Record] | None = None) -> Engine:
        reason = super().engine(traced, records).why_keep_derivatives
        return _Int8Engine(self.rules, reason, records, calibration=self.calibration)

    def layers(self, engine: Engine) -> tuple[LayerPrecision, ...]:
        assert isinstance(engine, _Int8Engine)
        return tuple(engine.precisions)


def to_int8(
    fn: Callable[..., Any],
    batches: Iterable[Any] | None = None,
    *,
    max_error: float | None = None,
    calibration: Mapping[str, Any] | None = None,
) -> Any:
    """`fn` with its convolutions and matmuls in 8 bits, except those that this would ruin.

    >>> fast = to_int8(functools.partial(model.apply, params), batches)
    >>> np.savez("calibration.npz", **fast.calibration)
    >>> again = to_int8(functools.partial(model.apply, params), calibration=np.load("calibration.npz"))

    Args:
      fn: a function that `jax.jit` could trace, which closes over its weights.
      batches: any iterable of typical batches, without labels, read once. About 100 examples are enough.
        A tuple is unpacked into arguments.
      max_error: layers stay in float until the results' relative error is below this. The default is 0.15.
      calibration: an earlier result's, instead of `batches`.

    Returns:
      An optimized and jitted function with the arguments and results of `fn`, for any batch size.
      Its attribute `calibration` is a flat dict of NumPy arrays. Off a CPU it stays in float.
    """
    settings = optimization_of(fn) or Optimization(fn, DEFAULT_RULES)
    if (batches is None) == (calibration is None):
        raise TypeError("to_int8 takes either batches, such as [x] for one batch, or a stored calibration=")
    if max_error is not None and batches is None:
        raise TypeError("max_error has no effect on a stored calibration; pass batches, or leave it out")
    if max_error is not None and not (isinstance(max_error, numbers.Real) and max_error >= 0):
        raise ValueError(f"max_error={max_error!r} is invalid; pass a relative error from 0 up, such as 0.05")
    if batches is None:
        measured = Calibration.from_pytree(calibration)
    else:
        limit = DEFAULT_MAX_ERROR if max_error is None else max_error
        measured = calibrate(settings.fn, settings.rules, batches, limit)
    if not len(measured.geometry):
        warnings.warn(
            "to_int8 found no convolution or matmul with closed-over weights outside loops, so fn stays in "
            "float; bind the weights first, as in functools.partial(fn, weights)",
            stacklevel=2,
        )
    optimization = _Int8Optimization(
        settings.fn, settings.rules, settings.network_flags, settings.layout, calibration=measured
    )
    result = as_function(optimization, tracing.jit_arrays(optimization))
    vars(result)["calibration"] = measured.as_pytree()
    return result
