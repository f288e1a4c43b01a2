"""Times a loader by itself, or beside an imitated model."""

from __future__ import annotations

import contextlib
import itertools
import threading
from time import perf_counter, sleep, thread_time
from typing import Any, Iterator, NamedTuple

import numpy as np
import psutil
import torch
from tqdm import tqdm

from loaders.cli.batches import rows_in
from loaders.devices.cuda import wait_for_gpu
from loaders.running.report import difference

_MEMORY_LOOK_SECONDS = 0.05


class Timing(NamedTuple):
    """The timed span of a run."""

    latencies: list[float]  # from each batch to the next
    totals: dict[str, float]  # the loader's over that span, and its "seconds"
    waits: dict[str, float]  # the same, without the waits for first batches


def totals_of(loader: Any) -> dict[str, float]:
    """Returns the loader's totals so far, with the time."""
    return {**loader._cursor.meter.totals(), "seconds": perf_counter()}


def totals_since(earlier: dict[str, float], loader: Any) -> dict[str, float]:
    """Waits for the devices, and returns what the loader has added to its earlier totals."""
    wait_for_devices()
    totals = difference(totals_of(loader), earlier)
    # The loader notes a step only when it is asked for the next batch, and does not see the wait for the devices.
    totals["stepping"] = totals["seconds"] - totals["waiting"]
    return totals


def endless(loader: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def stop_workers(loader: Any) -> None:
    """Drops what was prefetched. The next iterator goes on from the same step."""
    loader._cursor.move_to(loader._cursor.position)


def wait_for_devices() -> None:
    """Waits for queued work. A step may use a GPU even if its batches arrive on the CPU."""
    wait_for_gpu()
    if torch.backends.mps.is_available():
        torch.zeros(1, device="mps").cpu()


def first_batch(loader: Any) -> tuple[Any, float]:
    """Returns it with its seconds, and puts the loader back, so that each timed sample is made in the timed span."""
    start = loader._cursor.position
    before = totals_of(loader)
    batch = next(iter(loader))
    seconds = totals_since(before, loader)["seconds"]
    loader._cursor.move_to(start)
    return batch, seconds


def measure(loader: Any, steps: int, step_time: float | None, python_share: float, repeated: Any) -> Timing:
    """Times so many steps. With a `repeated` batch, the loader itself stays idle."""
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
        totals = totals_since(start, loader)
        waits = totals_since(warm, loader)
    if repeated is not None:
        totals.update(steps=steps, samples=steps * rows_in(repeated))
    return Timing(np.diff(clock).tolist(), totals, waits)


def _imitate_step(seconds: float, python_share: float) -> None:
    """Runs Python and then sleeps, as a step launches a model's kernels and then waits for the device."""
    end = thread_time() + seconds * python_share
    while thread_time() < end:
        sum(range(100))
    sleep(seconds * (1 - python_share))


class PeakMemory:
    """Looks at this process's resident memory throughout a `with` block, since not every system keeps the peak."""

    def __enter__(self) -> PeakMemory:
        self._process = psutil.Process()
        self._peak = 0
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(_MEMORY_LOOK_SECONDS):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def megabytes(self) -> float:
        """Returns the peak, plus what its children (workers, poptorch's fetcher) hold privately now."""
        total = max(self._peak, self._process.memory_info().rss)
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                total += child.memory_full_info().uss
        return total / 1e6
