"""The result of `explain`, and its text and HTML forms."""

import html
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fusion_rules.picture import PLAIN, REFUSED_COLOR, Op, draw

_MAX_COLUMN_WIDTH = 48


@dataclass(frozen=True)
class Decision:
    """One place where a rule's pattern matched.

    Attributes:
      rule: the rule's name.
      applied: whether it changed the program.
      reason: a sentence on what it did, or why it did not.
      source: the user's `file:line`.
      guard: the name of the guard that refused, which stays the same when sentences are reworded.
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
      error: the relative error of the function's results with only this layer in 8 bits, if it can be.
      reason: why it stays in float.
    """

    name: str
    source: str
    precision: str
    input_range: tuple[float, float]
    weight_range: tuple[float, float]
    error: float | None
    reason: str = ""

    def _row(self) -> tuple[str, ...]:
        ranges = (f"{low:.3g} to {high:.3g}" for low, high in (self.input_range, self.weight_range))
        error = "" if self.error is None else f"{self.error:.2%}"
        precision = f"{self.precision}, as {self.reason}" if self.reason else self.precision
        return self.name, os.path.basename(self.source), *ranges, error, precision


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as tables. A notebook also shows a picture of the program.

    Attributes:
      ops_before, ops_after: the ops that pass over activations, with a fused group as one. Inputs, constants,
        work on weights alone, reshapes and reorders do not count. The body of a loop counts once.
      decisions: every rewrite and refusal, in the order that they were made.
      ops: the program after the pass.
      layers: for a result of `to_int8`, each layer with closed-over weights, in program order.
    """

    ops_before: int
    ops_after: int
    decisions: tuple[Decision, ...]
    ops: tuple[Op, ...]
    layers: tuple[LayerPrecision, ...] = ()

    def _title(self) -> str:
        applied = sum(each.applied for each in self.decisions)
        counts = f"{self.ops_before} {'op' if self.ops_before == 1 else 'ops'} before, {self.ops_after} after"
        return f"{counts}; {applied} applied, {len(self.decisions) - applied} refused"

    def _tables(self) -> list[list[tuple[str, ...]]]:
        """Each starts with its header. A line that runs once per layer gets one row, with a count."""
        decisions = [
            (each.rule, "applied" if each.applied else "REFUSED", os.path.basename(each.source), each.reason)
            for each in self.decisions
        ]
        ops = [
            (" + ".join(op.labels), op.result, os.path.basename(op.source), op.runs_as)
            for op in self.ops
            if len(op.labels) > 1 or op.runs_as not in ("", PLAIN)
        ]
        layers = [(str(number), *each._row()) for number, each in enumerate(self.layers)]
        tables: dict[tuple[str, ...], Sequence[tuple[str, ...]]] = {
            ("", "layer", "source", "input", "weights", "error", "precision"): layers,
            ("rule", "outcome", "source", "reason"): decisions,
            ("group", "result", "source", "runs as"): ops,
        }
        return [[header, *_counted(rows)] for header, rows in tables.items() if rows]

    def __repr__(self) -> str:
        return "\n\n".join([self._title(), *map(_as_text, self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(map(_as_html, self._tables()))
        return f"<div><p><b>{self._title()}</b></p>{draw(self.ops)}{tables}</div>"


def _counted(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    counts = Counter(rows)
    return [
        (*row[:-1], f"{row[-1]} ({count} times)" if count > 1 else row[-1]) for row, count in counts.items()
    ]


def _as_text(rows: Sequence[tuple[str, ...]]) -> str:
    # One very long cell must not push every other row's columns aside.
    widths = [min(max(len(row[column]) for row in rows), _MAX_COLUMN_WIDTH) for column in range(len(rows[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _as_html(rows: Sequence[tuple[str, ...]]) -> str:
    def line(tag: str, row: tuple[str, ...]) -> str:
        style = "text-align:left" + (f";color:{REFUSED_COLOR}" if row[1] == "REFUSED" else "")
        return (
            "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in row) + "</tr>"
        )

    return f"<table>{line('th', rows[0])}{''.join(line('td', row) for row in rows[1:])}</table>"
