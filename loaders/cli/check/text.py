"""A report for the terminal."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

from loaders.cli.check import sections
from loaders.printable import printable

_ROWS_SHOWN = 10
_WIDEST_COLUMN = 60


def format_text(report: dict[str, Any]) -> str:
    """Returns what to do, the summary, the first findings of each kind, the tables and the verdict."""
    return "\n".join(_lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    if report["actions"]:
        yield "What to do"
        for number, (problem, advice) in enumerate(sections.actions(report), 1):
            yield f"{number:>3}. {printable(problem)}\n     {advice}"
        yield ""
    yield from _aligned(sections.summary(report), indent="")
    for title, _, rows in sections.problems(report):
        yield f"\n{title} ({len(rows):,})"
        yield from _aligned(rows[:_ROWS_SHOWN])
        if len(rows) > _ROWS_SHOWN:
            yield f"  and {len(rows) - _ROWS_SHOWN:,} more; --json lists them all"
    for title, header, rows in (sections.entries(report), sections.buckets(report)):
        yield f"\n{title}"
        yield from _aligned([header, *rows])
    yield f"\n{sections.verdict(report)}"


def _aligned(rows: Iterable[Sequence[str]], indent: str = "  ") -> list[str]:
    """Returns the rows as printable lines, with their cells in columns."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
