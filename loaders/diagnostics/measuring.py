"""`measure`: how fast a loader is, and what it costs a training step."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from loaders import checks
from loaders.diagnostics.batches import entries_of, form_of
from loaders.diagnostics.comparison import Comparison
from loaders.diagnostics.description import feed_of
from loaders.diagnostics.timing import Timing, time_first_batch, time_steps
from loaders.errors import SettingError
from loaders.fields.stats import STAGES
from loaders.running.advice import SettingNames
from loaders.running.feed import Feed
from loaders.running.report import KEEPS_UP, NEGLIGIBLE, make_report


class Measurement(NamedTuple):
    """What `measure` returns. All of it is plain JSON values.

    The last four attributes need a `step` or a `step_time`, and are None without.

    Attributes:
        first_batch_seconds: The wait for the first batch, which is not among the timed steps.
        batch_size: The number of samples in the first batch.
        entries: For each entry of the first batch, its rows' `shape` and `dtype`. Both are None for a list.
        steps: The number of timed steps with the loader's batches.
        samples: The number of samples in them.
        cached: How many of those came from a cache.
        replaced: How many were damaged, and so replaced.
        truncated: How many had their caption cut.
        seconds: The time that those steps took.
        samples_per_second: `samples` over `seconds`.
        step_latency_ms: The `median`, `p95` and `max` of the time from one batch to the next.
        stage_seconds: The workers' time in each stage of their work, as `Stats` names them.
        model: None without a `step`. It has `real_samples_per_second` and `synthetic_samples_per_second`; the
            `lost_share` of the time that goes to loading, and its `lost_share_margin`; and the numbers of `turns` and
            of batch `shapes`.
        waiting_share: The share of the time that was spent waiting for data.
        bottleneck: What holds the data up, as `Report` names it, or None if it keeps up.
        reason: The same in words.
        advice: What to change, the most useful first. With no bottleneck, its one line says so.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.diagnostics import Measurement, measure

        measurement: Measurement = measure(Loader(demo_folder(), 32, image_size=64))
        assert measurement.samples == 512
        assert measurement.entries["image"] == {"shape": [3, 64, 64], "dtype": "float32"}
        ```
    """

    first_batch_seconds: float
    batch_size: int
    entries: dict[str, dict[str, Any]]
    steps: int
    samples: int
    cached: int
    replaced: int
    truncated: int
    seconds: float
    samples_per_second: float
    step_latency_ms: dict[str, float]
    stage_seconds: dict[str, float]
    model: dict[str, float] | None
    waiting_share: float | None = None
    bottleneck: str | None = None
    reason: str | None = None
    advice: list[str] | None = None


def measure(
    loader: Any,
    step: Callable[[Any], object] | None = None,
    *,
    steps: int | None = None,
    step_time: float | None = None,
    step_python: float = 0.0,
    synthetic: bool = False,
    spelling: Mapping[str, str] | None = None,
) -> Measurement:
    """Times a loader, by itself or with a training step, as the `loaders` command does.

    It takes batches from the loader, which therefore moves on. Measure a loader that you do not train with, or save its
    state first. With a `step` on several ranks, call it on all of them.

    Args:
        loader: A `Loader`, or what `get_data` returns.
        step: Your training step, which takes one batch. It runs in short turns on real batches and on repeated ones,
            and the difference is what loading costs.
        steps: The number of steps to time, over as many epochs as it takes. The default is one epoch, or with a `step`
            a few seconds.
        step_time: Imitates a model whose steps take so many seconds. It cannot go with `step`.
        step_python: The share of each imitated step that runs Python. The rest sleeps.
        synthetic: Whether to hand out the first batch again and again, and load nothing. It cannot go with `step`.
        spelling: What the advice calls the settings, for a program with flags of its own. The keys may be `step`,
            `steps`, `workers`, `processes`, `cache`, `budget`, `prepare`, `uint8` and `batch_size`.

    Raises:
        SettingError: An argument cannot be used, or cannot go with another.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.diagnostics import measure

        loader = Loader(demo_folder(), 32, image_size=64)
        print(f"{measure(loader).samples_per_second:,.0f} samples/s")

        with_model = measure(loader, lambda batch: batch["image"].square().mean(), steps=8)
        print(with_model.model["lost_share"], with_model.advice)
        ```
    """
    feed = feed_of(loader)
    names = {"step": "step", "steps": "steps", **loader._setting_names._asdict(), **(spelling or {})}
    if steps is not None:
        checks.whole_number("steps", steps)
    checks.number("step_time", step_time or 0, 0)
    checks.share("step_python", step_python)
    if step_python and not step_time:
        raise SettingError("step_python is a share of step_time, so give that too")
    has_step = step is not None
    if has_step and not callable(step):
        raise SettingError(f"step must be a function that takes a batch, not {step!r}; a number of steps is steps=")
    if has_step and (step_time or synthetic):
        raise SettingError("step cannot go with step_time or synthetic")
    if has_step and feed.repeats_one_batch:
        raise SettingError(
            f"{names['step']} compares real data with synthetic, so the loader must not be on SyntheticData"
        )

    batch, first = time_first_batch(loader)
    is_pair = not isinstance(batch, dict) and feed.collate is None
    entries = {name: form_of(entry) for name, entry in entries_of(batch, is_pair)}
    if not synthetic:
        batch = None  # It is not needed again, and may be large.
    model = None
    if step is not None:
        comparison = Comparison(loader, step)
        timing = comparison.run(steps)
        model = comparison.figures()
    else:
        steps = steps or len(loader)
        timing = time_steps(loader, steps, step_time, step_python, batch)
        if synthetic:  # The loader was idle, and has counted nothing.
            timing.totals.update(steps=steps, samples=steps * first["samples"])

    figures = _figures(timing)
    if has_step or step_time:  # With no step, all of the time is spent waiting, so there is nothing to judge.
        figures.update(_verdict(timing, model, loader._cursor.feed, names))
    return Measurement(first["seconds"], int(first["samples"]), entries, model=model, **figures)


def _figures(timing: Timing) -> dict[str, Any]:
    """Returns a measurement's attributes on the timed steps."""
    totals = timing.totals
    milliseconds = np.percentile(timing.latencies, (50, 95, 100)) * 1000
    return {
        **{name: totals[name] for name in ("steps", "samples", "cached", "replaced", "truncated", "seconds")},
        "samples_per_second": totals["samples"] / totals["seconds"],
        "step_latency_ms": dict(zip(("median", "p95", "max"), milliseconds.tolist())),
        "stage_seconds": {stage: totals[stage] for stage in STAGES},
    }


def _verdict(timing: Timing, model: dict[str, float] | None, feed: Feed, names: dict[str, str]) -> dict[str, Any]:
    """Returns a measurement's attributes on the bottleneck. `names` are what the advice calls the settings."""
    lost_share = None
    no_advice = KEEPS_UP
    if model:
        lost_share = model["lost_share"]
        if NEGLIGIBLE <= lost_share < model["lost_share_margin"]:
            lost_share = 0.0
            no_advice = f"nothing yet: the loss is within the noise, so measure more {names['steps']}"
    spelling = SettingNames._make(names[setting] for setting in SettingNames._fields)
    report = make_report(timing.warm_totals, feed, spelling, lost_share)
    return {
        "waiting_share": report["waiting_share"],
        "bottleneck": report.bottleneck,
        "reason": report.reason,
        "advice": report.advice or [no_advice],
    }
