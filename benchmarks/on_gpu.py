"""Each loader as it delivers into a GPU's memory, and the loops that take the batches there."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Iterator

import torch
import torchvision

from benchmarks import ours
from benchmarks.harness import Build
from benchmarks.stock import StockDataset, in_torch_loader
from benchmarks.with_torchvision import TorchvisionDataset


def describe_gpu() -> str:
    return torch.cuda.get_device_name()


def our_loader(folder: Path, size: int, batch_size: int, workers: int, **changes: Any) -> Any:
    return ours.loader(folder, size, batch_size, workers=workers, drop_last=True, device="cuda", **changes)


def our_cached_loader(*arguments: Any, **changes: Any) -> Any:
    loader = our_loader(*arguments, **changes)
    for _ in loader:
        pass
    return loader


class PinnedTorchLoader:
    """A torch DataLoader with pinned memory, whose batches the loop copies."""

    def __init__(self, folder: Path, size: int, batch_size: int, workers: int, stock: bool = False) -> None:
        dataset = (StockDataset if stock else TorchvisionDataset)(folder, size)
        self.loader, self.batches_at_once = in_torch_loader(dataset, batch_size, workers, pin_memory=True), workers

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        return ([tensor.cuda(non_blocking=True) for tensor in batch] for batch in self.loader)


class Resident:
    """One batch that is on the GPU already."""

    def __init__(self, _: Path, size: int, batch_size: int, workers: int) -> None:
        self.images = torch.randint(256, (batch_size, 3, size, size), dtype=torch.uint8, device="cuda")

    def __iter__(self) -> Iterator[tuple[None, torch.Tensor]]:
        return itertools.repeat((None, self.images))


class Arrival:
    """Takes batches as fast as they come. It waits for the one before, so that queued work does not count."""

    def __init__(self, build: Build) -> None:
        self.loader = build()
        self.batches_at_once = getattr(self.loader, "batches_at_once", 1)

    def __iter__(self) -> Iterator[tuple[None, torch.Tensor]]:
        earlier = torch.cuda.current_stream().record_event()
        for batch in self.loader:
            images = batch["image"] if isinstance(batch, dict) else batch[1]
            assert images.is_cuda and images.dtype == torch.uint8
            self.step(images)
            earlier.synchronize()
            earlier = torch.cuda.current_stream().record_event()
            yield None, images

    def step(self, images: torch.Tensor) -> None:
        pass


class Training(Arrival):
    """Trains a ResNet-50 in eager mode, and reads the loss at every step."""

    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self.batches_at_once = 1
        self.model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3, momentum=0.9)
        self.step(torch.randint(256, (build.arguments[2], 3, *[build.arguments[1]] * 2), device="cuda"))

    def step(self, images: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            scores = self.model((images / 255).contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(images), device="cuda"))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        loss.item()
