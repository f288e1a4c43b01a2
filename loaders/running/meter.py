"""Times a training loop's waits and steps, and gives a loader its `stats` and `report()`."""

from __future__ import annotations

import uuid
from time import perf_counter, process_time
from typing import Any

from loaders.errors import SettingError
from loaders.fields.stats import Stats
from loaders.running.advice import Spelling
from loaders.running.report import COUNTED, Report, difference, make_report

# A step that is longer than both of these is validation, a checkpoint or compiling.
_PAUSE_SECONDS = 2.0
_PAUSE_STEPS = 20


class Meter:
    """Adds up a loop's waits and steps. The cursor tells it when the loop asks for a batch, and when it gets one."""

    def __init__(self) -> None:
        self.stats = Stats()
        self.run = uuid.uuid4()  # Reports carry it, since only those of one loader can be compared.
        self.at_first_batch: dict[str, float] = {}  # the totals
        self._steps = 0
        self._stepping = self._paused = self._last_step = 0.0  # the caller's seconds with its batches
        self._cpu_while_waiting = 0.0
        self._asked = self._cpu_when_asked = self._handed = 0.0

    def loop_starts(self) -> None:
        self._asked = perf_counter()
        self._cpu_when_asked = process_time()

    def delivers(self, stats: Stats) -> None:
        self.stats.add(stats)
        self._cpu_while_waiting += process_time() - self._cpu_when_asked
        self._handed = perf_counter()
        self.stats.waiting += self._handed - self._asked
        self._steps += 1
        if not self.at_first_batch:
            self.at_first_batch = self.totals()

    def loop_returns(self) -> None:
        self.loop_starts()
        step = self._asked - self._handed
        if step > max(_PAUSE_SECONDS, _PAUSE_STEPS * self._last_step):
            self._stepping += self._last_step
            self._paused += step - self._last_step
        else:
            self._stepping += step
        self._last_step = step

    def totals(self) -> dict[str, float]:
        """Returns all that a report rests on. Each only grows, so the difference of two covers the time between."""
        return {
            **vars(self.stats),
            "steps": self._steps,
            "stepping": self._stepping,
            "paused": self._paused,
            "cpu_while_waiting": self._cpu_while_waiting,
        }


class Reporting:
    """A loader's `stats` and `report()`."""

    _cursor: Any
    _spelling = Spelling()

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
        meter = cursor.meter
        if since is not None and getattr(since, "_run", None) != meter.run:
            raise SettingError(f"since must be an earlier report() of this same loader, not {since!r:.60}")
        now = meter.totals()
        # The first batch adds to the counts, but its times are those of starting up.
        start = {**(meter.at_first_batch or now), **dict.fromkeys(COUNTED, 0), "kept": 0}
        if since and since._totals["steps"]:
            start = since._totals
        report = make_report(difference(now, start), cursor.feed, self._spelling)
        report._run = meter.run
        report._totals = now
        return report
