"""The interface of whatever fills batches."""

from __future__ import annotations

import abc
from typing import Any, Callable, Generator, Iterable, Mapping

import torch

from loaders.engine.batch import Batch, Entry, EntryName, text_entry
from loaders.engine.memory import Allocate
from loaders.engine.stats import Stats
from loaders.images.format import PixelFormat
from loaders.plan.arrangement import Arrangement
from loaders.plan.steps import Slots

FillRows = Callable[[range], Stats]


class Producer(abc.ABC):
    """Picklable and safe on many threads. A row's content depends on its slot alone."""

    arrangement: Arrangement
    rows_per_task = 4
    repeats_one_batch = False

    @property
    @abc.abstractmethod
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        """Of the entries that hold pixels."""

    @abc.abstractmethod
    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        """The tensors that it fills."""

    @abc.abstractmethod
    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        """Draws the whole batch's randomness, and returns the function that workers call on its rows."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """The data and settings that saved state must match, as plain JSON values."""

    @abc.abstractmethod
    def for_transfer(self) -> Producer:
        """The same samples with uint8 pixels, where a device can finish converting them."""

    def begin(self) -> None:
        """On the caller's thread, before each pass."""
        return

    def complete(self, batch: Batch, bucket: int) -> None:
        """On the caller's thread, once the workers have filled a batch."""
        return

    def read_ahead(self, groups: Iterable[Slots], samples_ahead: int) -> Generator[Slots, None, None]:
        """The same groups. Slow storage is asked for them before they are passed on."""
        yield from groups

    def fetched(self, slots: Slots) -> Any:
        """What has been read ahead of these, for a worker process's `take_fetched`."""
        return None

    def take_fetched(self, fetched: Any) -> None:
        return

    def share_out(self) -> None:
        """In a worker process: gives up whatever is too large to hold in every one."""
        return

    def describe(self, sample: int) -> str:
        """For an error message."""
        return f"sample {sample}"

    def review(self, batch: Batch) -> Batch:
        """Sees each finished batch of a run in order, and may stop the run."""
        return batch

    @property
    def row_bytes(self) -> int:
        """In the first bucket."""
        return sum(entry.nbytes for entry in self.entries(0).values())

    def empty_batch(self, slots: Slots, allocate: Allocate) -> Batch:
        rows = len(slots)
        known = vars(self).setdefault("_entries", {})
        if slots.bucket not in known:
            known[slots.bucket] = {**self.entries(slots.bucket), "valid": Entry((), torch.bool)}
        entries = known[slots.bucket]
        with torch.inference_mode(False):  # other threads cannot write to inference tensors
            tensors = {name: allocate((rows, *shape), dtype) for name, (shape, dtype) in entries.items()}
        tensors["valid"].numpy()[:] = slots.valid
        return Batch(tensors, [""] * rows, [""] * rows, Stats(samples=rows))


def caption_entries(text_lengths: Mapping[str, int], details: bool) -> dict[EntryName, Entry]:
    """Without `details`, as for the drop-in interfaces, there are only tokens."""
    entries = {
        text_entry(kind, name): Entry((length,), torch.int64)
        for name, length in text_lengths.items()
        for kind in (("tokens", "attention_mask") if details else ("tokens",))
    }
    if details:
        entries.update({"caption_dropped": Entry((), torch.bool), "source_index": Entry((), torch.int64)})
    return entries
