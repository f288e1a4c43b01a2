"""The bars of the page's two charts."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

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
    shaped = [bucket for bucket in report["buckets"] if bucket["shape"]]
    by_aspect = sorted(shaped, key=lambda bucket: bucket["shape"][-1] / bucket["shape"][-2:][0])
    bars = [_Bar("×".join(map(str, bucket["shape"])), bucket["samples"]) for bucket in by_aspect]
    found = [Chart("Samples per bucket", "height × width, from tall to wide", bars)] if bars else []
    if report["caption_lengths"]:
        found.append(_caption_chart(report["caption_lengths"], report["text_len"]))
    return found


def _caption_chart(lengths: list[dict[str, int]], limit: int) -> Chart:
    """Returns a histogram up to the limit, with one more bar for all that is longer. `lengths` are in rising order."""
    longest = min(lengths[-1]["tokens"], limit)
    width = math.ceil(longest / _MOST_BINS) or 1
    counts = dict.fromkeys(range(0, longest + 1, width), 0)
    over = 0
    for each in lengths:
        if each["tokens"] > limit:
            over += each["captions"]
        else:
            counts[each["tokens"] // width * width] += each["captions"]
    bars = [_Bar(str(start), count) for start, count in counts.items()]
    if over:
        bars.append(_Bar(f">{limit}", over, True))
    return Chart("Caption lengths", f"tokens; {over:,} over the limit of {limit}", bars)
