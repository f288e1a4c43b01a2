"""Each loader as it delivers into a GPU's memory, and the loops that take the batches there."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Iterator

import torch
import torchvision

from benchmarks import ours
from benchmarks.harness import Call, images_of
from benchmarks.stock import StockDataset, in_torch_loader
from benchmarks.with_torchvision import TorchvisionDataset


def describe(device: str) -> str:
    """Returns the name of the GPU, or exits if there is none."""
    if device == "cpu":
        return "NO GPU"
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA GPU")
    return torch.cuda.get_device_name()


def our_loader(folder: Path, size: int, batch_size: int, workers: int, **changes: Any) -> Any:
    return ours.loader(folder, size, batch_size, workers=workers, drop_last=True, **changes)


def our_cached_loader(*arguments: Any, **changes: Any) -> Any:
    """Returns our loader after the epoch that fills its cache."""
    loader = our_loader(*arguments, **changes)
    for _ in loader:
        pass
    return loader


class PinnedTorchLoader:
    """A torch DataLoader with pinned memory, whose batches the loop copies."""

    def __init__(
        self, folder: Path, size: int, batch_size: int, workers: int, device: str, stock: bool = False
    ) -> None:
        dataset = StockDataset(folder, size) if stock else TorchvisionDataset(folder, size)
        self.loader = in_torch_loader(dataset, batch_size, workers, pin_memory=device == "cuda")
        self.batches_at_once = workers
        self.device = device

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for batch in self.loader:
            yield [tensor.to(self.device, non_blocking=True) for tensor in batch]


class Resident:
    """One batch that is on the device already."""

    def __init__(self, _: Path, size: int, batch_size: int, workers: int, device: str) -> None:
        self.images = torch.randint(256, (batch_size, 3, size, size), dtype=torch.uint8, device=device)

    def __iter__(self) -> Iterator[tuple[None, torch.Tensor]]:
        return itertools.repeat((None, self.images))


class Arrival:
    """Takes batches as fast as they come. It waits for the one before, so that queued work does not count."""

    def __init__(self, make_loader: Call, device: str) -> None:
        self.loader = make_loader()
        self.device = device
        self.batches_at_once = getattr(self.loader, "batches_at_once", 1)

    def __iter__(self) -> Iterator[tuple[None, torch.Tensor]]:
        previous_event = None
        for batch in self.loader:
            images = images_of(batch)
            assert (images.device.type, images.dtype) == (self.device, torch.uint8)
            self.step(images)
            if previous_event:
                previous_event.synchronize()
            if images.is_cuda:
                previous_event = torch.cuda.current_stream().record_event()
            yield None, images

    def step(self, images: torch.Tensor) -> None:
        pass


class Training(Arrival):
    """Trains a ViT-B/32 in eager mode, and reads the loss at every step."""

    def __init__(self, make_loader: Call, device: str) -> None:
        super().__init__(make_loader, device)
        _, size, batch_size, _ = make_loader.arguments
        self.batches_at_once = 1
        self.model = torchvision.models.vit_b_32(image_size=size).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.step(torch.randint(256, (batch_size, 3, size, size), device=device))

    def step(self, images: torch.Tensor) -> None:
        with torch.autocast(self.device, torch.bfloat16, enabled=images.is_cuda):
            scores = self.model(images / 255)
            labels = torch.arange(len(images), device=self.device) % scores.shape[1]
            loss = torch.nn.functional.cross_entropy(scores, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        loss.item()
