"""Times a loader by itself, or beside an imitated model."""

from __future__ import annotations

import itertools
from time import perf_counter, sleep, thread_time
from typing import Any, Dict, Iterator, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from loaders.cache.prepare import Preparable
from loaders.devices.cuda import wait_for_gpu
from loaders.running.report import difference

Totals = Dict[str, float]  # what `Meter.totals()` gives, and the "seconds" on the clock


class Timing(NamedTuple):
    """The timed span of a run."""

    latencies: list[float]  # the seconds from each batch to the next
    totals: Totals  # what the loader added to its totals in that span
    warm_totals: Totals  # the same, without the waits for first batches


def totals_of(loader: Preparable) -> Totals:
    """Returns the loader's totals so far."""
    return {**loader._cursor.meter.totals(), "seconds": perf_counter()}


def totals_since(earlier: Totals, loader: Preparable) -> Totals:
    """Waits for the devices, and returns what the loader has added to its earlier totals."""
    wait_for_devices()
    totals = difference(totals_of(loader), earlier)
    # The loader notes a step only when it is asked for the next batch, and does not see the wait for the devices.
    totals["stepping"] = totals["seconds"] - totals["waiting"]
    return totals


def endless(loader: Any) -> Iterator[Any]:
    """Returns the loader's batches, epoch after epoch."""
    return itertools.chain.from_iterable(itertools.repeat(loader))


def wait_for_devices() -> None:
    """Waits for queued work. A step may use a GPU even if its batches arrive on the CPU."""
    wait_for_gpu()
    if torch.backends.mps.is_available():
        torch.zeros(1, device="mps").cpu()


def time_first_batch(loader: Any) -> tuple[Any, Totals]:
    """Returns the loader's next batch, and what that added to its totals.

    It puts the loader back, so that each sample that is timed later is also made in the timed span.
    """
    start = loader._cursor.position
    before = totals_of(loader)
    batch = next(iter(loader))
    totals = totals_since(before, loader)
    loader._cursor.move_to(start)
    return batch, totals


def time_steps(loader: Preparable, steps: int, step_time: float | None, python_share: float, repeated: Any) -> Timing:
    """Times so many steps. With a `repeated` batch in the place of None, the loader itself stays idle."""
    batches = endless(loader) if repeated is None else itertools.repeat(repeated)
    with tqdm(total=steps, unit="step", desc="loading", leave=False, disable=None) as progress:
        start = warm = totals_of(loader)
        clock = [start["seconds"]]
        for step, _ in zip(range(steps), batches):
            clock.append(perf_counter())
            if step == 0 and steps > 1:  # With one step, the first wait is all that there is to go by.
                warm = totals_of(loader)
            progress.update()
            if step_time:
                _imitate_step(step_time, python_share)
        return Timing(
            totals=totals_since(start, loader),
            warm_totals=totals_since(warm, loader),
            latencies=np.diff(clock).tolist(),
        )


def _imitate_step(seconds: float, python_share: float) -> None:
    """Runs Python and then sleeps, as a step launches a model's kernels and then waits for the device."""
    end = thread_time() + seconds * python_share
    while thread_time() < end:
        sum(range(100))
    sleep(seconds * (1 - python_share))
