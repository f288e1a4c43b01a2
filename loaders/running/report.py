"""`Report`: a loader's verdict on itself, as numbers and as text."""

from __future__ import annotations

import uuid
from typing import Dict, Mapping

from loaders.fields.stats import COUNTS, STAGES
from loaders.formatting import ranked, table
from loaders.parallel.cpus import default_workers
from loaders.running.advice import SettingNames, advice_for
from loaders.running.feed import Feed

NEGLIGIBLE = 0.02  # of the run's time
COUNTED = ("steps", "samples", *COUNTS)  # the totals that a report passes on as they are
KEEPS_UP = "nothing: the data keeps up with the model"

_STAGES = (*STAGES, "encode")
_WORK = {  # the stages that count towards each of these bottlenecks
    "decoding": ("decode", "resize"),
    "transform": ("transform",),
    "tokenizing": ("tokenize",),
    "copying": ("read", "write", "generate", "cache"),
}
_REASONS = {
    "storage": "storage: the workers mostly waited for reads",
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
    | `cpu_share` | The workers' CPU time over their wall time. The rest went to storage, the GIL or other programs |
    | `storage_share` | The most of their time that storage can have taken: they were reading, and not on a CPU |
    | `cores_while_waiting` | This process's CPU time over wall time, while the loop waited |

    Attributes:
        bottleneck: "storage", "decoding", "transform", "tokenizing", "copying", "encoders" or "handover".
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

    bottleneck: str | None = None
    reason: str | None = None
    slowest_stage: str | None = None
    advice: list[str]
    _meter_id: uuid.UUID  # These two let a later report start where this one ended.
    _totals: dict[str, float]

    def __str__(self) -> str:
        if self["steps"] < 2 and not self["waiting_seconds"]:
            return table({"waiting": "not known yet: too few batches have been delivered"})
        waiting = "{waiting_share:.1%} of the time ({waiting_seconds:,.2f} of {seconds:,.2f} s, in {steps:,} steps)"
        if self["paused_seconds"]:
            waiting += ", without {paused_seconds:,.1f} s of pauses"
        samples = "{samples:,}: {replaced:,} replaced by substitutes, {truncated:,} captions truncated"
        if self["cached"]:
            samples += ", {cached:,} from the cache ({cached_share:.0%})"
        return table(
            {
                "waiting": waiting.format_map(self),
                "work": ranked({stage: self[f"{stage}_share"] for stage in _STAGES}),
                "on a CPU": "{cpu_share:.0%} of the workers' time".format_map(self),
                "samples": samples.format_map(self),
                "bottleneck": self.reason,
                "change": "\n".join(self.advice) or KEEPS_UP,
            }
        )


def make_report(totals: Mapping[str, float], feed: Feed, spelling: SettingNames, lost: float | None = None) -> Report:
    """Returns the report on some stretch of time.

    Args:
        totals: The difference between `Meter.totals()` at its end and at its start.
        feed: The loader's.
        spelling: How the advice names settings.
        lost: The share of time that loading cost, if that was measured against synthetic data.
    """
    # "waiting" also holds waits for a GPU, and on an IPU "loading" is timed in another process.
    waited = min(totals["waiting"], totals["loading"])
    seconds = totals["waiting"] + totals["stepping"]
    work = sum(totals[stage] for stage in _STAGES)
    stalled_in_reads = min(totals["read"] + totals["cache"], totals["busy"] - totals["computing"])
    report = Report(
        waiting_share=_share(waited, seconds),
        waiting_seconds=waited,
        seconds=seconds,
        paused_seconds=totals["paused"],
        **{name: totals[name] for name in COUNTED},
        cached_share=_share(totals["cached"], totals["samples"]),
        **{f"{stage}_share": _share(totals[stage], work) for stage in _STAGES},
        cpu_share=_share(totals["computing"], totals["busy"]),
        storage_share=_share(stalled_in_reads, totals["busy"]),
        cores_while_waiting=totals["cpu_while_waiting"] / (totals["waiting"] or 1),
    )
    report.advice = []
    if work:
        report.slowest_stage = max(_STAGES, key=totals.__getitem__)
    if lost is None:
        lost = report["waiting_share"]
    if lost >= NEGLIGIBLE:
        report.bottleneck = _bottleneck(report, totals, feed, lost)
        report.reason = _REASONS[report.bottleneck]
        report.advice = list(advice_for(report.bottleneck, report, totals, feed, spelling))
    return report


def _bottleneck(report: Report, totals: Mapping[str, float], feed: Feed, lost: float) -> str:
    """Returns the first cause that accounts for more than half, or else the largest kind of work."""
    half_the_wait = report["waiting_seconds"] / 2
    usable_cores = min(feed.workers or 1, default_workers(processes=True))
    if report["waiting_share"] < lost / 2:
        return "contention"
    if totals["encode"] > half_the_wait:
        return "encoders"
    if totals["busy"] < half_the_wait:
        return "handover"
    # Reads also stall while a training step holds the GIL. But then the cores are busy once the loop waits.
    if report["storage_share"] > 0.5 and report["cores_while_waiting"] < usable_cores / 2:
        return "storage"
    return max(_WORK, key=lambda work: sum(totals[stage] for stage in _WORK[work]))


def _share(part: float, whole: float) -> float:
    """Returns `part` over `whole`, kept between 0 and 1."""
    return min(1.0, max(0.0, part / (whole or 1)))


def difference(later: Mapping[str, float], earlier: Mapping[str, float]) -> dict[str, float]:
    """Returns how much each total has grown."""
    return {name: total - earlier[name] for name, total in later.items()}
