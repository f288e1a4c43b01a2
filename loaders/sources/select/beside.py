"""Columns in files beside loose samples: `a.cls`, `a.long.txt`, `long/a.txt`, and the fields of `a.json`."""

from __future__ import annotations

import functools
import posixpath
from typing import Any, Callable

from loaders.errors import DamagedContent, DatasetError
from loaders.parallel.spread import with_progress_bar
from loaders.sources.caption_reading import read_text
from loaders.sources.columns import Column, Columns, plain_name, typed
from loaders.sources.listing import IMAGE_EXTENSIONS, extension_of, stem_of
from loaders.sources.pairing import Files
from loaders.sources.picture import is_place_pattern
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json
from loaders.storage.headers import read_headers

_READERS = 8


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
        return self.records.names

    def find(self, name: str) -> Column | None:
        """Returns the files of this ending, subfolder or pattern, or else this field of the JSON files."""
        if paths := self._text_files(name):
            texts = self._read(paths, lambda _, path: read_text(path, self._table.encoding).strip() or None)
            return Column(name, typed(texts), functools.partial(self._place, paths), is_spelled=True, has_lines=True)
        column = self.records.find(name)
        if self.unreadable:
            raise DatasetError(self.unreadable[min(self.unreadable)])
        return column

    def may_tell_splits(self) -> bool:
        """Whether any sample has a `split`. What a JSON file holds is remembered, so it is read only once."""
        if not (self._listing and self._listing.others("json", "split")):
            return False
        paths = list(filter(None, self._files.beside(self._table.names, [".json"])))
        found = read_headers(self._table.root, paths, "has a split", _has_split, _READERS) if paths else []
        return (1,) in found or bool(self._text_files("split"))

    @functools.cached_property
    def records(self) -> Columns:
        """The fields of the JSON files. A file that holds only a text or a list of them has the field "caption"."""

        def read(row: int, path: str) -> Any:
            try:
                value = read_json(path, self._table.encoding)
            except DatasetError as error:
                self.unreadable[row] = str(error)
                return None
            is_text = isinstance(value[0] if isinstance(value, list) and value else value, str)
            return value if isinstance(value, dict) else {"caption": value} if is_text else None

        paths = self._files.beside(self._table.names, [".json"])
        records = [record or {} for record in self._read(paths, read)]

        def cells(name: str) -> list[Any]:
            return [record.get(name) for record in records]

        readers: Any = {name: functools.partial(cells, name) for name in dict.fromkeys(n for r in records for n in r)}
        return Columns(self._table.root, len(records), readers, functools.partial(self._place, paths))

    def _text_files(self, name: str) -> list[str]:
        """Returns each row's file for a column, or no list if no row has one."""
        if extension_of(name) in (*IMAGE_EXTENSIONS, "json"):
            return []
        if is_place_pattern(name):
            found = self._files.matching(name, list(self._table.names), [extension_of(name)])
            return [own[0] if own else "" for own in found] if any(found) else []
        for stems, ending in (
            (self._stems, f".{name}"),
            (self._stems, f".{name}.txt"),
            ([posixpath.join(name, stem) for stem in self._stems], ".txt"),
            ([posixpath.join(name, stem.partition("/")[2]) for stem in self._stems], ".txt"),
        ):
            if any(paths := self._files.first(stems, [ending])):
                return paths
        return []

    def _read(self, paths: list[str], read: Callable[[int, str], Any]) -> list[Any]:
        def one(row: int) -> Any:
            path = paths[row] and self._table.locate(paths[row])
            try:
                return read(row, path) if path else None
            except DamagedContent as damage:
                raise DatasetError(f"{path}: {damage}") from damage

        self._table.account.metadata.update(filter(None, paths))
        if not any(paths):
            return [None] * len(paths)
        return list(with_progress_bar(one, range(len(paths)), _READERS, "reading columns", per_task=256))

    def _place(self, paths: list[str], row: int) -> str:
        return self._table.locate(paths[row] or self._table.names[row])


def _has_split(path: str) -> list[int]:
    try:
        return [int("split" in map(plain_name, dict(read_json(path, "latin-1"))))]
    except (DatasetError, TypeError, ValueError, AttributeError):  # It holds no record.
        return [0]
