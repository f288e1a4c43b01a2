"""Delivers batches to a CUDA GPU, copying the next one while the model works on this one."""

from __future__ import annotations

import contextlib
from typing import Generator, Mapping, Sequence

import torch

from loaders.devices.cpu import HostDevice
from loaders.errors import DeviceError
from loaders.images.format import PixelFormat
from loaders.plan.steps import Position
from loaders.running.builder import Batch
from loaders.running.feed import Feed


def cuda_is_available() -> bool:
    return torch.cuda.is_available()


def wait_for_gpu() -> None:
    torch.cuda.synchronize()


class CudaDevice(HostDevice):
    def __init__(self, index: int | None) -> None:
        if not cuda_is_available():
            raise DeviceError(f"device cuda was asked for, but torch {torch.__version__} finds no CUDA GPU")
        if index is not None and index >= torch.cuda.device_count():
            raise DeviceError(f"device cuda:{index} was asked for, but torch finds {torch.cuda.device_count()} GPUs")
        self._index = index
        self.name = "cuda" if index is None else f"cuda:{index}"

    def _stream(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        # Looked up now: the script may call torch.cuda.set_device() after building the loader.
        index = torch.cuda.current_device() if self._index is None else self._index
        copier = _Copier(index, feed.builder.pixel_formats)
        with contextlib.closing(feed.for_transfer.fill(feed.slots_onward(start), copier.allocate_pinned)) as staged:
            copies = map(copier.start, staged)
            current = next(copies, None)
            while current is not None:
                if current[0].leads_on:  # The next epoch's batches are checked for changes once it has begun.
                    yield copier.hand_over(*current)
                    current = next(copies, None)
                    continue
                try:
                    upcoming = next(copies, None)
                except Exception:
                    yield copier.hand_over(*current)  # the failure belongs to the step after this one
                    raise
                yield copier.hand_over(*current)
                current = upcoming


class _Copier:
    def __init__(self, index: int, formats: Mapping[str, PixelFormat]) -> None:
        self._device = torch.device("cuda", index)
        self._side_stream = torch.cuda.Stream(self._device)
        self._formats = formats

    def allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """torch caches pinned blocks, and reuses one only after the copies that read it have finished."""
        with torch.cuda.device(self._device):  # or every rank would open a context on GPU 0
            return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)

    def start(self, staged: Batch) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.stream(self._side_stream):
            batch = staged.map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True))
            for name, pixels in self._formats.items():
                batch.tensors[name] = pixels.from_bytes(batch.tensors[name])
            return batch, self._side_stream.record_event()

    def hand_over(self, batch: Batch, ready: torch.cuda.Event) -> Batch:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(ready)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            # Without this, the side stream may reuse the memory while the model's queued kernels still read it.
            tensor.record_stream(stream)
            return tensor

        return batch.map_tensors(claim)
