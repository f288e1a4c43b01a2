"""`Driver`: what the code that runs a loader's loop needs of it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from loaders.running.ranks import Ranks


class TrainerRanks(NamedTuple):
    """How a trainer shares the data among its processes."""

    ranks: Ranks
    peers: Sequence[int]  # the global ranks whose loaders must agree


class Driver:
    """A loop of the user's own, which needs nothing. Each training framework has a subclass."""

    accelerator: Any = None  # that gathers the loop's metrics
    repeats_first_epoch = False
    counts_steps = False  # It takes `len(loader)` batches for an epoch, wherever the loader's own epochs end.

    def attached(self) -> Driver:
        """Sets the trainer up for a loader that it calls itself, and returns this driver."""
        return self

    def ranks(self) -> TrainerRanks | None:
        """Returns how the trainer shares the data, or None if it does not say."""
        return None

    def loader_epoch(self, epoch: int, steps: int) -> int:
        """Returns the epoch that a loader of so many steps must have reached when the driver names its own."""
        return epoch


class InHook(Driver):
    """A loop of the user's own that runs inside a trainer, and so has that one's ranks."""

    def __init__(self, outer: Driver) -> None:
        self._outer = outer

    def ranks(self) -> TrainerRanks | None:
        return self._outer.ranks()
