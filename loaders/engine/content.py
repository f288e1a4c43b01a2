"""The interface of what a sample's files become: pictures, or latents."""

from __future__ import annotations

import abc
from typing import Any, Callable, Iterable, Mapping, Sequence

from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.stats import Stats
from loaders.images.format import PixelFormat
from loaders.plan.steps import Slots
from loaders.sources.index import Index

# (row, the sample's index, its place there, stats). It raises DamagedContent with the file's name in the message.
WriteRow = Callable[[int, Index, int, Stats], None]


class Content(abc.ABC):
    formats: Mapping[str, PixelFormat]

    @abc.abstractmethod
    def entries(self, shape: Any, details: bool) -> dict[EntryName, Entry]:
        """The tensors that it fills for a bucket of this shape."""

    @abc.abstractmethod
    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRow:
        """Draws the whole batch's randomness."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """The settings that saved state must match."""

    def for_transfer(self) -> Content:
        return self

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        """The buckets whose samples can be made to fit `shape`, the best first."""
        return ()
