"""A torch DataLoader over a feed, for CPUs and GPUs."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from loaders.cache.prepare import Preparable
from loaders.compat.sampler import PlanSampler
from loaders.devices.cpu import HostDevice
from loaders.running.cursor import Cursor


class TorchDataLoader(Preparable, DataLoader):
    """Yields [tokens, images]. Its dataset, sampler and worker count serve frameworks that rebuild it."""

    def __init__(self, device: HostDevice, dataset: Any, cursor: Cursor) -> None:
        self._cursor = cursor
        self._device = device
        super().__init__(dataset, cursor.feed.batch_size, sampler=PlanSampler(dataset, cursor), drop_last=True)
        self.num_workers = cursor.feed.workers  # set afterwards, or torch warns of processes that never start

    def __iter__(self) -> Any:
        batches = self._cursor.deliver(self._device.epoch)
        return (batch.as_pair() for batch in batches)
