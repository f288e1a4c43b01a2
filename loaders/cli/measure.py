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
from loaders.running.report import COUNTED, difference

_MEMORY_LOOK_SECONDS = 0.05


class Timing(NamedTuple):
    """The timed span of a run."""

    latencies: list[float]  # from each batch to the next
    seconds: float
    totals: dict[str, float]  # the loader's, over that span
    waits: dict[str, float]  # the same, without the waits for first batches


def endless(loader: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def stop_workers(loader: Any) -> None:
    """Drops what was prefetched. The next iterator goes on from the same step."""
    loader._cursor.move_to(loader._cursor.position)


def wait_for_devices() -> None:
    """A step may use a GPU even if its batches arrive on the CPU."""
    wait_for_gpu()
    if torch.backends.mps.is_available():
        torch.zeros(1, device="mps").cpu()


def first_batch(loader: Any) -> tuple[Any, float]:
    """With its seconds. The loader is put back, so that every timed sample is also made inside the timed span."""
    start, asked = loader._cursor.position, perf_counter()
    batch = next(iter(loader))
    wait_for_devices()
    seconds = perf_counter() - asked
    loader._cursor.move_to(start)
    return batch, seconds


def measure(
    loader: Any, steps: int, step_time: float | None = None, python_share: float = 0.0, repeated: Any = None
) -> Timing:
    """With a `repeated` batch, the loader itself stays idle."""
    batches = endless(loader) if repeated is None else itertools.repeat(repeated)
    with tqdm(total=steps, unit="step", desc="loading", leave=False, disable=None) as progress:
        start, clock = loader._cursor.meter.totals(), [perf_counter()]
        for _ in itertools.islice(batches, steps):
            clock.append(perf_counter())
            if len(clock) == 2:
                at_first_batch = loader._cursor.meter.totals()
            progress.update()
            if step_time:
                _imitate_step(step_time, python_share)
        wait_for_devices()
        seconds, end = perf_counter() - clock[0], loader._cursor.meter.totals()
    totals = difference(end, start)
    if repeated is not None:
        totals.update(steps=steps, samples=steps * rows_in(repeated))
    if steps == 1:  # Its first batch is all that there is to go by.
        return Timing([clock[1] - clock[0]], seconds, totals, {**totals, "stepping": seconds - totals["waiting"]})
    waits = {**difference(end, at_first_batch), **{name: totals[name] for name in COUNTED}}
    # The loader notes a step only when it is asked for the next batch.
    waits["stepping"] = seconds - (clock[1] - clock[0]) - waits["waiting"]
    return Timing(np.diff(clock).tolist(), seconds, totals, waits)


def _imitate_step(seconds: float, python_share: float) -> None:
    """Python launches a model's kernels, holding the GIL, and then waits for the device."""
    end = thread_time() + seconds * python_share
    while thread_time() < end:
        sum(range(100))
    sleep(seconds * (1 - python_share))


class PeakMemory:
    """Looks at this process's resident memory throughout a `with` block, since not every system keeps the peak."""

    def __enter__(self) -> PeakMemory:
        self._process, self._peak, self._ended = psutil.Process(), 0, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(_MEMORY_LOOK_SECONDS):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def megabytes(self) -> float:
        """With the memory that its children (workers, poptorch's fetcher) hold privately now."""
        total = max(self._peak, self._process.memory_info().rss)
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                total += child.memory_full_info().uss
        return total / 1e6
