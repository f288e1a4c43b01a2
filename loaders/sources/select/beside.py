"""Columns in files beside loose samples: `a.cls`, `a.long.txt`, `long/a.txt`, and the fields of `a.json`."""

from __future__ import annotations

import functools
import itertools
import posixpath
from typing import Any, Callable

from loaders.errors import DamagedContent, DatasetError
from loaders.parallel.spread import with_progress_bar
from loaders.sources.caption_reading import read_text
from loaders.sources.columns import Column, Columns, lazy_readers, plain_name, typed
from loaders.sources.listing import IMAGE_EXTENSIONS, extension_of, stem_of
from loaders.sources.pairing import Files
from loaders.sources.picture import is_place_pattern
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json
from loaders.storage.headers import read_headers

_THREADS = 8


class Beside:
    """Reads such files for every row of a table, and notes them in its account as used."""

    def __init__(self, table: SampleTable) -> None:
        self._table = table
        self._listing = table.account.listing
        self.unreadable: dict[int, str] = {}  # row -> what is wrong with its JSON file

    @functools.cached_property
    def _files(self) -> Files:
        return Files.of(self._listing) if self._listing else Files(root=self._table.root)

    @functools.cached_property
    def _stems(self) -> list[str]:
        return list(map(stem_of, self._table.names))

    @property
    def names(self) -> list[str]:
        """The fields of the JSON files."""
        return self.records.names

    def find(self, name: str) -> Column | None:
        """Returns the files of this ending, subfolder or pattern, or else this field of the JSON files."""
        if paths := self._text_files(name):
            texts = self._read(paths, lambda _, path: read_text(path, self._table.encoding).strip() or None)
            name_row = functools.partial(self._name_in_message, paths)
            return Column(name, typed(texts), name_row, is_spelled=True, has_lines=True)
        column = self.records.find(name)
        if self.unreadable:
            raise DatasetError(self.unreadable[min(self.unreadable)])
        return column

    def may_tell_splits(self) -> bool:
        """Whether any sample has a `split`. What a JSON file holds is remembered, so it is read only once."""
        if not (self._listing and self._listing.others("json", "split")):
            return False
        paths = list(filter(None, self._json_files()))
        if paths and (1,) in read_headers(self._table.root, paths, "has a split", _has_split, _THREADS):
            return True
        return bool(self._text_files("split"))

    @functools.cached_property
    def records(self) -> Columns:
        """The fields of the JSON files. A file that holds only a text or a list of them has the field "caption"."""
        paths = self._json_files()
        records = [record or {} for record in self._read(paths, self._read_record)]

        def cells(name: str) -> list[Any]:
            return [record.get(name) for record in records]

        names = dict.fromkeys(itertools.chain.from_iterable(records))
        name_row = functools.partial(self._name_in_message, paths)
        return Columns(self._table.root, len(records), lazy_readers(cells, names), name_row)

    def _json_files(self) -> list[str]:
        return self._files.beside(self._table.names, [".json"])

    def _read_record(self, row: int, path: str) -> dict[str, Any] | None:
        """Returns the fields in a row's JSON file. If that cannot be read, it notes why in `unreadable`."""
        try:
            value = read_json(path, self._table.encoding)
        except DatasetError as error:
            self.unreadable[row] = str(error)
            return None
        if isinstance(value, dict):
            return value
        first = value[0] if isinstance(value, list) and value else value
        return {"caption": value} if isinstance(first, str) else None

    def _text_files(self, name: str) -> list[str]:
        """Returns each row's file for a column, or an empty list if no row has one."""
        if extension_of(name) in (*IMAGE_EXTENSIONS, "json"):
            return []
        if is_place_pattern(name):
            matches = self._files.matching(name, list(self._table.names), [extension_of(name)])
            if not any(matches):
                return []
            return [paths[0] if paths else "" for paths in matches]
        in_subfolder = [posixpath.join(name, stem) for stem in self._stems]
        in_sibling_folder = [posixpath.join(name, stem.partition("/")[2]) for stem in self._stems]
        # For the picture "images/a.jpg" and the column "long", these are:
        for stems, ending in (
            (self._stems, f".{name}"),  # images/a.long
            (self._stems, f".{name}.txt"),  # images/a.long.txt
            (in_subfolder, ".txt"),  # long/images/a.txt
            (in_sibling_folder, ".txt"),  # long/a.txt
        ):
            if any(paths := self._files.first(stems, [ending])):
                return paths
        return []

    def _read(self, paths: list[str], read: Callable[[int, str], Any]) -> list[Any]:
        """Returns what `read` makes of each row and its file's full path, or None for a row that has no file."""

        def read_row(row: int) -> Any:
            if not paths[row]:
                return None
            path = self._table.locate(paths[row])
            try:
                return read(row, path)
            except DamagedContent as damage:
                raise DatasetError(f"{path}: {damage}") from damage

        self._table.account.metadata.update(filter(None, paths))
        if not any(paths):
            return [None] * len(paths)
        return list(with_progress_bar(read_row, range(len(paths)), _THREADS, "reading columns", per_task=256))

    def _name_in_message(self, paths: list[str], row: int) -> str:
        """Returns a row's file among `paths`, or else its picture."""
        return self._table.locate(paths[row] or self._table.names[row])


def _has_split(path: str) -> list[int]:
    """Returns [1] if a JSON file has the field "split", and otherwise [0]. That is stored as the file's header."""
    try:
        record = dict(read_json(path, "latin-1"))  # Any bytes are text in this encoding.
        return [int("split" in map(plain_name, record))]
    except (DatasetError, TypeError, ValueError, AttributeError):  # It holds no record.
        return [0]
