"""A torch DataLoader over a feed, for CPUs and GPUs, with the sampler that lets frameworks rebuild it."""

from __future__ import annotations

from typing import Any, Iterator

from torch.utils.data import DataLoader, Dataset, DistributedSampler

from loaders.cache.prepare import Preparable
from loaders.compat.items import SeededIndex
from loaders.devices.cpu import HostDevice
from loaders.resume.cursor import Cursor
from loaders.running.advice import GET_DATA


class TorchDataLoader(Preparable, DataLoader):
    """`get_data`'s loader of [tokens, images]. Its dataset, sampler and workers serve frameworks that rebuild it."""

    _setting_names = GET_DATA

    def __init__(self, device: HostDevice, dataset: Dataset, cursor: Cursor) -> None:
        self._cursor = cursor
        self._device = device
        super().__init__(dataset, cursor.feed.batch_size, sampler=PlanSampler(dataset, cursor), drop_last=True)
        self.num_workers = cursor.feed.workers  # Set any earlier, torch would warn of processes that never start.

    def __iter__(self) -> Any:
        batches = self._cursor.deliver(self._device.epoch)
        return (batch.as_pair() for batch in batches)


class PlanSampler(DistributedSampler):
    """Yields the samples of whole global steps, each with its seed.

    It does not take this rank's rows, since accelerate deals out the batches, and sharding must happen once.
    Lightning leaves a loader alone only if its sampler is a DistributedSampler.
    """

    def __init__(self, dataset: Dataset, cursor: Cursor) -> None:
        super().__init__(dataset, num_replicas=1, rank=0)
        self._cursor = cursor
        self._named_epoch: int | None = None  # by the last call of `set_epoch`
        self._named_before: int | None = None  # what that was when the last pass began
        self._exhausted_epoch: int | None = None  # that of the last pass, if it ran to its end

    def __len__(self) -> int:
        plan = self._cursor.feed.plan
        return len(plan) * plan.global_batch

    def __iter__(self) -> Iterator[int]:
        # Prefetching can exhaust a sampler during a mere peek. The framework then names the same epoch again.
        named_again = self._named_epoch is not None and self._named_epoch == self._named_before
        if self._exhausted_epoch is not None and not named_again:
            self._cursor.skip_to_epoch(self._exhausted_epoch + 1)
        self._named_before = self._named_epoch
        self._exhausted_epoch = None
        start = self._cursor.lend()
        for step in self._cursor.feed.steps(start):
            yield from map(SeededIndex, step.samples.tolist(), step.seeds.tolist())
            self._cursor.check_ranks_agree()
        self._exhausted_epoch = start.epoch

    def set_epoch(self, epoch: int) -> None:
        self._named_epoch = epoch
        self._cursor.skip_to_epoch(epoch)
