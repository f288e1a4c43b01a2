"""The page's bar charts, as inline SVG."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence
from xml.etree.ElementTree import Element

from loaders.cli.check.markup import tag
from loaders.cli.check.sections import shape_name

_WIDTH, _HEIGHT = 520, 230
_LEFT, _TOP, _BOTTOM = 52, 16, 186
_MOST_BINS = 40
_CHARACTER_WIDTH = 6.5


class _Bar(NamedTuple):
    label: str
    value: int
    flagged: bool = False


def bucket_plot(report: dict[str, Any]) -> Element:
    by_aspect = sorted(report["buckets"], key=lambda bucket: bucket["shape"][-1] / bucket["shape"][-2:][0])
    bars = [_Bar(shape_name(bucket).replace(" x ", "×"), bucket["samples"]) for bucket in by_aspect]
    return _bar_chart("Samples per bucket", "height × width, from tall to wide", bars)


def caption_plot(report: dict[str, Any]) -> Element:
    limit, lengths = report["text_len"], report["caption_lengths"]
    longest = max((each["tokens"] for each in lengths), default=0)
    width = -(-max(1, min(longest, limit)) // _MOST_BINS)
    counts = [0] * (min(longest, limit) // width + 1)
    for each in lengths:
        if each["tokens"] <= limit:
            counts[each["tokens"] // width] += each["captions"]
    bars = [_Bar(str(place * width), count) for place, count in enumerate(counts)]
    over = len(report["long_captions"])
    axis = f"tokens; {over:,} over the limit of {limit}" + " (red)" * bool(over)
    return _bar_chart("Caption lengths", axis, bars + [_Bar(f">{limit}", over, True)] * bool(over))


def _bar_chart(title: str, axis: str, bars: Sequence[_Bar]) -> Element:
    tallest, pitch = max(1, *(bar.value for bar in bars)), (_WIDTH - _LEFT - 16) / len(bars)
    label_every = int(_CHARACTER_WIDTH * (max(len(bar.label) for bar in bars) + 1) // pitch) + 1
    chart = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    for count in sorted({0, tallest // 2, tallest}):
        y = _BOTTOM - (_BOTTOM - _TOP) * count / tallest
        chart.append(tag("line", x1=_LEFT, x2=_WIDTH - 16, y1=y, y2=y))
        chart.append(tag("text", f"{count:,}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for place, bar in enumerate(bars):
        # A bucket of one must show beside a bucket of a million.
        height, x = max(2 * bool(bar.value), (_BOTTOM - _TOP) * bar.value / tallest), _LEFT + place * pitch
        box = {"x": x + pitch * 0.1, "y": _BOTTOM - height, "width": pitch * 0.8, "height": height}
        chart.append(tag("rect", tag("title", f"{bar.label}: {bar.value:,}"), class_="flagged" * bar.flagged, **box))
        if (len(bars) - 1 - place) % label_every == 0:
            chart.append(tag("text", bar.label, x=x + pitch / 2, y=_BOTTOM + 16, text_anchor="middle"))
    chart.append(tag("text", axis, x=(_LEFT + _WIDTH) / 2, y=_HEIGHT - 6, text_anchor="middle"))
    return tag("figure", tag("h2", title), chart)
