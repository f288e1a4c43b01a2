"""The cache of the arrays that a `FileType` reads."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Dict, Iterable, Sequence

import torch

from loaders.cache.cached import CachedRagged
from loaders.cache.field import CacheField, Tally, load_all, spread_over
from loaders.cache.finder import Finder
from loaders.cache.folder import Folder
from loaders.cache.probe import is_close
from loaders.cache.store import Store, disk_bytes
from loaders.errors import CacheError, SettingError
from loaders.fields.field import Entry
from loaders.fields.rows import Name, Rows
from loaders.fields.user_files import UserArrays
from loaders.images.draws import global_states
from loaders.images.user_files import read_array
from loaders.memory import array_type, as_array
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.storage.privacy import Readers

_SAMPLES_TO_TRY = 8
_ROWS_TO_PREPARE = 8
_TOLERANCE = 0.01  # as a share of an array's norm

_Arrays = Dict[int, torch.Tensor]  # by row


class CachedUserArrays(CacheField):
    """Has the entry of `field`.

    Only its version stands for the user's function, so a few samples are read again when the cache opens.
    """

    runs_user_code = True

    def __init__(self, field: UserArrays, folder: Folder) -> None:
        self._field = field
        identities = sorted({file_type.identity for file_type in field.types})
        self.store = Store(folder, "files", {"entry": field.name, "types": identities})
        self._stored = self._cached("")
        self._mean_bytes = 0

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self._field.entries(shape)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self._stored.will_read(rows)

    def fill(self, rows: Rows) -> None:
        self._stored.fill(rows)

    def open(self, builder: Builder, readers: Readers) -> None:
        """Refuses a function that draws, or that no longer gives what is stored."""
        super().open(builder, readers)
        name = self._field.name
        fresh = self._tried(builder, self._field.fill)
        if self._draws(builder, fresh):
            raise SettingError(
                f"the FileType of {name!r} draws random numbers, so its arrays cannot be cached; "
                "make random changes in a collate_fn"
            )
        # A cache that is far from full may lack those samples, so every opening keeps copies of them for the next.
        copies = self._tried(builder, self._cached(" for checking").fill)
        stored = self._tried(builder, lambda rows: self._stored.finder.get_many(rows, self._stored.gather))
        if not (_agree(fresh, copies) and _agree(fresh, stored)):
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

    def _draws(self, builder: Builder, tried_rows: Iterable[int]) -> bool:
        """Whether reading any of these tried samples moves a global generator, or gives another array each time."""
        samples = spread_over(builder.arrangement.samples(), _SAMPLES_TO_TRY)
        for row in tried_rows:
            source, table, table_row = builder.catalog.find(samples.item(row))
            read = functools.partial(read_array, self._field.types[source], table.read(table_row, self._field.name))
            first, first_drew = _watching_generators(read)
            second, second_drew = _watching_generators(read)
            # Another thread may draw meanwhile, but hardly both times.
            if (first_drew and second_drew) or not torch.equal(first, second):
                return True
        return False

    def _tried(self, builder: Builder, fill: Callable[[Rows], object]) -> _Arrays:
        """Returns the arrays that `fill` gives to a few samples."""
        slots = Slots.of(spread_over(builder.arrangement.samples(), _SAMPLES_TO_TRY), bucket=0)
        _, arrays = dataclasses.replace(builder, fields=[self._field]).empty(slots)
        fill(builder.rows(slots, arrays))
        cells = enumerate(arrays[self._field.name])
        return {row: torch.from_numpy(cell).view(self._field.dtype) for row, cell in cells if cell is not None}


def _variants(by_source: Sequence[str], rows: Rows) -> list[str]:
    """Returns what tells each row's entry from others of its file, which a mix may read in several ways."""
    return [by_source[source] for source in rows.sources.tolist()]


def _watching_generators(read: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, bool]:
    """Returns what a function gives, and whether a global generator moved while it ran."""
    before = global_states()
    array = read()
    return array, global_states() != before


def _agree(fresh: _Arrays, stored: _Arrays) -> bool:
    """Whether the rows that both have are alike. Other hardware may round floats, and decode levels, differently."""
    for row in fresh.keys() & stored.keys():
        may_differ = fresh[row].is_floating_point() or fresh[row].dtype == torch.uint8
        if not is_close(stored[row], fresh[row], _TOLERANCE if may_differ else 0):
            return False
    return True
