"""Sets rows of text as a table, for a terminal or a notebook. The first row is the header."""

import html
import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from fusion_rules.report.picture import REFUSED_COLOR

Row = tuple[str, ...]
REFUSED = "REFUSED"

_MAX_COLUMN_WIDTH = 48


def counted(rows: Sequence[Row]) -> list[Row]:
    """Each distinct row once, with a count if it repeats."""
    counts = Counter(rows)
    return [(*row[:-1], f"{row[-1]} ({n} times)" if n > 1 else row[-1]) for row, n in counts.items()]


def as_text(rows: Sequence[Row]) -> str:
    """A long cell wraps within its column, except in the last one."""
    lines: list[Row] = []
    for *cells, last in rows:
        wrapped = (textwrap.wrap(cell, _MAX_COLUMN_WIDTH) for cell in cells)
        lines += zip_longest(*wrapped, [last], fillvalue="")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_html(rows: Sequence[Row]) -> str:
    def line(tag: str, row: Row) -> str:
        style = "text-align:left" + (f";color:{REFUSED_COLOR}" if row[1] == REFUSED else "")
        cells = "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{cells}</tr>"

    return f"<table>{line('th', rows[0])}{''.join(line('td', row) for row in rows[1:])}</table>"
