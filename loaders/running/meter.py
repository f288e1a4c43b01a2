"""Times a training loop's waits and steps, and gives a loader its `stats` and `report()`."""

from __future__ import annotations

import contextlib
import uuid
from time import perf_counter, process_time
from typing import Any

import psutil

from loaders.errors import SettingError
from loaders.fields.stats import Stats
from loaders.running.advice import LOADER
from loaders.running.report import COUNTED, Report, difference, make_report

_PAUSE_SECONDS, _PAUSE_STEPS = 2.0, 20  # A step that is longer than both is validation, a checkpoint or compiling.


class Meter:
    """The cursor tells it when the loop asks for a batch, and when it gets one."""

    def __init__(self) -> None:
        self.stats = Stats()
        self.run = uuid.uuid4()  # Reports carry it, since only those of one loader can be compared.
        self.at_first_batch: dict[str, float] | None = None  # the totals
        self._steps = 0
        self._stepping = self._paused = self._last_step = 0.0  # the caller's seconds with its batches
        self._asked = self._handed = 0.0

    def loop_starts(self) -> None:
        self._asked = perf_counter()

    def delivers(self, stats: Stats) -> None:
        self.stats.add(stats)
        self._handed = perf_counter()
        self.stats.waiting += self._handed - self._asked
        self._steps += 1
        if self.at_first_batch is None:
            self.at_first_batch = self.totals()

    def loop_returns(self) -> None:
        self._asked = perf_counter()
        self._note_step(self._asked - self._handed)

    def totals(self) -> dict[str, float]:
        """All that a report rests on. Each only grows, so the difference of two describes the time between them."""
        own = {"steps": self._steps, "stepping": self._stepping, "paused": self._paused}
        clocks = {"clock": perf_counter(), "process": process_time(), "idle": _idle_core_seconds()}
        return {**vars(self.stats), **own, **clocks}

    def _note_step(self, seconds: float) -> None:
        if seconds > _PAUSE_SECONDS and seconds > _PAUSE_STEPS * self._last_step:
            self._stepping += self._last_step
            self._paused += seconds - self._last_step
        else:
            self._stepping += seconds
        self._last_step = seconds


def _idle_core_seconds() -> float:
    """Of the whole machine. A sandbox may hide them, and its cores then count as busy."""
    with contextlib.suppress(OSError):
        times = psutil.cpu_times()
        return times.idle + getattr(times, "iowait", 0.0)
    return 0.0


class Reporting:
    """A loader's `stats` and `report()`."""

    _cursor: Any
    _spelling = LOADER

    @property
    def stats(self) -> Stats:
        """Counts and times over the batches that this rank has delivered. They are not part of saved state.

        It is one object, which changes with each batch. `report()` says what its figures mean.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            next(iter(loader))
            assert loader.stats.samples == 32
            ```
        """
        stats: Stats = self._cursor.meter.stats
        return stats

    def report(self, since: Report | None = None) -> Report:
        """Says whether training waits for data on this rank, why, and what to change.

        It changes nothing, and may be called at any time, also inside the loop. The times leave out the wait for the
        loader's first batch, whatever happens between two loops over it, and pauses within one, as for validation. A
        pause is a step that takes over 2 seconds and over 20 times as long as the one before.

        Args:
            since: An earlier report of this loader, to cover only what came after it. By default the report covers
                the whole run.

        Returns:
            A dict of plain numbers for a logger, which prints as text.

        Raises:
            SettingError: If `since` is not a report of this loader.
            StateError: If a rebuilt copy delivers the batches, as after `accelerator.prepare(get_data(...))`.

        Example:
            ```python
            import time

            from loaders import Loader, demo_folder

            loader, report = Loader(demo_folder(), 32, image_size=64), None
            for epoch in range(2):
                for batch in loader:
                    time.sleep(0.01)  # Your training step goes here.
                report = loader.report(since=report)
                print(epoch, report["waiting_share"])
            print(loader.report())
            ```
        """
        cursor = self._cursor
        cursor.check_counts_deliveries("how long they were waited for")
        if since is not None and getattr(since, "_run", None) != cursor.meter.run:
            raise SettingError(f"since must be an earlier report() of this same loader, not {since!r:.60}")
        now = cursor.meter.totals()
        # The first batch adds to the counts, but its times are those of starting up.
        start = {**(cursor.meter.at_first_batch or now), **dict.fromkeys(COUNTED, 0)}
        if since is not None and since._totals["steps"]:
            start = since._totals
        report = make_report(difference(now, start), cursor.feed, self._spelling)
        report._run, report._totals = cursor.meter.run, now
        return report
