"""The cache of the arrays that a `FileType` reads."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Dict, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.cached import CachedRagged
from loaders.cache.field import CacheField, Tally, load_all, spread_over
from loaders.cache.finder import Finder
from loaders.cache.folder import Folder
from loaders.cache.store import Store, disk_bytes
from loaders.errors import CacheError, SettingError
from loaders.fields.field import Entry
from loaders.fields.rows import Name, Rows
from loaders.fields.user_files import UserArrays
from loaders.memory import array_type, as_array
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.storage.privacy import Readers

_SAMPLES_TO_TRY = 8
_ROWS_TO_PREPARE = 8
_OTHER_HARDWARE = 0.01  # Another machine or decoder may give slightly other values.

_Arrays = Dict[int, torch.Tensor]  # by row


class CachedUserArrays(CacheField):
    """Has the entry of `field`.

    Only its version stands for the user's function, so a few samples are read again when the cache opens.
    """

    runs_user_code = True

    def __init__(self, field: UserArrays, folder: Folder) -> None:
        self._field = field
        self.store = Store(folder, "files", {"types": sorted({file_type.identity for file_type in field.types})})
        self._stored = self._cached("")
        self._mean_bytes = 0

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self._field.entries(shape)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self._stored.will_read(rows)

    def fill(self, rows: Rows) -> None:
        self._stored.fill(rows)

    def open(self, builder: Builder, readers: Readers) -> None:
        super().open(builder, readers)
        name = self._field.name
        fresh = self._tried(builder, self._field.fill)
        if not _agree(fresh, self._tried(builder, self._field.fill, first_seed=_SAMPLES_TO_TRY), tolerance=0):
            raise SettingError(
                f"the FileType of {name!r} reads the same file differently each time, so its arrays cannot be cached; "
                "make random changes in a collate_fn"
            )
        # A cache that is far from full may lack those samples, so every opening keeps copies of them for the next.
        copies = self._tried(builder, self._cached(" for checking").fill)
        stored = self._tried(builder, lambda rows: self._stored.finder.get_many(rows, self._stored.gather))
        if not (_agree(fresh, copies, _OTHER_HARDWARE) and _agree(fresh, stored, _OTHER_HARDWARE)):
            raise CacheError(
                f"the FileType of {name!r} no longer gives what the cache in {self.store.folder.path} holds; "
                "give it a new version"
            )
        self._mean_bytes = sum(as_array(array).nbytes for array in fresh.values()) // max(1, len(fresh))

    def disk_bytes(self, builder: Builder) -> int:
        return len(builder.arrangement.samples()) * disk_bytes([self._mean_bytes])

    def prepare(self, feed: Feed, tally: Tally) -> None:
        load_all(feed, tally, [self._stored], lambda bucket: _ROWS_TO_PREPARE, seeds=[0])

    def _cached(self, mark: str) -> CachedRagged:
        """Returns the field with its arrays kept in the store, under keys that have this mark."""
        variants = functools.partial(_variants, [file_type.identity + mark for file_type in self._field.types])
        finder = Finder(self.store, self._field.files, variants)
        return CachedRagged(self._field, finder, array_type(self._field.dtype))

    def _tried(self, builder: Builder, fill: Callable[[Rows], object], first_seed: int = 0) -> _Arrays:
        """Returns the arrays that `fill` gives to a few samples, each of which has its own seed."""
        samples = spread_over(builder.arrangement.samples(), _SAMPLES_TO_TRY)
        seeds = np.arange(first_seed, first_seed + len(samples), dtype=np.uint64)
        slots = dataclasses.replace(Slots.of(samples, bucket=0), seeds=seeds)
        _, arrays = dataclasses.replace(builder, fields=[self._field]).empty(slots)
        fill(builder.rows(slots, arrays))
        cells = enumerate(arrays[self._field.name])
        return {row: torch.from_numpy(cell).view(self._field.dtype) for row, cell in cells if cell is not None}


def _variants(by_source: Sequence[str], rows: Rows) -> list[str]:
    """Returns what tells each row's entry from others of its file, which a mix may read in several ways."""
    return [by_source[source] for source in rows.sources.tolist()]


def _agree(first: _Arrays, second: _Arrays, tolerance: float) -> bool:
    """Whether each row that both have differs by no more than this share of its norm."""
    for row in first.keys() & second.keys():
        if first[row].shape != second[row].shape:
            return False
        expected = first[row].float()
        if (second[row].float() - expected).norm() > tolerance * expected.norm():
            return False
    return True
