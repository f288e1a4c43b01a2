"""A report for the terminal."""

from __future__ import annotations

from typing import Any, Sequence

from loaders.cli.check import sections
from loaders.cli.terminal import printable

_ROWS_SHOWN = 10
_WIDEST_COLUMN = 60


def format_text(report: dict[str, Any]) -> str:
    lines = []
    for number, (problem, advice) in enumerate(sections.actions(report), 1):
        lines += [f"{number:>3}. {printable(problem)}", f"     {advice}"]
    lines = ["What to do", *lines, ""] if lines else []
    lines += _aligned([("dataset", report["dataset"]), *sections.summary(report)])
    for title, _, rows in sections.problems(report):
        lines += ["", f"{title} ({len(rows):,})", *(f"  {line}" for line in _aligned(rows[:_ROWS_SHOWN]))]
        if len(rows) > _ROWS_SHOWN:
            lines.append(f"  and {len(rows) - _ROWS_SHOWN:,} more; --json lists them all")
    for title, header, rows in (sections.entries(report), sections.buckets(report)):
        lines += ["", title, *(f"  {line}" for line in _aligned([header, *rows]))]
    return "\n".join([*lines, "", sections.verdict(report)])


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
