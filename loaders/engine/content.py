"""The interface of what a sample's files become: pictures, or latents."""

from __future__ import annotations

import abc
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, Sequence

from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent
from loaders.images.format import PixelFormat
from loaders.plan.steps import Slots
from loaders.sources.index import Index


class Pick(NamedTuple):
    """A row of a batch, and the sample that is to fill it."""

    row: int
    of: Index
    place: int


# By row. DamagedContent has the file's name in its message.
Failures = Dict[int, Exception]
# It takes several rows, in rising order, so that each step can be done for all of them while its code is in the CPU.
WriteRows = Callable[[Sequence[Pick], Stats], Failures]


def note_failure(failures: Failures, row: int, error: Exception) -> bool:
    """Says whether it ends the run. Later rows are then left alone: each might wait for retries."""
    is_damage = isinstance(error, DamagedContent)
    failures[row] = DamagedContent(str(error)) if is_damage else error  # its traceback would keep the whole batch
    return not is_damage


class Content(abc.ABC):
    formats: Mapping[str, PixelFormat]
    takes_turns = False  # see loaders.parallel.turns

    @abc.abstractmethod
    def entries(self, shape: Any, details: bool) -> dict[EntryName, Entry]:
        """The tensors that it fills for a bucket of this shape."""

    @abc.abstractmethod
    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRows:
        """Draws the whole batch's randomness."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """The settings that saved state must match."""

    def complete(self, batch: Batch, shape: Any) -> None:
        """On the caller's thread: whatever the workers could not do."""
        return

    def for_transfer(self) -> Content:
        return self

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        """The buckets whose samples can be made to fit `shape`, the best first."""
        return ()
