"""What to change when a model would wait for its data."""

from __future__ import annotations

import math
from typing import Any, Iterator

from loaders.parallel.cpus import default_workers

_NEGLIGIBLE = 0.02


def advise(report: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """The most useful change first."""
    if report["waiting_share"] < _NEGLIGIBLE:
        return ["nothing: the data keeps up with the model"]
    return list(_changes(report, settings)) or ["a larger --batch-size: the time goes to handing batches over"]


def _changes(report: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    stages, workers = report["stage_seconds"], settings["dataloader_workers"]
    total, cpus = sum(stages.values()), default_workers(processes=True)
    shares = {stage: seconds / (total or 1) for stage, seconds in stages.items()}
    decoding = shares["decode"] + shares["resize"]
    needed = math.ceil(total / report["steps"] / settings["step_time"])
    if settings["step_python"] and workers and not settings["worker_processes"]:
        yield "--worker-processes: threads stand still while the model's Python holds the GIL"
    if decoding > 0.25 and not settings["cache"]:
        yield f"--cache DIR: {decoding:.0%} of the work is decoding and resizing, which it does only once"
    elif decoding > 0.25:
        yield (
            f"`prepare`, or a larger --cache-budget: only {report['cached']:,} of {report['samples']:,} samples "
            "came from the cache"
        )
    if workers < min(needed, cpus):
        yield f"--dataloader-workers {min(needed, cpus)}: there are {cpus} CPUs, and {workers} are used"
    if shares["read"] > 0.5 and workers < needed and not (settings["step_python"] and not settings["worker_processes"]):
        yield f"--dataloader-workers {needed}, or a faster disk: {shares['read']:.0%} of the time is spent reading"
    elif needed > cpus:
        yield f"more CPUs: keeping up takes about {needed}, and there are {cpus}"
    if (
        not settings["byteio"]
        and report["backend"] != "cuda"
        and shares["write"] + shares["cache"] + shares["generate"] > 0.25
    ):
        yield "--byteio: floats are four times the bytes, and the device can convert them"
