"""Draws a program as SVG: one row per op, fused groups boxed, and refusals marked."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass

REFUSED_COLOR = "#d1242f"
KERNEL, PLAIN = "a generated kernel", "plain JAX"

_MAX_ROWS = 300
_MAX_LABELS = 8
_MAX_CHARACTERS = 32
_ROW, _HEIGHT, _CHARACTER, _GAP, _MARGIN = 48, 22, 7.3, 6, 70


@dataclass(frozen=True)
class ReportedOp:
    """An input, an op or a fused group of the program after the pass.

    Attributes:
      labels: the anchor, and then each step fused into it.
      result: the dtype and shape of its result.
      runs_as: "a generated kernel", or "plain JAX" with the reason if there is a kernel for such an op.
      source: the user's `file:line`.
      inputs: the indices of the ops that it reads.
      refusals: the rules that were refused here, with their reasons.
      is_counted: whether it is part of `Report.ops_after`.
    """

    labels: tuple[str, ...]
    result: str
    runs_as: str
    source: str
    inputs: tuple[int, ...]
    refusals: tuple[str, ...]
    is_counted: bool


def draw(ops: Sequence[ReportedOp]) -> str:
    shown = ops[:_MAX_ROWS]
    rows = [_row(op, index * _ROW + _GAP) for index, op in enumerate(shown)]
    parts = [_edge(source, index) for index, op in enumerate(shown) for source in op.inputs]
    parts += [markup for markup, _ in rows]
    if len(ops) > len(shown):
        parts.append(_text(_MARGIN, len(shown) * _ROW, f"and {len(ops) - len(shown)} more ops"))
    width = max((right for _, right in rows), default=0) + _GAP
    height = min(len(ops), _MAX_ROWS + 1) * _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" role="img" '
        f'font-family="monospace" font-size="12" style="background:#fff">{"".join(parts)}</svg>'
    )


def _edge(source: int, target: int) -> str:
    top, bottom = source * _ROW + _GAP, target * _ROW + _GAP
    if target == source + 1:
        path = f"M{_MARGIN + 20} {top + _HEIGHT}V{bottom}"
    else:
        bend = max(_MARGIN - 16 * (target - source), -16)
        top, bottom = top + _HEIGHT // 2, bottom + _HEIGHT // 2
        path = f"M{_MARGIN} {top}C{bend} {top} {bend} {bottom} {_MARGIN} {bottom}"
    return f'<path d="{path}" fill="none" stroke="#57606a"/>'


def _row(op: ReportedOp, top: int) -> tuple[str, float]:
    """The markup, and how far to the right it reaches."""
    labels = [
        label if len(label) <= _MAX_CHARACTERS else label[: _MAX_CHARACTERS - 1] + "…" for label in op.labels
    ]
    if len(labels) > _MAX_LABELS:
        labels[_MAX_LABELS - 1 :] = [f"{len(labels) - _MAX_LABELS + 1} more"]
    parts, left = [], float(_MARGIN)
    fill, stroke = "#f6f8fa" if op.is_counted else "#fff", REFUSED_COLOR if op.refusals else "#57606a"
    for label in labels:
        width = len(label) * _CHARACTER + 2 * _GAP
        parts.append(_box(left, top, width, _HEIGHT, f'fill="{fill}" stroke="{stroke}"'))
        parts.append(_text(left + _GAP, top, label))
        left += width + _GAP
    is_kernel = op.runs_as.startswith(KERNEL)
    if len(labels) > 1:
        colors = 'fill="#dafbe1" stroke="#1a7f37"' if is_kernel else 'fill="#ddf4ff" stroke="#0969da"'
        frame = _box(_MARGIN - 4, top - 4, left - _MARGIN + 2, _HEIGHT + 8, f'class="group" {colors}')
        parts.insert(0, frame)
    note = "  ".join(filter(None, (op.result, os.path.basename(op.source), "kernel" if is_kernel else "")))
    parts.append(_text(left + _GAP, top, note, 'fill="#57606a"'))
    left += (len(note) + 2) * _CHARACTER
    if op.refusals:
        mark = "✗ " + ", ".join(dict.fromkeys(refusal.split(":")[0] for refusal in op.refusals))
        parts.append(_text(left, top, mark, f'class="refusal" fill="{REFUSED_COLOR}"'))
        left += (len(mark) + 1) * _CHARACTER
    tooltip = html.escape("\n".join(filter(None, (op.source, op.runs_as, *op.refusals))))
    return f"<g><title>{tooltip}</title>{''.join(parts)}</g>", left


def _box(left: float, top: int, width: float, height: int, attributes: str) -> str:
    return f'<rect x="{left:.0f}" y="{top}" width="{width:.0f}" height="{height}" rx="4" {attributes}/>'


def _text(left: float, top: int, text: str, attributes: str = 'fill="#1f2328"') -> str:
    return f'<text x="{left:.0f}" y="{top + 15}" {attributes}>{html.escape(text)}</text>'
