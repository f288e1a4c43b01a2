"""Finds a column by name: in a joined table, in the dataset's own, in files beside the samples, or in their paths."""

from __future__ import annotations

import functools
import posixpath
import re
from typing import Any

import numpy as np

from loaders.errors import MissingColumn
from loaders.sources.columns import Column, no_column, typed
from loaders.sources.listing import folder_of
from loaders.sources.select.beside import Beside
from loaders.sources.select.places import held_out_places
from loaders.sources.splits import is_split_name
from loaders.sources.table import SampleTable

SPLIT = "split"
LABEL = "label"
LABEL_NAME = "label_name"
_CLASS_COLUMNS = ("cls", "class", "cls2")
_SHARD = re.compile(r"(?i).*?\.(?:tar|parquet)(?=/)")
_FROM_PATH = ("key", "stem", "folder")


class Lookup:
    """All the columns of one sample table. Each of its layers has `names` and `find`."""

    def __init__(self, table: SampleTable, whole: Lookup | None = None) -> None:
        """`whole` is the dataset's own lookup, if the table has only its samples with no row."""
        self._table = table
        self._whole = whole
        self.own = table.columns
        self.beside = Beside(table) if table.reader.is_loose else None
        self.joined: Any = None
        self.keys: list[str] = []  # those that `key=` gives
        self._found: dict[tuple[str, bool], Column | None] = {}

    def __getitem__(self, name: str) -> Column:
        column = self.find(name)
        if column is None:
            raise no_column(self.own.place(0) if self.own else self._table.root, name, self.names)
        if all(cell is None for cell in column.cells):
            raise MissingColumn(f"{column.place(0)}: no record has a value for {name!r}, here or below")
        return column

    @functools.cached_property
    def held_out_places(self) -> dict[str, str]:
        """A picture's path -> its split, if that is held out and no column is needed to tell it."""
        return self._whole.held_out_places if self._whole else held_out_places(self._table)

    @property
    def names(self) -> list[str]:
        layers = filter(None, (self.joined, self.own or self.beside))
        return list(dict.fromkeys([*(name for layer in layers for name in layer.names), *_FROM_PATH]))

    def find(self, name: str) -> Column | None:
        """Returns a stored column, or else one that follows from the samples' paths."""
        table = self._table
        if column := self.stored(name):
            return column
        if name in _FROM_PATH:
            return Column(name, typed(self._from_path(name)), table.first_path)
        if name == LABEL_NAME and (label := self.find(LABEL)) and label.classes:
            return Column(name, typed(label.texts()), label.place)
        if name == SPLIT:
            return self._split_by_place()
        return self._label() if name == LABEL else None

    def stored(self, name: str) -> Column | None:
        """Returns a column that a table or a file holds."""
        key = name, self.joined is None
        if key not in self._found:
            found = (layer.find(name) for layer in filter(None, (self.joined, self.own, self.beside)))
            self._found[key] = next(filter(None, found), None)
        return self._found[key]

    def _from_path(self, name: str) -> list[str | None]:
        """A picture that has no path has no stem, since a row's number would be joined on. Its folder is its shard."""
        table = self._table
        if name == "key":
            return list(table.names if table.settings.get("key") else table.keys)
        paths = table.reader.picture_paths(table, np.arange(len(table)))
        if name == "stem":
            return [posixpath.splitext(posixpath.basename(path))[0] or None for path in paths]
        return [posixpath.basename(folder_of(path or own)) for path, own in zip(paths, table.names)]

    def _split_by_place(self) -> Column | None:
        """Returns the splits that paths, lists or shards' names tell, if any is held out. The rest is "train"."""
        table = self._table
        shards = (self._whole or self)._table.account.held_out_shards
        if not (self.held_out_places or shards):
            return None
        paths = table.reader.picture_paths(table, np.arange(len(table)))
        splits = [self.held_out_places.get(path, "train") for path in paths]
        for row, name in enumerate(table.names if shards else ()):
            shard = _SHARD.match(name)
            splits[row] = shards.get(shard[0] if shard else "", splits[row])
        return Column(SPLIT, typed(splits), table.first_path)

    def _label(self) -> Column | None:
        """Returns a lone ClassLabel, a `.cls` file, or else the class folders as torchvision numbers them."""
        labelled = [name for name in self.own.classes if name in self.own.names] if self.own else []
        for name in labelled if len(labelled) == 1 else _CLASS_COLUMNS:
            if column := self.stored(name):
                return column
        paths = [name.split("/")[:-1] for name in self._table.names] if self.beside else []
        depth = 0
        while any(path[depth + 1 :] for path in paths):  # A level of splits holds no classes, nor does a lone folder.
            names = {"".join(path[depth : depth + 1]) for path in paths}
            if len(names) > 1 and not all(map(is_split_name, names)):
                break
            depth += 1
        folders = ["".join(path[depth : depth + 1]) for path in paths]
        classes = sorted(set(folders) - {""})
        numbers = {name: number for number, name in enumerate(classes)}
        cells = typed(list(map(numbers.get, folders)))
        return Column(LABEL, cells, self._table.first_path, classes=classes) if classes else None
