"""`Report`: a loader's verdict on itself, as numbers and as text."""

from __future__ import annotations

from typing import Any, Dict, Mapping

from loaders.fields.stats import COUNTS, STAGES
from loaders.running.advice import Adviser, Spelling
from loaders.running.diagnosis import Diagnosis, share
from loaders.running.feed import Feed

COUNTED = ("steps", "samples", "kept", *COUNTS)  # the totals that are not times
KEEPS_UP = "nothing: the data keeps up with the model"

_LABEL_WIDTH = 14
_EXPLANATIONS = {
    "storage": "storage: the workers waited for reads {storage_share:.0%} of their time",
    "gil": "the GIL: the workers waited for other threads' Python about {gil_share:.0%} of their time",
    "decoding": "decoding and resizing pictures",
    "transform": "your transform or caption function",
    "tokenizing": "tokenizing captions",
    "copying": "copying data into batches",
    "encoders": "the cache's encoders, which run in the training loop for each entry that is missing",
    "handover": "handing batches over: the workers were idle for most of the wait",
    "contention": "contention: batches were ready in time, but making and moving them slowed the training step",
}


class Report(Dict[str, float]):
    """What `loader.report()` returns: a dict of plain numbers for a logger, which prints as text for people.

    Every report has the same keys. Shares run from 0 to 1.

    | Key | Meaning |
    |---|---|
    | `waiting_share` | `waiting_seconds` over `seconds`. Under 0.02, there is no bottleneck |
    | `seconds`, `waiting_seconds` | The time in the training loop, and the part of it spent waiting for data |
    | `paused_seconds` | Pauses, as for validation, which `seconds` leaves out |
    | `steps`, `samples` | Batches and rows delivered |
    | `cached`, `cached_share` | Rows whose pixels or latents came from the cache |
    | `replaced`, `truncated`, `uncaptioned` | Rows with a substitute, a cut caption, or no caption |
    | `read_share`, `decode_share`, ... | Each stage's part of the work. `Stats` lists them, from `read` to `encode` |
    | `storage_share`, `gil_share` | Estimates of the part of the workers' time spent waiting for each |

    Attributes:
        bottleneck: "storage", "gil", "decoding", "transform", "tokenizing", "copying", "encoders" or "handover".
            It is None if the data keeps up, or before the second batch.
        reason: The same in words.
        slowest_stage: The stage with the largest share, such as "decode", or None if no work was done.
        advice: What to change, the most useful first. It is empty if there is no bottleneck.

    Example:
        ```python
        import json

        from loaders import Loader, Report, demo_folder

        loader = Loader(demo_folder(), 32, image_size=64)
        for batch in loader:
            pass
        report: Report = loader.report()
        print(report)
        print(report.bottleneck, report.advice, json.dumps(report))
        ```
    """

    bottleneck: str | None
    reason: str | None
    slowest_stage: str | None
    advice: list[str]
    _run: Any
    _totals: dict[str, float]
    _has_cache: bool

    def __str__(self) -> str:
        if not self["waiting_seconds"] and self["steps"] < 2:
            return table({"waiting": "not known yet: too few batches have been delivered", "samples": self._counts()})
        paused = f", without {self['paused_seconds']:,.1f} s of pauses" if self["paused_seconds"] else ""
        waiting = "{waiting_share:.1%} of the time ({waiting_seconds:,.2f} of {seconds:,.2f} s, in {steps:,} steps{})"
        stages = {stage: self[f"{stage}_share"] for stage in (*STAGES, "encode")}
        return table(
            {
                "waiting": waiting.format(paused, **self),
                "work": ranked(stages),
                "samples": self._counts(),
                "bottleneck": self.reason,
                "change": "\n".join(self.advice) or KEEPS_UP,
            }
        )

    def _counts(self) -> str:
        cached = "{cached:,} from the cache ({cached_share:.0%}), " * self._has_cache
        counts = "{samples:,}: " + cached + "{replaced:,} replaced by substitutes, {truncated:,} captions truncated"
        return counts.format(**self)


def make_report(totals: Mapping[str, float], feed: Feed, spelling: Spelling, lost: float | None = None) -> Report:
    """`totals` and `lost` are as for `Diagnosis`."""
    found = Diagnosis(totals, lost)
    stages = found.stage_shares
    report = Report(
        waiting_share=found.waiting_share,
        waiting_seconds=found.waited,
        seconds=found.seconds,
        paused_seconds=totals["paused"],
        **{name: totals[name] for name in ("steps", "samples", *COUNTS)},
        cached_share=share(totals["cached"], totals["samples"]),
        **{f"{stage}_share": each for stage, each in stages.items()},
        storage_share=found.storage_share,
        gil_share=found.gil_share,
    )
    report.bottleneck, report.advice = found.bottleneck, Adviser(found, feed, spelling).changes()
    report.reason = found.bottleneck and _EXPLANATIONS[found.bottleneck].format(**report)
    report.slowest_stage = max(stages, key=stages.__getitem__) if any(stages.values()) else None
    report._has_cache = any(False for field in feed.builder.fields)
    return report


def difference(later: Mapping[str, float], earlier: Mapping[str, float]) -> dict[str, float]:
    return {name: total - earlier[name] for name, total in later.items()}


def ranked(shares: Mapping[str, float]) -> str:
    names = sorted(shares, key=shares.__getitem__, reverse=True)
    return ", ".join(f"{name} {shares[name]:.0%}" for name in names if shares[name])


def table(rows: Mapping[str, Any]) -> str:
    """Rows with nothing to say are left out."""
    indent = "\n" + " " * _LABEL_WIDTH
    return "\n".join(f"{name:<{_LABEL_WIDTH}}" + text.replace("\n", indent) for name, text in rows.items() if text)
