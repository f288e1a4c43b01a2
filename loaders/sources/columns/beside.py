"""Columns in files beside loose samples: `a.cls`, `a.long.txt`, `long/a.txt`, and the fields of `a.json`."""

from __future__ import annotations

import posixpath
from typing import Any, Callable

from loaders.errors import DamagedContent, DatasetError
from loaders.parallel.spread import with_progress_bar
from loaders.sources.captions import CaptionReader
from loaders.sources.index import Index
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.pairing import without_extension
from loaders.sources.picture import is_place_pattern
from loaders.sources.tables.json_text import read_json
from loaders.sources.tables.table import LazyTable, Table
from loaders.storage.paths import files_among

_READERS = 8


class FilesBeside:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.used: set[str] = set()
        self._records: Table | None = None

    def texts(self, name: str) -> tuple[list[str | None], list[str]] | None:
        """Each sample's text and file, if any sample has a file of this ending, subfolder or pattern."""
        if name.rpartition(".")[2].lower() in (*IMAGE_EXTENSIONS, "json"):
            return None
        forms: list[Callable[[str], str]] = [
            lambda stem: f"{stem}.{name}",
            lambda stem: f"{stem}.{name}.txt",
            lambda stem: f"{name}/{stem}.txt",
            lambda stem: f"{name}/{stem.partition('/')[2]}.txt",
        ]
        if is_place_pattern(name):
            forms = [
                lambda stem: posixpath.join(posixpath.dirname(stem), name.replace("{stem}", posixpath.basename(stem)))
            ]
        reader = CaptionReader()
        for form in forms:
            if found := self._read(form, lambda path: reader.text(path, None, self._index.encoding).strip() or None):
                return found
        return None

    def records(self) -> Table:
        """Only the fields that are asked for become columns, since each file may have its own."""
        if self._records is None:
            found = self._read(lambda stem: f"{stem}.json", read_json) if self._index.is_loose else None
            records, paths = found or ([], [])
            records = [each if isinstance(each, dict) else {} for each in records]
            names = dict.fromkeys(name for record in records for name in record)
            readers = {name: lambda name=name: [record.get(name) for record in records] for name in names}
            self._records = LazyTable(self._index.root, len(records), readers, paths.__getitem__)
        return self._records

    def _read(self, form: Callable[[str], str], read: Callable[[str], Any]) -> tuple[list[Any], list[str]] | None:
        index = self._index
        paths = [form(without_extension(key)) for key in index.keys]
        present = set(files_among(index.root, paths, exact_names=True))
        if not present:
            return None
        self.used.update(present)

        def one(path: str) -> Any:
            try:
                return read(index.locate(path)) if path in present else None
            except DamagedContent as damage:
                raise DatasetError(f"{index.locate(path)}: {damage}") from damage

        cells = list(with_progress_bar(one, paths, _READERS, "reading columns", per_task=256))
        return cells, list(map(index.locate, paths))
