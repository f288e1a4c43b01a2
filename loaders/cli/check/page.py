"""A report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import os
from typing import Any, Iterable
from xml.etree.ElementTree import Element, tostring

from loaders.cli.check import sections
from loaders.cli.check.markup import tag
from loaders.cli.check.plots import bucket_plot, caption_plot

_ROWS_SHOWN, _ROWS_UNFOLDED = 500, 10
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #77808c; --bar: #3b76c4; --bad: #cf3b32; --good: #23894b; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 24px auto; padding: 0 20px; }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 17px; margin: 22px 0 6px; }
h3 { font-size: 14px; margin: 14px 0 6px; color: var(--dim); }
.verdict { margin: 10px 0; padding: 6px 12px; border-left: 4px solid var(--good); background: #8881; }
.verdict.failed { border-color: var(--bad); }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: 3px 16px 3px 0; border-bottom: 1px solid var(--line); }
td { overflow-wrap: anywhere; min-width: 4em; font-variant-numeric: tabular-nums; }
th { color: var(--dim); font-weight: 600; white-space: nowrap; }
tbody th { width: 7em; }
details th:first-child { width: 28%; }
summary { cursor: pointer; font-weight: 600; margin: 10px 0 2px; }
figure { margin: 0; min-width: 0; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); gap: 0 28px; }
svg text { font-size: 12px; fill: var(--dim); }
svg line { stroke: var(--line); }
svg rect { fill: var(--bar); }
svg rect.flagged { fill: var(--bad); }
.sheet { display: grid; grid-template-columns: repeat(auto-fill, minmax(126px, 1fr)); gap: 12px; }
.sheet img { display: block; width: 100%; margin-bottom: 3px; outline: 1px solid var(--line); }
figcaption { font-size: 12px; line-height: 1.3; overflow-wrap: anywhere; }
figcaption p { margin: 0; max-height: 9.1em; overflow-y: auto; }
small { color: var(--dim); font-size: 11px; }
"""


def format_page(report: dict[str, Any], sheet: Iterable[Element]) -> str:
    title, style = f"Dataset check: {os.path.basename(report['dataset'])}", Element("style")
    style.text = _STYLE
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )
    buckets, problems = sections.buckets(report), sections.problems(report)
    body = tag(
        "body",
        tag("h1", title),
        tag("p", sections.verdict(report), class_="verdict" if report["ok"] else "verdict failed"),
        tag(
            "table",
            tag("tbody", *(tag("tr", tag("th", name), tag("td", text)) for name, text in sections.summary(report))),
        ),
        tag("div", bucket_plot(report), caption_plot(report), class_="plots"),
        tag("h2", buckets.title),
        _table(buckets),
        tag("h2", "Problem files"),
        *([_folded(section) for section in problems] or [tag("p", "None.")]),
        tag("h2", "What the model will see"),
        *sheet,
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html")


def _folded(section: sections.Section) -> Element:
    count = len(section.rows)
    rest = [tag("p", f"And {count - _ROWS_SHOWN:,} more; --json lists them all.")] * (count > _ROWS_SHOWN)
    unfolded = {"open": ""} if count <= _ROWS_UNFOLDED else {}
    return tag("details", tag("summary", f"{section.title} ({count:,})"), _table(section), *rest, **unfolded)


def _table(section: sections.Section) -> Element:
    header = tag("thead", tag("tr", *(tag("th", name) for name in section.header)))
    rows = (tag("tr", *(tag("td", cell) for cell in row)) for row in section.rows[:_ROWS_SHOWN])
    return tag("div", tag("table", header, tag("tbody", *rows)), class_="scroll")
