"""`Meter`: times a training loop's waits and steps, for a loader's `stats` and `report()`."""

from __future__ import annotations

import uuid
from time import perf_counter, process_time

from loaders.errors import SettingError
from loaders.fields.stats import Stats
from loaders.running.advice import SettingNames
from loaders.running.feed import Feed
from loaders.running.report import COUNTED, Report, difference, make_report

# A step that is longer than both of these is validation, a checkpoint or compiling.
_PAUSE_SECONDS = 2.0
_PAUSE_STEPS = 20


class Meter:
    """Adds up a loop's waits and steps. The cursor tells it when the loop asks for a batch, and when it gets one."""

    def __init__(self) -> None:
        self.stats = Stats()
        self._id = uuid.uuid4()  # Reports carry it, since only those of one loader can be compared.
        self._totals_at_first_batch: dict[str, float] = {}
        self._steps = 0
        # The caller's seconds with its batches: in steps, in pauses, and in its last step.
        self._stepping = 0.0
        self._paused = 0.0
        self._last_step = 0.0
        self._cpu_while_waiting = 0.0
        # What the clocks showed when the loop last asked for a batch, and when it last got one.
        self._asked_at = 0.0
        self._cpu_when_asked = 0.0
        self._handed_at = 0.0

    def loop_starts(self) -> None:
        """Notes that a loop asks for its first batch."""
        self._asked_at = perf_counter()
        self._cpu_when_asked = process_time()

    def delivers(self, stats: Stats) -> None:
        """Notes that the loop gets a batch, which has these `stats`."""
        self.stats.add(stats)
        self._cpu_while_waiting += process_time() - self._cpu_when_asked
        self._handed_at = perf_counter()
        self.stats.waiting += self._handed_at - self._asked_at
        self._steps += 1
        if not self._totals_at_first_batch:
            self._totals_at_first_batch = self.totals()

    def loop_returns(self) -> None:
        """Notes that the loop has taken its step, and asks for the next batch."""
        self.loop_starts()
        step = self._asked_at - self._handed_at
        is_pause = step > max(_PAUSE_SECONDS, _PAUSE_STEPS * self._last_step)
        if is_pause:  # It held a step too, which is taken to be as long as the last.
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

    def report(self, feed: Feed, spelling: SettingNames, since: Report | None) -> Report:
        """Returns the report on the time since an earlier one, or else on the whole run."""
        if since is not None and getattr(since, "_meter_id", None) != self._id:
            raise SettingError(f"since must be an earlier report() of this same loader, not {since!r:.60}")
        now = self.totals()
        if since and since._totals["steps"]:
            start = since._totals
        else:  # The first batch adds to the counts, but its times are those of starting up.
            start = {**(self._totals_at_first_batch or now), **dict.fromkeys(COUNTED, 0), "kept": 0}
        report = make_report(difference(now, start), feed, spelling)
        report._meter_id = self._id
        report._totals = now
        return report
