"""What Lightning's `Trainer` needs of a loader."""

from __future__ import annotations

import math
from typing import Any

from loaders.running.ranks import Ranks
from loaders.trainers.driver import Driver, TrainerRanks


class LightningDriver(Driver):
    """A loop that Lightning's `Trainer` runs."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.repeats_first_epoch = trainer.overfit_batches > 0

    def ranks(self) -> TrainerRanks | None:
        """Returns those that a DataLoader's sampler would get. Under tensor parallelism, processes share a rank."""
        sampling = self._trainer.distributed_sampler_kwargs
        if not sampling:
            return None
        ranks = Ranks(sampling["rank"], sampling["num_replicas"])
        return TrainerRanks(ranks, peers=range(self._trainer.world_size))

    def loader_epoch(self, epoch: int, steps: int) -> int:
        """Returns how many epochs the loader has passed when Lightning begins this one of its own.

        The shorter of two loaders is cycled, and so passes several in each of Lightning's. Counting them keeps its
        order after a restore at an epoch's end, which brings back only that epoch's number.
        """
        longest = self._trainer.num_training_batches
        if not self._trainer.training or longest == math.inf:
            return epoch
        return epoch * max(1, math.ceil(longest / steps))
