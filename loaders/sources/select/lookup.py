"""Finds a column by name: in a joined table, in the dataset's own, in files beside the samples, or in their paths."""

from __future__ import annotations

import functools
import posixpath
import re
from typing import Iterable, Protocol

from loaders.errors import MissingColumn
from loaders.sources.columns import Column, Columns, no_column, typed
from loaders.sources.listing import folder_of
from loaders.sources.select.beside import Beside
from loaders.sources.select.held_out_paths import held_out_paths
from loaders.sources.select.identity import all_picture_paths
from loaders.sources.splits import is_split_name
from loaders.sources.table import SampleTable

SPLIT = "split"
LABEL = "label"
LABEL_NAME = "label_name"
_CLASS_COLUMNS = ("cls", "class", "cls2")
_SHARD = re.compile(r"(?i).*?\.(?:tar|parquet)(?=/)")  # the start of a sample's name
_FROM_PATH = ("key", "stem", "folder")


class Joined(Protocol):
    """The columns that a join adds. See `Join`."""

    other: Columns
    names: list[str]

    def find(self, name: str) -> Column | None: ...

    def peek(self, name: str) -> Column | None: ...


class Lookup:
    """All the columns of one sample table. Its layers are `joined`, `dataset` and `beside`. Each hides the later ones.

    `whole` is the whole dataset's lookup, if this table has only the samples that got no row there.
    """

    def __init__(self, table: SampleTable, whole: Lookup | None = None) -> None:
        self._table = table
        self._whole = whole
        self.joined: Joined | None = None
        self.dataset: Columns | None = table.columns  # the dataset's own table, if it has one
        self.beside = Beside(table) if table.reader.is_loose else None
        self.keys: list[str] = []  # those that `key=` gives
        self._stored: dict[tuple[str, bool], Column | None] = {}  # by name, and whether there was a join yet

    def __getitem__(self, name: str) -> Column:
        """Returns a column, or refuses one that is absent or has no value at all."""
        column = self.find(name)
        if column is None:
            where = self.dataset.name_row(0) if self.dataset else self._table.root
            raise no_column(where, name, self.names)
        if all(cell is None for cell in column.cells):
            raise MissingColumn(f"{column.name_row(0)}: no record has a value for {name!r}, here or below")
        return column

    @functools.cached_property
    def held_out_paths(self) -> dict[str, str]:
        """A picture's path -> its split, if that is held out and no column is needed to tell it."""
        return self._whole.held_out_paths if self._whole else held_out_paths(self._table)

    @property
    def names(self) -> list[str]:
        """The columns to offer the user. The files beside the samples are read for that only if there is no table."""
        layers = filter(None, (self.joined, self.dataset or self.beside))
        names = [name for layer in layers for name in layer.names]
        return list(dict.fromkeys([*names, *_FROM_PATH]))

    def find(self, name: str) -> Column | None:
        """Returns a stored column, or else one that follows from the samples' paths."""
        if column := self.stored(name):
            return column
        if name in _FROM_PATH:
            return Column(name, typed(self._from_path(name)), self._table.first_path)
        if name == SPLIT:
            return self._split_by_path()
        if name == LABEL:
            return self._stored_label() or self._label_by_folder()
        if name == LABEL_NAME and (label := self.find(LABEL)) and label.classes:
            return Column(name, typed(label.texts()), label.name_row)
        return None

    def stored(self, name: str) -> Column | None:
        """Returns a column that a table or a file holds."""
        cache_key = (name, self.joined is not None)
        if cache_key not in self._stored:
            self._stored[cache_key] = self._in_first_layer(name)
        return self._stored[cache_key]

    def _in_first_layer(self, name: str) -> Column | None:
        for layer in (self.joined, self.dataset, self.beside):
            if layer and (column := layer.find(name)):
                return column
        return None

    def _from_path(self, name: str) -> list[str | None]:
        """Returns each sample's "key", "stem" or "folder".

        A picture that has no path has no stem, since a row's number would be joined on. Its folder is its shard.
        """
        table = self._table
        if name == "key":
            return list(table.names if table.settings.get("key") else table.keys)
        paths = all_picture_paths(table)
        if name == "stem":
            return [posixpath.splitext(posixpath.basename(path))[0] or None for path in paths]
        return [posixpath.basename(folder_of(path or sample)) for path, sample in zip(paths, table.names)]

    def _split_by_path(self) -> Column | None:
        """Returns the splits that paths, lists or shards' names tell, if any is held out. The rest is "train"."""
        whole = self._whole or self
        split_of_shard = whole._table.account.held_out_shards
        if not (self.held_out_paths or split_of_shard):
            return None
        splits = [self.held_out_paths.get(path, "train") for path in all_picture_paths(self._table)]
        if split_of_shard:
            for row, name in enumerate(self._table.names):
                match = _SHARD.match(name)
                shard = match[0] if match else ""
                splits[row] = split_of_shard.get(shard, splits[row])
        return Column(SPLIT, typed(splits), self._table.first_path)

    def _stored_label(self) -> Column | None:
        """Returns the one column whose classes have names, or else a usual one, such as that of `.cls` files."""
        with_classes = [name for name in self.dataset.classes if name in self.dataset.names] if self.dataset else []
        names = with_classes if len(with_classes) == 1 else _CLASS_COLUMNS
        return next(filter(None, map(self.stored, names)), None)

    def _label_by_folder(self) -> Column | None:
        """Returns the class folders of loose files, as torchvision numbers them."""
        if not self.beside:
            return None
        folders = _class_folders(self._table.names)
        classes = sorted(set(folders) - {""})
        if not classes:
            return None
        labels = {name: label for label, name in enumerate(classes)}
        return Column(LABEL, typed(list(map(labels.get, folders))), self._table.first_path, classes=classes)


def _class_folders(paths: Iterable[str]) -> list[str]:
    """Returns each file's folder at the first level that can hold classes, else at the last, or "" if it lies higher.

    A level of splits holds no classes, nor does a lone folder.
    """
    parents = [path.split("/")[:-1] for path in paths]
    level: list[str] = []
    for depth in range(max(map(len, parents), default=0)):
        level = [folders[depth] if depth < len(folders) else "" for folders in parents]
        names = set(level)
        if len(names) > 1 and not all(map(is_split_name, names)):
            break
    return level
