"""Finds what holds a loader up, from its totals over some stretch of time."""

from __future__ import annotations

import dataclasses
from functools import cached_property, lru_cache
from typing import Mapping

from loaders.fields.stats import STAGES
from loaders.parallel.cpus import default_workers

NEGLIGIBLE = 0.02  # of the run's time

_WORK = {
    "decoding": ("decode", "resize"),
    "transform": ("transform",),
    "tokenizing": ("tokenize",),
    "copying": ("read", "write", "generate", "cache"),
}
_FEWEST_LOOKS = 3
_GIL_SHARE, _STORAGE_SHARE = 0.3, 0.4  # Each is named once it takes so much of the workers' time.
# With no idle core, a worker may stand in line this many times as long as it runs. Only longer waits are for storage.
_LONGEST_LINE = 20

# This rank's share. Finding it takes longer than all the rest of a report.
usable_cpus = lru_cache(maxsize=None)(default_workers)


@dataclasses.dataclass
class Diagnosis:
    """`totals` are differences of `Cursor.totals()`.

    lost: the share of time that loading cost, if that was measured against synthetic data.
    """

    totals: Mapping[str, float]
    lost: float | None = None

    @property
    def cpus(self) -> int:
        return usable_cpus(processes=True)

    @property
    def waited(self) -> float:
        """`waiting` also holds waits for a GPU, and on an IPU `loading` is timed in another process."""
        return min(self.totals["waiting"], self.totals["loading"])

    @property
    def seconds(self) -> float:
        return self.totals["waiting"] + self.totals["stepping"]

    @property
    def waiting_share(self) -> float:
        return share(self.waited, self.seconds)

    @cached_property
    def stage_shares(self) -> dict[str, float]:
        seconds = {stage: self.totals[stage] for stage in (*STAGES, "encode")}
        return {stage: share(each, sum(seconds.values())) for stage, each in seconds.items()}

    @property
    def used_cores(self) -> float:
        """On average, by this process or by its workers."""
        return max(self.totals["process"], self.totals["computing"]) / (self.totals["clock"] or 1)

    @property
    def crowding(self) -> float:
        """0 if a core was idle on average, and 1 if none ever was. A container's quota can run out among idle cores."""
        return share(1 - min(self.totals["idle"] / (self.totals["clock"] or 1), self.cpus - self.used_cores), 1)

    @property
    def stalled_share(self) -> float:
        """Of the workers' time, that in which they did not run: they waited for a core, the GIL or storage."""
        return share(self.totals["busy"] - self.totals["computing"], self.totals["busy"])

    @property
    def gil_share(self) -> float:
        if self.totals["gil_looks"] < _FEWEST_LOOKS:
            return 0.0
        # On a crowded machine the GIL is also found held when its holder has only lost its core. So the looks are
        # believed less, the more of the process's CPU time went to work on pixels, which needs no GIL.
        on_pixels = (self.share_of("decoding") + self.stage_shares["write"]) * self.totals["computing"]
        belief = 1 - self.crowding * share(on_pixels, self.totals["process"])
        return min(self.stalled_share, belief * self.totals["gil_held"] / self.totals["gil_looks"])

    @property
    def core_share(self) -> float:
        """An upper estimate. Nobody waits for a core while one is idle."""
        in_line = _LONGEST_LINE * (1 - self.stalled_share) * self.crowding
        return min(self.stalled_share - self.gil_share, in_line)

    @property
    def storage_share(self) -> float:
        reading = share(self.totals["read"] + self.totals["cache"], self.totals["busy"])
        return min(reading, self.stalled_share - self.gil_share - self.core_share)

    @cached_property
    def bottleneck(self) -> str | None:
        lost = self.waiting_share if self.lost is None else self.lost
        if lost < NEGLIGIBLE:
            return None
        if self.waiting_share < lost / 2:
            return "contention"
        if self.totals["encode"] > self.waited / 2:
            return "encoders"
        if self.totals["busy"] < self.waited / 2:  # For most of the wait, no worker was at work.
            return "handover"
        if self.storage_share >= max(_STORAGE_SHARE, self.gil_share):
            return "storage"
        if self.gil_share >= _GIL_SHARE:
            return "gil"
        return max(_WORK, key=self.share_of)

    def share_of(self, work: str) -> float:
        return sum(self.stage_shares[stage] for stage in _WORK[work])


def share(part: float, whole: float) -> float:
    return min(1.0, max(0.0, part / whole)) if whole > 0 else 0.0
