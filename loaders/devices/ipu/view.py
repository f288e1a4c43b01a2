"""This rank's plan, in the form of the dataset and sampler that poptorch's loader pulls from.

In the asynchronous modes all of it is pickled into poptorch's fetcher process, and the feed's threads run there.
Only tensors come back, so each chunk carries a third one, its notes.
"""

from __future__ import annotations

import ctypes
import itertools
import time
from multiprocessing.sharedctypes import RawValue
from typing import Any, Generator, Iterator, Sequence

import numpy as np
import torch

from loaders.errors import DeviceError
from loaders.fields.stats import Stats
from loaders.plan.steps import Position, Slots, regroup
from loaders.running.batch import Batch
from loaders.running.failures import MOST_BYTES, pack_error, unpack_error
from loaders.running.feed import Feed

# The columns of the notes.
_TAG = 0  # from the row's seed, to show that it is the plan's
_FAILED = 1  # The row is filler after an error.
_STATS = 2  # and all later ones. A chunk's first row has its `Stats`.

_STAT_TYPES = [type(value) for value in vars(Stats()).values()]
_NAP_SECONDS = 0.0005
_PATIENCE_SECONDS = 3.0


class _Mailbox(ctypes.Structure):
    """Shared by both processes: where the next pass starts, how far this one has got, and what stopped it."""

    _fields_ = (
        ("start", ctypes.c_uint64 * len(Position._fields)),
        ("restarting", ctypes.c_bool),
        ("rows_made", ctypes.c_uint64),
        ("error", ctypes.c_ubyte * MOST_BYTES),
    )


class PlanView(torch.utils.data.Dataset):
    """An endless stream of chunks, from `start` through all later epochs.

    poptorch gives its fetcher no way to tell an epoch's end from a restart. With no end, every pass is a restart.
    """

    def __init__(self, dataset: Any, feed: Feed, chunk_rows: int, start: Position) -> None:
        self._dataset = dataset
        self._feed = feed
        self._chunk_rows = chunk_rows
        self._mailbox: Any = RawValue(_Mailbox)
        self._chunks: Generator[list[torch.Tensor], None, None] | None = None
        self.start_at(start)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        """Public attributes are the dataset's, for reading and for writing."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._dataset, name, value)

    def __getitems__(self, offsets: Sequence[int]) -> list[torch.Tensor]:
        """Returns the next chunk. It runs in the fetcher, and `offsets` come from `Offsets`."""
        if offsets[0] == 0 or self._chunks is None:
            self._chunks = self._stream(Position(*self._mailbox.start))
            self._mailbox.rows_made = 0
            self._mailbox.restarting = False
        chunk = next(self._chunks)
        self._mailbox.rows_made = offsets[-1] + 1
        return chunk

    def start_at(self, position: Position) -> None:
        """Tells the fetcher where to go on after its next restart."""
        self._mailbox.start[:] = position
        self._mailbox.restarting = True

    def sleep_until_made(self, rows: int) -> None:
        """Sleeps until the fetcher has made so many rows since its restart, or until it seems stuck.

        poptorch's own wait spins, and so takes a core from the workers.
        """
        last_made = -1
        deadline = 0.0
        while True:
            made = 0 if self._mailbox.restarting else self._mailbox.rows_made
            if made >= rows:
                return
            if made != last_made:
                last_made = made
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                return
            time.sleep(_NAP_SECONDS)

    def unpack(self, tensors: Sequence[torch.Tensor], expected: Slots) -> Batch:
        """Returns a batch from the ring, after checking it against the plan. It raises the fetcher's error, if any."""
        tokens, image, notes_tensor = tensors
        notes = notes_tensor.numpy()
        if notes[:, _FAILED].any():
            raise unpack_error(bytes(self._mailbox.error))
        if not np.array_equal(notes[:, _TAG], _tags(expected)):
            raise DeviceError("poptorch delivered other samples than the plan holds for this step")
        totals = notes[:, _STATS:].sum(axis=0)
        stats = Stats(*[kind(total) for kind, total in zip(_STAT_TYPES, totals)])
        stats.samples = len(expected)
        return Batch({"tokens": tokens, "image": image}, stats=stats)

    def _stream(self, start: Position) -> Generator[list[torch.Tensor], None, None]:
        """Yields chunks for ever. After an error, which goes to the mailbox, they are filler, marked as failed."""
        to_fill, to_tag = itertools.tee(regroup(self._feed.slots_onward(start), self._chunk_rows))
        try:
            for batch, slots in zip(self._feed.fill(to_fill), to_tag):
                yield _with_notes(batch, slots, failed=False)
        except Exception as error:
            # If the fetcher died, training would see only an AssertionError, and hang at its next iter().
            report = pack_error(error, "poptorch's fetcher")
            self._mailbox.error[: len(report)] = report
        slots = next(regroup(self._feed.slots(start._replace(step=0)), self._chunk_rows))
        tensors, _ = self._feed.builder.empty(slots)
        yield from itertools.repeat(_with_notes(Batch(tensors), slots, failed=True))


class Offsets(torch.utils.data.Sampler):
    """Counts the rows since the start of the pass, so 0 tells the view to start anew."""

    def __init__(self) -> None:
        """Takes no argument, where torch 2.0's `Sampler` needs a data source."""

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


def already_collated(chunk: list[torch.Tensor]) -> list[torch.Tensor]:
    return chunk


def _tags(slots: Slots) -> np.ndarray:
    """Returns the top 53 bits of each row's seed, which a float holds exactly."""
    return (slots.seeds >> np.uint64(11)).astype(np.float64)


def _with_notes(batch: Batch, slots: Slots, failed: bool) -> list[torch.Tensor]:
    """Returns a batch as a chunk: its tokens, its images and its notes."""
    notes = np.zeros((len(slots), _STATS + len(_STAT_TYPES)))
    notes[:, _TAG] = _tags(slots)
    notes[:, _FAILED] = failed
    notes[0, _STATS:] = list(vars(batch.stats).values())
    return [*batch.as_pair(), torch.from_numpy(notes)]
