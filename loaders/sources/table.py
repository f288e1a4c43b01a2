"""`SampleTable`: a row for each sample of one dataset, whatever its layout."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Collection, Iterable, Protocol, Sequence

import numpy as np

from loaders.sources.account import Skipped, Stage
from loaders.sources.columns import Column, Columns
from loaders.sources.listing import Listing
from loaders.sources.strings import Blanks, Strings
from loaders.storage.files import MAX_IMAGE_BYTES, read_file, try_reading
from loaders.storage.paths import from_root
from loaders.system import ROOTS

# An entry that is a list of files takes several slots in `SampleTable.files`, named "refs#0", "refs#1" and so on.
SLOT_MARK = "#"
MOST_SLOTS = 64

# In `SampleTable.texts`, these lie between a sample's captions, and between those of two columns.
BETWEEN_CAPTIONS = "\x1f"
BETWEEN_COLUMNS = "\x1e"


class FindsColumns(Protocol):
    """Finds any of a table's columns, also those that are joined or lie in files. See `Lookup`."""

    def __getitem__(self, name: str) -> Column: ...


class Reader:
    """Gets samples' bytes from loose files under `root`. Shards and records have subclasses."""

    is_loose = True  # Each picture is a file of its own.
    names_last = True  # A picture keeps its name when the dataset is filtered or shuffled.
    may_name_splits = True  # False if it is known that no path names one.
    runs_user_code = False  # Reading a sample calls a dataset class of the user's.
    window = 0  # for shards: how many samples are mixed at a time
    # Each row's EXIF orientation, where that was kept apart from its picture, or 0.
    exif_values: np.ndarray | None = None
    originals: np.ndarray | None = None  # each picture's height and width before it was resized, or zeros

    def __init__(self, root: str) -> None:
        self.root = root

    @property
    def runs(self) -> np.ndarray:
        """The number of the stretch of a shard that each row lies in. Only readers with a `window` have it."""
        raise NotImplementedError

    def shard_locations(self) -> list[str]:
        """Returns the paths or URLs of its shards, if it has any."""
        return []

    def locate(self, name: str) -> str:
        """Returns a file's full path, or else its full description."""
        return from_root(self.root, name)

    def read(self, table: SampleTable, row: int, slot: str) -> Any:
        """Returns a file's bytes. Records may also give a PIL image or an array."""
        return read_file(table.path(row, slot), MAX_IMAGE_BYTES)

    def try_reading(self, table: SampleTable, rows: np.ndarray, slot: str) -> list[bytes | None]:
        """Returns many rows' files in one quick try. Where it gives None, `read` gets the file or says why not."""
        return try_reading(table.loose_files(rows, slot), MAX_IMAGE_BYTES)

    def read_start(self, row: int, slot: str, count: int) -> bytes | None:
        """Returns the first bytes of a file that is not loose, where those are quicker to get than all."""
        return None

    def headers(self, slot: str) -> tuple[list[Any], np.ndarray] | None:
        """Returns a slot's distinct sizes or array headers, and each row's number among them, if they are known."""
        return None

    def versions(self, table: SampleTable, rows: np.ndarray) -> list[str]:
        """Returns what tells each row's content apart, or "" unless that is known without looking at files."""
        return [""] * len(rows)

    def picture_paths(self, table: SampleTable, rows: np.ndarray) -> list[str]:
        """Returns the paths that the dataset gives to these rows' first pictures, with "" where it gives none."""
        return (table.names if table.paths is None else table.paths).take(rows)

    def content_digests(self, table: SampleTable, rows: np.ndarray) -> Sequence[int]:
        """Returns a hash of each row's first picture. Only readers of pictures that are not loose have it."""
        raise NotImplementedError


@dataclass
class Account:
    """What became of the files that were found. Paths are as in the sample table."""

    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was inferred
    metadata: set[str] = field(default_factory=set)  # files that were read, but are no sample's picture or caption
    weights: dict[str, int] = field(default_factory=dict)  # path -> the samples lost with it, where that is not one
    dropped: int = 0  # samples that were left out on purpose, and have no row
    has_whole_shard: bool = True  # False if the samples lie in shards, and every one is damaged.
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # the rows of other splits
    held_out_paths: set[str] = field(default_factory=set)  # of the pictures that a folder or a list holds out
    held_out_shards: dict[str, str] = field(default_factory=dict)  # those that were asked for -> their split
    has_dropped_training: bool = False  # whether samples for training are among the `dropped`
    tables: list[str] = field(default_factory=list)  # the full paths of the tables that list the samples
    joined_files: list[str] = field(default_factory=list)  # the full paths of tables that add columns
    joins_records: bool = False  # Columns come from records in memory.
    unnumbered: SampleTable | None = None  # the samples that are too faulty to have a row, until they are judged
    listing: Listing | None = None  # the folder's, until every file in it is accounted for
    stages: list[Stage] = field(default_factory=list)  # for the error budget

    def skip(self, paths: Iterable[str], reason: str) -> None:
        """Records that these files are not used."""
        self.skipped += [Skipped(path, reason) for path in paths]


@dataclass
class SampleTable:
    """The samples of one dataset: their files, keys and captions, and which of them are used.

    A layout makes it, `select` narrows it, and from then on it stays as it is.
    Rows keep their numbers when they are left out, since saved state and lists of packs count them.
    File names have forward slashes, and are relative to the root unless the dataset made them absolute.
    """

    # What each sample is.
    reader: Reader
    files: dict[str, Strings]  # slot -> each row's file, or ""
    layout: str = ""
    aliases: dict[str, str] = field(default_factory=dict)  # slot -> another, whose file it reads
    ids: Strings | None = None  # the keys, where they are not the first files' names
    paths: Strings | None = None  # the first pictures' paths as the dataset gives them, where those are not their names
    is_numbered: bool = False  # The keys only count the records.
    columns: Columns | None = None  # the dataset's own, if it is a table
    lookup: FindsColumns | None = None  # after `select`

    # Its captions.
    caption_files: Strings = None  # type: ignore[assignment]  # each row's, or ""
    texts: Strings = None  # type: ignore[assignment]  # the captions of the rows that have no file
    has_captions: bool = False
    chances: tuple[float, ...] = ()  # of each caption column, if there are several
    lines: str = "random"  # what the layout's own tool does with a caption file of several lines
    joins_prose: bool = True  # False if the user has said what to do with lines.
    encoding: str | None = None  # of the caption files

    # Whether it is used, and how often.
    kept: np.ndarray | None = None  # False for the rows that are left out on purpose
    unusable: dict[int, Skipped] = field(default_factory=dict)  # rows that are lost or have no caption
    repeats: np.ndarray | None = None
    regularising: Collection[int] = ()  # the rows of kohya's regularisation pictures
    account: Account = field(default_factory=Account)
    settings: dict[str, Any] = field(default_factory=dict)  # whatever else saved state must match

    def __post_init__(self) -> None:
        if self.texts is None:
            self.caption_files = self.texts = Blanks(len(self))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def root(self) -> str:
        return self.reader.root

    @cached_property
    def names(self) -> Strings:
        """Each sample's first file."""
        return next(iter(self.files.values()))

    @property
    def keys(self) -> Strings:
        """What identifies the samples in batches, `exclude` and saved state."""
        return self.names if self.ids is None else self.ids

    @property
    def slots(self) -> dict[str, list[str]]:
        """Batch entry -> its names in `files`."""
        slots: dict[str, list[str]] = {}
        for slot in self.files:
            slots.setdefault(entry_of(slot), []).append(slot)
        return slots

    def column(self, name: str) -> Column:
        """Returns any column that `Source` can name. The table must have been through `select`."""
        assert self.lookup is not None
        return self.lookup[name]

    def is_usable(self) -> np.ndarray:
        """Returns whether each row is a sample that is used."""
        usable = np.ones(len(self), bool) if self.kept is None else self.kept.copy()
        usable[list(self.unusable)] = False
        return usable

    def usable(self) -> np.ndarray:
        """Returns the rows that are used."""
        return np.flatnonzero(self.is_usable())

    def usable_names(self) -> list[str]:
        """Returns the first file of each row that is used."""
        return self.names.take(self.usable())

    @property
    def count(self) -> int:
        """The number of rows that are used."""
        return int(np.count_nonzero(self.is_usable()))

    def keep(self, rows: np.ndarray) -> None:
        """Leaves out, on purpose, the rows whose truth value is false."""
        if not rows.all():
            self.kept = rows if self.kept is None else rows & self.kept

    def lose(self, rows: Iterable[int], reason: str) -> None:
        """Marks rows as unusable. A row's first reason stands."""
        for row in rows:
            self.unusable.setdefault(int(row), Skipped(self.names[row] or f"row {row}", reason))

    def put_files(self, entry: str, paths_by_row: Sequence[Sequence[str]], is_list: bool) -> None:
        """Gives an entry each row's files: in one slot, or as a list in as many as the longest needs."""
        count = min(MOST_SLOTS, max(1, *map(len, paths_by_row))) if is_list else 1
        for number in range(count):
            slot = f"{entry}{SLOT_MARK}{number}" if is_list else entry
            self.files[slot] = Strings(paths[number] if number < len(paths) else "" for paths in paths_by_row)

    def without_columns(self) -> SampleTable:
        """Returns a copy for workers. Columns are large, and are needed only while the fields are made."""
        return dataclasses.replace(self, columns=None, lookup=None)

    def take(self, rows: np.ndarray) -> SampleTable:
        """Returns a table of these rows of loose files alone, numbered anew and all usable."""

        def taken(column: Any) -> Any:
            if isinstance(column, Strings):
                return Strings(column.take(rows))
            return None if column is None else column[rows]

        reader = Reader(self.root)
        reader.exif_values = taken(self.reader.exif_values)
        reader.originals = taken(self.reader.originals)
        files = {slot: taken(column) for slot, column in self.files.items()}
        columns = {name: taken(getattr(self, name)) for name in ("ids", "paths", "caption_files", "texts", "repeats")}
        if isinstance(self.caption_files, Blanks):
            columns["caption_files"] = Blanks(len(rows))
        return dataclasses.replace(
            self.without_columns(), reader=reader, files=files, kept=None, unusable={}, regularising=(), **columns
        )

    def locate(self, name: str) -> str:
        return self.reader.locate(name)

    def path(self, row: int, slot: str) -> str:
        return self.locate(self.files[slot][row])

    def first_path(self, row: int) -> str:
        """Returns what to name in a message about a sample: its first file, or its key if it has none."""
        return self.locate(self.names[row] or self.keys[row])

    def caption_path(self, row: int) -> str:
        """Returns the file to name in a message about the caption."""
        return self.locate(self.caption_files[row] or self.names[row] or self.keys[row])

    def read(self, row: int, slot: str) -> Any:
        return self.reader.read(self, row, self.aliases.get(slot, slot))

    def try_reading(self, rows: np.ndarray, slot: str) -> list[bytes | None]:
        """Returns many rows' files in one quick try, with None for those that `read` must be asked for."""
        if slot not in self.files:
            return [None] * len(rows)
        return self.reader.try_reading(self, rows, self.aliases.get(slot, slot))

    def add_alias(self, slot: str) -> None:
        """Adds an entry that reads the first file again, as a mask from its transparency does."""
        self.aliases[slot] = next(iter(self.files))
        self.files[slot] = self.names

    def exif_value(self, row: int) -> int:
        """Returns the EXIF orientation that the dataset keeps apart from a row's picture, or 0."""
        return 0 if self.reader.exif_values is None else int(self.reader.exif_values.item(row))

    def exif_values(self, rows: np.ndarray) -> list[int]:
        """Returns the same for many rows."""
        return [0] * len(rows) if self.reader.exif_values is None else list(self.reader.exif_values[rows].tolist())

    def loose_files(self, rows: np.ndarray, slot: str | None) -> list[str]:
        """Returns the rows' full paths in a slot, or with None their caption files. It is "" where there is none."""
        column = self.caption_files if slot is None else self.files.get(slot)
        if column is None or not self.reader.is_loose:
            return [""] * len(rows)
        folder = f"{self.root}/"
        return [folder + name if name and not name.startswith(ROOTS) else name for name in column.take(rows)]


def entry_of(slot: str) -> str:
    """Returns the batch entry that a slot belongs to, such as "refs" for "refs#1"."""
    entry, _, number = slot.rpartition(SLOT_MARK)
    return entry if entry and number.isdecimal() else slot
