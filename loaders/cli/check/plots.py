"""The bars of the page's two charts."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from loaders.cli.check.sections import shape_name

_MOST_BINS = 40


class _Bar(NamedTuple):
    label: str
    value: int
    flagged: bool = False


class Chart(NamedTuple):
    title: str
    axis: str
    bars: Sequence[_Bar]


def charts(report: dict[str, Any]) -> list[Chart]:
    return [_bucket_chart(report), *([_caption_chart(report)] if report["text_len"] else [])]


def _bucket_chart(report: dict[str, Any]) -> Chart:
    by_aspect = sorted(report["buckets"], key=lambda bucket: bucket["shape"][-1] / bucket["shape"][-2:][0])
    bars = [_Bar(shape_name(bucket).replace(" x ", "×"), bucket["samples"]) for bucket in by_aspect]
    return Chart("Samples per bucket", "height × width, from tall to wide", bars)


def _caption_chart(report: dict[str, Any]) -> Chart:
    limit, lengths = report["text_len"], report["caption_lengths"]
    longest = max((each["tokens"] for each in lengths), default=0)
    width = -(-max(1, min(longest, limit)) // _MOST_BINS)
    counts = [0] * (min(longest, limit) // width + 1)
    for each in lengths:
        if each["tokens"] <= limit:
            counts[each["tokens"] // width] += each["captions"]
    bars = [_Bar(str(place * width), count) for place, count in enumerate(counts)]
    over = sum(each["captions"] for each in lengths if each["tokens"] > limit)
    axis = f"tokens; {over:,} over the limit of {limit}" + " (red)" * bool(over)
    return Chart("Caption lengths", axis, bars + [_Bar(f">{limit}", over, True)] * bool(over))
