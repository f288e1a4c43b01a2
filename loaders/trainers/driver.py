"""`Driver`: what the code that runs a loader's loop needs of it."""

from __future__ import annotations

from typing import Any, Sequence

from loaders.running.ranks import Ranks


class Driver:
    """A loop of the user's own, which needs nothing. Each training framework has a subclass."""

    accelerator: Any = None  # that gathers the loop's metrics
    repeats_first_epoch = False
    counts_steps = False  # It takes `len(loader)` batches for an epoch, wherever the loader's own epochs end.

    def attached(self) -> Driver:
        """Sets the trainer up for a loader that it calls itself, and returns this driver."""
        return self

    def ranks(self) -> tuple[Ranks, Sequence[int]] | None:
        """Returns this process's place among those that share the data, and the global ranks that must agree."""
        return None

    def loader_epoch(self, epoch: int, steps: int) -> int:
        """Returns the epoch that a loader of so many steps must have reached when the driver names its own."""
        return epoch


class InHook(Driver):
    """A loop of the user's own that runs inside a trainer, and so has that one's ranks."""

    def __init__(self, outer: Driver) -> None:
        self._outer = outer

    def ranks(self) -> tuple[Ranks, Sequence[int]] | None:
        return self._outer.ranks()
