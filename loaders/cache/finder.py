"""`Finder`: gets many rows' entries from a store, by the files that they were made from."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable, Dict, Iterable, List, Sequence

import numpy as np

from loaders.cache.keys import Keys, content_key, indexed_key, status_keys
from loaders.cache.outdated import REVISED, is_outdated, is_tiff
from loaders.cache.records import LENGTH, SALT, SIZE_COLUMNS, Record
from loaders.cache.store import Store
from loaders.errors import DamagedContent
from loaders.fields.rows import SIZE, Rows
from loaders.images.decoding import Decoding
from loaders.images.tiff import open_deep
from loaders.images.unencoded import content_bytes
from loaders.sources.table import SampleTable, entry_of
from loaders.storage.files import stamps

Gather = Callable[[Rows, np.ndarray], List[int]]  # Fills the rows that have a record, and returns the valid ones.
Variants = Callable[[Rows], List[str]]  # Returns what tells each row's entry from others of the same files.
_Contents = Dict[int, List[Any]]  # by row: its file in each slot, or None

_STAMP_FACTOR = 1_000_003


class Finder:
    """Finds each row's entry in three ways, of which the quickest comes first.

    1. It remembers each sample's record, together with a stamp of its files' statuses.
    2. It looks up a *shortcut*: a key that is made from those statuses, or from what a shard's index knows.
    3. It reads the files, and looks up the key of their content.

    slots: those of the files that the entries are made from.
    masks: the slots that hold painted masks.
    """

    def __init__(
        self,
        store: Store,
        slots: Sequence[str],
        variants: Variants,
        masks: Sequence[str] = (),
        max_pixels: int = Decoding.max_pixels,
    ) -> None:
        self.store = store
        self._slots = list(slots)
        self._variants_of = variants
        self._masks = masks
        self._max_pixels = max_pixels
        # How many slots a list has depends on the dataset, so only their names tell which entry a file belongs to.
        has_lists = any(entry_of(slot) != slot for slot in slots)
        self._slot_names = " " + " ".join(slots) if has_lists else ""
        self._remembered = np.empty((0, 0), np.int64)  # by sample: its stamp, and then its record

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_remembered": self._remembered[:0]}

    def will_read(self, rows: Rows) -> Iterable[int]:
        """Returns the rows that have no entry, as far as that can be told without looking at files."""
        shortcuts = self._shortcuts(rows, self._variants(rows), [])
        return list(np.flatnonzero(self.store.find(shortcuts)[:, LENGTH] == 0))

    def get_many(self, rows: Rows, gather: Gather) -> dict[int, Keys]:
        """Fills the rows that have a valid entry. Returns each other pending row's content key and shortcut."""
        start = perf_counter() - rows.stats.read  # The time for reading files is not the cache's.
        samples = rows.slots.samples
        variants = self._variants(rows)
        paths_by_slot = [rows.catalog.loose_files(samples, slot) for slot in self._slots]
        row_stamps = _stamps_of(variants, paths_by_slot)
        shortcuts: Keys = ()
        records = self._recall(rows, row_stamps)
        if records is None:
            shortcuts = self._shortcuts(rows, variants, paths_by_slot)
            records = self.store.find(shortcuts)
            self._remembered[samples] = np.column_stack((row_stamps, records))
        rows.mark("cached", slice(None), False)
        served = _serve(rows, records, gather)
        missing: dict[int, Keys] = {}
        if len(served) < len(rows):
            unserved = sorted(set(rows.pending()).difference(served))
            self._remembered[samples[unserved]] = 0
            self.store.restrict_to_readers_of(paths[row] for paths in paths_by_slot for row in unserved)
            shortcuts = shortcuts or self._shortcuts(rows, variants, paths_by_slot)
            missing = self._get_by_content(rows.view(unserved), variants, shortcuts, gather)
        rows.stats.cache += perf_counter() - rows.stats.read - start
        return missing

    def _variants(self, rows: Rows) -> list[str]:
        variants = self._variants_of(rows)
        if self._slot_names:
            return [variant + self._slot_names for variant in variants]
        return variants

    def _recall(self, rows: Rows, row_stamps: np.ndarray) -> np.ndarray | None:
        """Returns the rows' remembered records, or None if any of the stamps is new."""
        if not len(self._remembered):
            self._remembered = np.zeros((rows.catalog.starts[-1], 1 + len(Record._fields)), np.int64)
        remembered = self._remembered[rows.slots.samples]
        if np.count_nonzero(remembered[:, 0] != row_stamps):
            return None
        return remembered[:, 1:]

    def _shortcuts(self, rows: Rows, variants: list[str], paths_by_slot: Sequence[list[str]]) -> Keys:
        """Returns each row's shortcut, or None where it might stay the same while the content changes."""
        samples = rows.slots.samples
        names = rows.catalog.gather(samples, lambda table, table_rows: table.names.take(table_rows))
        variants = [
            variant + REVISED if self._masks or is_tiff(name) else variant for variant, name in zip(variants, names)
        ]
        shortcuts = status_keys(variants, paths_by_slot)
        for source, positions, table_rows in rows.catalog.by_source(samples):
            table = rows.catalog.tables[source]
            if not table.reader.is_loose:
                used_slots = self._used_slots(table)
                for row, version in zip(positions, table.reader.versions(table, table_rows)):
                    shortcuts[row] = indexed_key(variants[row] + used_slots, version) if version else None
        return shortcuts

    def _used_slots(self, table: SampleTable) -> str:
        """Returns the part of a shortcut that says which of a table's slots are used, or "" for simply its first ones.

        It is needed because a sample's version covers all of its files.
        """
        slots = list(table.files)
        if slots[: len(self._slots)] == self._slots:
            return ""
        indices = [slots.index(slot) if slot in slots else None for slot in self._slots]
        return f" {indices}"

    def _get_by_content(self, rows: Rows, variants: list[str], shortcuts: Keys, gather: Gather) -> dict[int, Keys]:
        """Does `get_many` for the rows whose shortcut has failed.

        A file that has been moved or touched is still known by its content, and only gets a new shortcut.
        """
        columns = list(map(rows.read, self._slots))
        contents = {row: [column[row] for column in columns] for row in rows.pending()}
        keys, unrevised_keys = self._content_keys(rows, variants, contents)
        self.store.refresh_index()
        records = self.store.find(keys)
        adopted = self._adopt(records, unrevised_keys, contents)
        served = _serve(rows, records, gather)
        new_keys = [(shortcuts[row], row) for row in served] + [(keys[row], row) for row in adopted]
        self.store.link([(key, Record._make(records[row].tolist())) for key, row in new_keys if key])
        return {row: (keys[row], shortcuts[row]) for row in rows.pending() if row not in served}

    def _content_keys(self, rows: Rows, variants: list[str], contents: _Contents) -> tuple[Keys, Keys]:
        """Returns each row's key, and for a row whose key is marked as `REVISED`, the one without that mark."""
        keys: list[bytes | None] = [None] * len(rows)
        unrevised_keys = keys.copy()
        for row, files in contents.items():
            _, table, table_row = rows.pick(row)
            name = table.names[table_row] if table.reader.names_last else ""
            try:
                data = [b"" if file is None else content_bytes(file, self._max_pixels) for file in files]
            except DamagedContent as damage:
                rows.fail(row, damage, self._slots[0])
                continue
            keys[row] = content_key(name, variants[row], data)
            if self._masks or any(map(open_deep, data)):
                unrevised_keys[row] = keys[row]
                keys[row] = content_key(name, variants[row] + REVISED, data)
        return keys, unrevised_keys

    def _adopt(self, records: np.ndarray, unrevised_keys: Keys, contents: _Contents) -> list[int]:
        """Gives rows that have no record an earlier release's, if that is still right. Returns those rows."""
        if not any(unrevised_keys):
            return []
        earlier = self.store.find(unrevised_keys)
        has_only_earlier = (earlier[:, LENGTH] > 0) & (records[:, LENGTH] == 0)
        adopted = []
        for row in np.flatnonzero(has_only_earlier).tolist():
            version = 2 if earlier[row, SALT] else 1
            files = zip(self._slots, contents[row])
            if not any(is_outdated(file, slot in self._masks, version) for slot, file in files):
                records[row] = earlier[row]
                adopted.append(row)
        return adopted


def _serve(rows: Rows, records: np.ndarray, gather: Gather) -> list[int]:
    """Fills the rows whose record leads to a valid entry, marks them as cached, and returns them."""
    if not records.any():
        return []
    served = gather(rows, records)
    index: Any = served if len(served) < len(rows) else slice(None)  # NumPy gives up the GIL for a list.
    rows.mark("cached", index)
    if SIZE in rows.arrays:
        rows.arrays[SIZE][index] = records[index, SIZE_COLUMNS]
    return served


def _stamps_of(variants: list[str], paths_by_slot: Sequence[list[str]]) -> np.ndarray:
    """Returns a hash of each row's variant, and of its files' statuses in each slot."""
    row_stamps = np.array(list(map(hash, variants)), np.int64)
    for paths in paths_by_slot:
        row_stamps = row_stamps * _STAMP_FACTOR + stamps(paths)
    return row_stamps
