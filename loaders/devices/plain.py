"""Delivers batches to any other device that torch has, such as Apple's GPU: each is made on the host, and copied."""

from __future__ import annotations

import contextlib
from typing import Generator

import torch

from loaders.devices.cpu import HostDevice
from loaders.errors import DeviceError
from loaders.plan.steps import Position
from loaders.running.batch import Batch
from loaders.running.builder import Builder
from loaders.running.feed import Feed


class TorchDevice(HostDevice):
    """The adapter for a device that needs nothing but `tensor.to`."""

    def __init__(self, device: torch.device) -> None:
        self.name = str(device)
        try:
            torch.zeros(1, device="cpu").to(self.name)
        except Exception as error:  # Each of torch's backends has its own way to say that it is absent.
            raise DeviceError(
                f"device {self.name} was asked for, but torch {torch.__version__} cannot use it: {_first_line(error)}"
            ) from error

    def check_batches(self, builder: Builder) -> None:
        """Refuses pixels of a type that the device cannot hold."""
        for dtype in {pixels.dtype for pixels in builder.pixel_formats.values()}:
            self._copy(torch.zeros(1, dtype=dtype, device="cpu"))

    def _stream(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        with contextlib.closing(super()._stream(feed, start)) as batches:
            yield from (batch.map_tensors(self._copy) for batch in batches)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor on the device. It waits for the copy, since a later batch uses the host's memory again."""
        try:
            return tensor.to(self.name)
        except TypeError as error:  # as for float64 on mps, or bfloat16 before macOS 14
            raise DeviceError(
                f"device {self.name} cannot hold {tensor.dtype}; choose another dtype=, or have the encoder return "
                f"another: {_first_line(error)}"
            ) from error


def _first_line(error: Exception) -> str:
    line, _, _ = str(error).partition("\n")
    return line[:200]
