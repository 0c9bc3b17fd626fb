"""The run of the pass that puts a calibration's conversions into a program, and reports on its layers."""

from dataclasses import dataclass, field

from fusion_rules.graph.graph import Graph
from fusion_rules.graph.primitives import PRODUCTS
from fusion_rules.graph.sources import mention, source_of
from fusion_rules.int8 import ranges
from fusion_rules.int8.layers import WeightedLayer, why_not_weighted
from fusion_rules.int8.nans.restoring import restore_nans
from fusion_rules.int8.placement import Conversions, Placement
from fusion_rules.int8.simplification import Simplifier
from fusion_rules.int8.stored import Calibration, describe
from fusion_rules.report.report import LayerPrecision
from fusion_rules.rewriting.engine import Record, Refusal
from fusion_rules.rewriting.rules import Stage
from fusion_rules.rules.choose_layout import has_cpu_kernels
from fusion_rules.rules.quantized.integer_layers import is_symbolic, past_product, past_symbolic_product
from jaxops.elementwise.quantizing import dequantize, quantize
from jaxops.quantization.params import QParams
from jaxops.quantization.tensor import QTensor


@dataclass
class Int8Engine(Simplifier):
    """Quantizes between the rules that simplify and all the others."""

    calibration: Calibration = field(kw_only=True)
    # As the calibration lists them, by place. They belong to another copy of the program.
    folded: dict[int, WeightedLayer] = field(kw_only=True)
    precisions: list[LayerPrecision] = field(default_factory=list, init=False)
    # Set if a layer that is fit for int8 stays in float.
    why_not_here: str | None = field(default=None, init=False)

    def run(self, graph: Graph) -> None:
        self.simplify(graph)
        refusals = [self._why_float(number, layer) for number, layer in enumerate(self.folded.values())]
        places = self._places_to_fold(refusals)
        has_symbols = any(is_symbolic(layer.node) for layer in self.folded.values())
        for copy in {layer.node.graph for layer in self.folded.values()}:
            copy.discard()
        by_place = self.fold(graph, places)
        layers = [by_place[place] for place in self.folded]
        if self.records is not None:
            self._report(graph, layers, refusals)
        chosen = {number: layer for number, layer in enumerate(layers) if not refusals[number]}
        self.rules = [each for each in self.rules if each.stage > Stage.SIMPLIFY]
        if chosen:
            self._quantize(graph, chosen)
        if has_symbols:
            self.rules = [past_symbolic_product, *self.rules]
        super().run(graph)

    def _places_to_fold(self, refusals: list[Refusal | None]) -> list[int]:
        """Folding can round or overflow where the function did not, so a float layer is left as written."""
        # A calibration without a whole error was measured with all layers folded, and keeps its results so.
        folds_all = self.calibration.model_error is None and not all(refusals)
        rows = zip(self.folded.items(), refusals, self.calibration.input_ranges, strict=True)
        return [
            place
            for (place, layer), refusal, input_range in rows
            if (folds_all or not refusal) and not layer.could_overflow(input_range)
        ]

    def _quantize(self, graph: Graph, layers: dict[int, WeightedLayer]) -> None:
        placement, calibration, count = Placement(graph, layers), self.calibration, len(graph.created)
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
        restore_nans(graph, inserted=set(graph.created[count:]))
        graph.has_layers = True  # so that small layers get kernels too
        self.changed_derivatives = True

    def _why_float(self, number: int, layer: WeightedLayer) -> Refusal | None:
        calibration = self.calibration
        was_tried = calibration.errors[number] >= 0
        # An exported program has no kernels, but it must round the layers that have one elsewhere.
        if not (is_symbolic(layer.node) and was_tried) and (reason := layer.why_float):
            return Refusal("has-int8-kernel", reason)
        is_resized = layer.geometry != tuple(calibration.geometry[number])
        if is_resized or not (was_tried or calibration.is_int8[number]):
            reason = "its weights or its input's range depend on the batch's shape"
            return Refusal("same-for-all-shapes", reason)
        if not calibration.is_int8[number]:
            return Refusal("accurate-enough", "8 bits would take the function's error above max_error")
        if refusal := self._why_no_kernels(layer):
            self.why_not_here = refusal.reason
        return refusal

    def _why_no_kernels(self, layer: WeightedLayer) -> Refusal | None:
        if reason := has_cpu_kernels.check(layer.node):
            return Refusal(has_cpu_kernels.name, f"int8 needs the CPU kernels, and {reason}")
        if all(each.name != past_product.name for each in self.rules):
            reason = f"int8 needs the rule {past_product.name}, which optimize was not given"
            return Refusal("has-int8-rule", reason)
        if self.why_keep_derivatives:
            return Refusal("keeps-derivatives", self.why_keep_derivatives)
        return None

    def _report(self, graph: Graph, layers: list[WeightedLayer], refusals: list[Refusal | None]) -> None:
        for number, (layer, refusal) in enumerate(zip(layers, refusals, strict=True)):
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
            if node.name not in PRODUCTS or node.output.is_constant:
                continue
            is_nested = node.graph is not graph
            why = "it is inside a loop, branch or shard_map" if is_nested else why_not_weighted(node)
            if why:
                self._record(Record("to-int8", node, "is-a-layer", f"{mention(node)} stays as it is: {why}"))
