"""The result of `explain`, and its text and HTML forms."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass

from fusion_rules.report.picture import PLAIN, ReportedOp, draw
from fusion_rules.report.text_tables import REFUSED, Row, as_html, as_text, counted


@dataclass(frozen=True)
class Decision:
    """One place where a rule's pattern matched.

    Attributes:
      rule: the rule's name.
      applied: whether it changed the program.
      reason: a sentence on what it did, or why it did not.
      source: the user's `file:line`.
      guard: the name of the guard that refused, or None. It stays the same when sentences are reworded.
    """

    rule: str
    applied: bool
    reason: str
    source: str
    guard: str | None = None


@dataclass(frozen=True)
class LayerPrecision:
    """What `to_int8` made of one convolution or matmul.

    Attributes:
      name: its kind and geometry.
      source: the user's `file:line`.
      precision: "int8", or the float dtype that it keeps.
      input_range: the real values that its 8-bit input spans.
      weight_range: its least and greatest weight.
      error: the error of the function's results with only this layer in 8 bits, or None.
      reason: why it stays in float, or "".
    """

    name: str
    source: str
    precision: str
    input_range: tuple[float, float]
    weight_range: tuple[float, float]
    error: float | None
    reason: str = ""

    def _row(self) -> Row:
        ranges = (f"{low:.3g} to {high:.3g}" for low, high in (self.input_range, self.weight_range))
        error = "" if self.error is None else f"{self.error:.2%}"
        precision = f"{self.precision}, as {self.reason}" if self.reason else self.precision
        return self.name, os.path.basename(self.source), *ranges, error, precision


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. It prints as tables, and a notebook also shows a picture of the program.

    Attributes:
      ops_before: how many ops of the function pass over activations. Inputs, constants, work on weights
        alone, reshapes and reorders do not count. The body of a loop counts once.
      ops_after: the same after the pass, with a fused group as one.
      decisions: a `Decision` for every rewrite and refusal, in the order that they were made.
      ops: the inputs, ops and fused groups after the pass. Each has `labels` (the op and what fused into it),
        `result` (dtype and shape), `source`, `inputs` (indices in `ops`), `refusals`, and `runs_as`:
        "a generated kernel" or "plain JAX", with the reason if an op gets no kernel.
      layers: for a result of `to_int8`, a `LayerPrecision` for each layer with closed-over weights.
      hints: a sentence for each rule of your own whose pattern matched nowhere.
      error: for a result of `to_int8`, the error of the whole function, as measured on calibration batches.
        It is None if the calibration holds none for these layers in int8, as after an edit of `is_int8`.
    """

    ops_before: int
    ops_after: int
    decisions: tuple[Decision, ...]
    ops: tuple[ReportedOp, ...]
    layers: tuple[LayerPrecision, ...] = ()
    hints: tuple[str, ...] = ()
    error: float | None = None

    def _title(self) -> str:
        applied = sum(each.applied for each in self.decisions)
        counts = f"{self.ops_before} {'op' if self.ops_before == 1 else 'ops'} before, {self.ops_after} after"
        error = "" if self.error is None else f"; measured error {self.error:.2%}"
        return f"{counts}; {applied} applied, {len(self.decisions) - applied} refused{error}"

    def _tables(self) -> list[list[Row]]:
        """Each starts with its header. A line that runs once per layer gets one row, with a count."""
        decisions = [
            (each.rule, "applied" if each.applied else REFUSED, os.path.basename(each.source), each.reason)
            for each in self.decisions
        ]
        ops = [
            (" + ".join(op.labels), op.result, os.path.basename(op.source), op.runs_as)
            for op in self.ops
            if len(op.labels) > 1 or op.runs_as not in ("", PLAIN)
        ]
        layers = [(str(number), *each._row()) for number, each in enumerate(self.layers)]
        tables: dict[Row, Sequence[Row]] = {
            ("", "layer", "source", "input", "weights", "error", "precision"): layers,
            ("rule", "outcome", "source", "reason"): decisions,
            ("group", "result", "source", "runs as"): ops,
        }
        return [[header, *counted(rows)] for header, rows in tables.items() if rows]

    def __repr__(self) -> str:
        return "\n\n".join([self._title(), *map(as_text, self._tables()), *self.hints])

    def _repr_html_(self) -> str:
        tables = "".join(map(as_html, self._tables()))
        hints = "".join(f"<p>{html.escape(each)}</p>" for each in self.hints)
        return f"<div><p><b>{self._title()}</b></p>{draw(self.ops)}{tables}{hints}</div>"
