"""The bars of the page's two charts."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

_MOST_BINS = 40


class _Bar(NamedTuple):
    label: str
    value: int
    flagged: bool = False


class Chart(NamedTuple):
    """A bar chart, as templates/chart.html draws it."""

    title: str
    axis: str  # the text under the bars
    bars: Sequence[_Bar]


def charts(report: dict[str, Any]) -> Iterator[Chart]:
    """Yields the charts of the buckets and of the caption lengths, where the report has them."""
    buckets = [bucket for bucket in report["buckets"] if bucket["shape"]]
    if buckets:
        buckets.sort(key=_aspect)
        bars = [_Bar("×".join(map(str, bucket["shape"])), bucket["samples"]) for bucket in buckets]
        yield Chart("Samples per bucket", "height × width, from tall to wide", bars)
    if report["caption_lengths"]:
        yield _caption_chart(report["caption_lengths"], report["text_len"])


def _aspect(bucket: dict[str, Any]) -> float:
    """Returns a bucket's width over its height. Those are its last two sides, and a latent may have only one."""
    sides = bucket["shape"][-2:]
    return sides[-1] / sides[0]


def _caption_chart(lengths: list[dict[str, int]], limit: int) -> Chart:
    """Returns a histogram up to the limit, with one more bar for all that is longer. `lengths` are in rising order."""
    longest = min(lengths[-1]["tokens"], limit)
    width = math.ceil(longest / _MOST_BINS) or 1
    bins = dict.fromkeys(range(0, longest + 1, width), 0)  # the fewest tokens in a bin -> its captions
    over = 0
    for length in lengths:
        if length["tokens"] > limit:
            over += length["captions"]
        else:
            bins[length["tokens"] // width * width] += length["captions"]
    bars = [_Bar(str(start), count) for start, count in bins.items()]
    if over:
        bars.append(_Bar(f">{limit}", over, flagged=True))
    return Chart("Caption lengths", f"tokens; {over:,} over the limit of {limit}", bars)
