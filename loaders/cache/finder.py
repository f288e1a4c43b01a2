"""`Finder`: gets many rows' entries from a store, by the files that they were made from."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable, Iterable, Optional, Sequence

import numpy as np

from loaders.cache.keys import content_key, indexed_key, status_keys
from loaders.cache.outdated import REVISED, is_outdated, is_tiff
from loaders.cache.records import LENGTH, SALT, SIZE_COLUMNS, Record
from loaders.cache.store import Store
from loaders.errors import DamagedContent
from loaders.fields.rows import SIZE, Rows
from loaders.images.decoding import Decoding
from loaders.images.tiff import open_deep
from loaders.images.unencoded import content_bytes
from loaders.sources.table import SampleTable, entry_of
from loaders.storage.files import settled_before, stamps, statuses

Keys = Sequence[Optional[bytes]]  # An entry's first key comes from its content, and its second is a shortcut.
Gather = Callable[[Rows, np.ndarray], "list[int]"]  # Fills the rows that have a record, and returns the whole ones.
Variants = Callable[[Rows], "list[str]"]  # Returns what tells each row's entry from others of the same files.

_STAMP_FACTOR = 1_000_003


class Finder:
    """An entry is found by a shortcut, from its files' status. Failing that, the files are read and hashed.

    files: the slots that the entries are made from.
    masks: those of them that hold painted masks.
    """

    def __init__(
        self,
        store: Store,
        files: Sequence[str],
        variants: Variants,
        masks: Sequence[str] = (),
        max_pixels: int = Decoding.max_pixels,
    ) -> None:
        self.store = store
        self._files = files
        self._own_variants = variants
        # How many slots a list has depends on the dataset, so only their names tell which entry a file belongs to.
        self._lists = " ".join(["", *files]) if any(entry_of(slot) != slot for slot in files) else ""
        self._masks = masks
        self._max_pixels = max_pixels
        self._known = np.empty((0, 0), np.int64)  # by sample: a hash of its files' status, and then its record

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": self._known[:0]}

    def will_read(self, rows: Rows) -> Iterable[int]:
        """Returns the rows that have no entry, as far as that can be told without looking at files."""
        keys = self._shortcuts(rows, self._variants(rows), [])
        return list(np.flatnonzero(self.store.records.find(keys)[:, LENGTH] == 0))

    def get_many(self, rows: Rows, gather: Gather) -> dict[int, Keys]:
        """Fills the rows that have a whole entry. Returns the keys of the other pending rows."""
        start = perf_counter() - rows.stats.read
        variants = self._variants(rows)
        paths = [rows.catalog.loose_files(rows.slots.samples, slot) for slot in self._files]
        stamp = _stamp_of(variants, paths)
        shortcuts: Keys = ()
        records = self._recall(rows, stamp)
        if records is None:
            shortcuts = self._shortcuts(rows, variants, paths)
            records = self.store.records.find(shortcuts)
            self._known[rows.slots.samples] = np.column_stack((stamp, records))
        rows.mark("cached", slice(None), False)
        served = self._serve(rows, records, gather)
        missing: dict[int, Keys] = {}
        if len(served) < len(rows):
            wanted = sorted(set(rows.pending()).difference(served))
            self._known[rows.slots.samples[wanted]] = 0
            self.store.restrict_to_readers_of(own[row] for own in paths for row in wanted)
            shortcuts = shortcuts or self._shortcuts(rows, variants, paths)
            missing = self._by_content(rows.view(wanted), variants, shortcuts, gather)
        rows.stats.cache += perf_counter() - rows.stats.read - start
        return missing

    def _variants(self, rows: Rows) -> list[str]:
        variants = self._own_variants(rows)
        return [variant + self._lists for variant in variants] if self._lists else variants

    def _shortcuts(self, rows: Rows, variants: list[str], paths: Sequence[list[str]]) -> list[bytes | None]:
        """Returns each row's, or None unless it would change with the content. `paths` has each slot's."""
        samples = rows.slots.samples
        names = rows.catalog.gather(samples, lambda table, own: table.names.take(own))
        variants = [each + REVISED if self._masks or is_tiff(name) else each for each, name in zip(variants, names)]
        settled = settled_before()
        keys = status_keys(variants, [(own, statuses(own)) for own in paths], settled)
        for source, places, own in rows.catalog.by_source(samples):
            table = rows.catalog.tables[source]
            if not table.reader.is_loose:
                chosen = self._chosen_slots(table)
                for row, version in zip(places, table.reader.versions(table, own)):
                    keys[row] = indexed_key(variants[row] + chosen, version) if version else None
        return keys

    def _chosen_slots(self, table: SampleTable) -> str:
        """A version covers all of a sample's files, so this says which are used, unless they are simply the first."""
        slots = list(table.files)
        if slots[: len(self._files)] == list(self._files):
            return ""
        return f" {[slots.index(slot) if slot in slots else None for slot in self._files]}"

    def _recall(self, rows: Rows, stamp: np.ndarray) -> np.ndarray | None:
        """Returns each row's record, or None if a stamp is new. That spares making the keys again."""
        if not len(self._known):
            self._known = np.zeros((rows.catalog.starts[-1], 1 + len(Record._fields)), np.int64)
        known = self._known[rows.slots.samples]
        return None if np.count_nonzero(known[:, 0] != stamp) else known[:, 1:]

    def _serve(self, rows: Rows, records: np.ndarray, gather: Gather) -> list[int]:
        served = gather(rows, records) if records.any() else []
        places: Any = served if len(served) < len(rows) else slice(None)
        rows.mark("cached", places)
        if SIZE in rows.arrays:
            rows.arrays[SIZE][places] = records[places, SIZE_COLUMNS]
        return served

    def _by_content(self, rows: Rows, variants: list[str], shortcuts: Keys, gather: Gather) -> dict[int, Keys]:
        """A file that has been moved or touched is still known by its content, and only gets a new shortcut."""
        columns = list(map(rows.read, self._files))
        files = {row: [column[row] for column in columns] for row in rows.pending()}
        keys, unrevised = self._content_keys(rows, variants, files)
        self.store.records.refresh()
        records = self.store.records.find(keys)
        adopted = self._adopt(records, unrevised, files) if any(unrevised) else []
        served = self._serve(rows, records, gather)
        links = [(shortcuts[row], row) for row in served] + [(keys[row], row) for row in adopted]
        self.store.put([], [(key, Record._make(records[row].tolist())) for key, row in links if key])
        return {row: (keys[row], shortcuts[row]) for row in rows.pending() if row not in served}

    def _content_keys(
        self, rows: Rows, variants: list[str], files: dict[int, list[Any]]
    ) -> tuple[list[bytes | None], list[bytes | None]]:
        """Returns each row's key, and the one that it had before it was revised, if it was."""
        keys: list[bytes | None] = [None] * len(rows)
        unrevised = keys.copy()
        for row, own in files.items():
            _, table, place = rows.pick(row)
            name = table.names[place] if table.reader.names_last else ""
            try:
                contents = [b"" if each is None else content_bytes(each, self._max_pixels) for each in own]
            except DamagedContent as damage:
                rows.fail(row, damage, self._files[0])
                continue
            keys[row] = content_key(name, variants[row], contents)
            if self._masks or any(map(open_deep, contents)):
                unrevised[row], keys[row] = keys[row], content_key(name, variants[row] + REVISED, contents)
        return keys, unrevised

    def _adopt(self, records: np.ndarray, unrevised: list[bytes | None], files: dict[int, list[Any]]) -> list[int]:
        """Gives rows that have no record an earlier release's, if that is still right. Returns those rows."""
        earlier = self.store.records.find(unrevised)
        adopted = []
        for row in np.flatnonzero((earlier[:, LENGTH] > 0) & (records[:, LENGTH] == 0)).tolist():
            version = 2 if earlier[row, SALT] else 1
            if not any(is_outdated(each, slot in self._masks, version) for slot, each in zip(self._files, files[row])):
                records[row] = earlier[row]
                adopted.append(row)
        return adopted


def _stamp_of(variants: list[str], paths: Sequence[list[str]]) -> np.ndarray:
    """Returns a hash of each row's variant, and of its files' statuses in each slot."""
    stamp = np.array(list(map(hash, variants)), np.int64)
    for own in paths:
        stamp = stamp * _STAMP_FACTOR + stamps(own)
    return stamp
