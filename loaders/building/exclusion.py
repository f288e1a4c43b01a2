"""For `Loader(exclude=keys)`: finds the samples that the keys name."""

from __future__ import annotations

import itertools
import logging
import os
import posixpath
from collections import defaultdict
from numbers import Integral
from typing import Any, Collection, Iterable, Iterator

from loaders import system
from loaders.errors import SettingError
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.sources.catalog import Catalog
from loaders.sources.listing import ARRAY_EXTENSIONS, IMAGE_EXTENSIONS, extension_of, folder_of
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.storage.paths import full_path

log = logging.getLogger("loaders")

_MOST_NAMED = 20


def checked_keys(given: Any) -> frozenset[str]:
    """Returns the keys as text. Numbers are keys too, since a column of them may identify the samples."""
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        raise SettingError(f"exclude must be a list of keys, not {type(given).__name__}")
    keys = list(given)
    for key in keys:
        if not isinstance(key, (str, os.PathLike, Integral)):
            raise SettingError(f'exclude must hold keys, as batch["key"] does, not {type(key).__name__}')
    return frozenset(map(str, keys))


def find_excluded(catalog: Catalog, keys: Collection[str]) -> tuple[frozenset[int], set[str]]:
    """Returns the samples that the keys name, and how reports name them and any skipped files among the keys."""
    if not keys:
        return frozenset(), set()
    samples: list[int] = []
    labels: set[str] = set()
    pictures_by_key: dict[str, dict[str, str]] = defaultdict(dict)  # Each picture comes with a key for it alone.
    for source, table in enumerate(catalog.tables):
        for key, name, rows in _matches(catalog, source, keys):
            files = [table.names[row] for row in rows] or [name]
            label = catalog.label(source, name)
            picture = table.locate(files[0]) if table.reader.names_last else label
            pictures_by_key[key][picture] = label
            samples += [catalog.starts[source] + row for row in rows]
            labels.add(label)
            labels.update(catalog.label(source, file) for file in files)
    for key, pictures in sorted(pictures_by_key.items()):
        if len(pictures) > 1:
            raise SettingError(
                f"exclude has {key!r}, which names different samples in {len(pictures)} sources. "
                f"Give those that you mean in full: {_some_of(pictures.values())}"
            )
    if unmatched := set(keys).difference(pictures_by_key):
        _check_unmatched(catalog, unmatched, are_all=not pictures_by_key)
    return frozenset(samples), labels


def _matches(catalog: Catalog, source: int, keys: Collection[str]) -> Iterator[tuple[str, str, list[int]]]:
    """Yields each key that a source has, its name there, and its rows. A file that was skipped has none."""
    table = catalog.tables[source]
    meanings = {key: _meanings(key, catalog, source) for key in keys}
    candidates = set().union(*meanings.values())
    rows_by_name: dict[str, list[int]] = {name: [] for name, _ in table.account.skipped if name in candidates}
    rows_by_name.update(_rows_by_name(_identities(table), candidates))
    if table.reader.names_last:  # Reports name the file at fault, which may be a sample's mask or its caption.
        other_files = [*list(table.files.values())[1:], table.caption_files]
        rows_by_name = {**_rows_by_name(other_files, candidates), **rows_by_name}
    for key, names in meanings.items():
        if name := next((name for name in names if name in rows_by_name), ""):
            yield key, name, rows_by_name[name]


def _rows_by_name(columns: Iterable[Strings], names: set[str]) -> dict[str, list[int]]:
    """Returns the rows in which any of these columns has each of the names."""
    rows = defaultdict(list)
    for column in columns:
        for row, name in itertools.compress(enumerate(column), map(names.__contains__, column)):
            rows[name].append(row)
    return rows


def _check_unmatched(catalog: Catalog, keys: set[str], are_all: bool) -> None:
    """Refuses keys that are spelled unlike the dataset's. Others may name samples that were deleted or filtered out."""
    problem = f"exclude has {len(keys)} keys that match no sample: {_some_of(keys)}"
    may_be_filtered = any(table.account.dropped for table in catalog.tables)  # Such samples have no row.
    if are_all and not may_be_filtered and not _file_names_among(keys, catalog):
        raise SettingError(f"{problem}. Keys are such as {catalog.tables[0].keys[0]!r}")
    if misspelled := next(_misspelled(catalog, keys), None):
        key, label = misspelled
        raise SettingError(
            f"exclude has {key!r}, which matches no sample. Write {label!r} if you mean that, or remove it"
        )
    if not may_be_filtered:
        log.warning("%s. Mend them, or remove them if their files are gone", problem)


def _file_names_among(keys: set[str], catalog: Catalog) -> list[str]:
    """Returns the keys that look like a sample's file."""
    extensions = {*IMAGE_EXTENSIONS, *ARRAY_EXTENSIONS}
    extensions.update(extension_of(table.names[0]) for table in catalog.tables if table.reader.is_loose)
    return [key for key in keys if extension_of(key) in extensions or ".parquet/" in key]


def _misspelled(catalog: Catalog, keys: set[str]) -> Iterator[tuple[str, str]]:
    """Yields each key that is a sample's path without its extension or with other first folders, and that sample."""
    keys_by_file_name = defaultdict(list)
    for key in sorted(keys - _deleted_files(catalog, keys)):
        keys_by_file_name[posixpath.basename(system.slashed(key))].append(key)
    for source, table in enumerate(catalog.tables):
        if not keys_by_file_name or table.ids is not None:
            continue
        for name in table.names:
            whole = f"/{posixpath.basename(table.root)}/{name}"
            for path in (whole, posixpath.splitext(whole)[0]):
                for key in keys_by_file_name.get(posixpath.basename(path), ()):
                    typed = f"/{system.slashed(key)}"
                    if path.endswith(typed) or typed.endswith(path):
                        yield key, catalog.label(source, name)


def _deleted_files(catalog: Catalog, unmatched: set[str]) -> set[str]:
    """Returns the keys that name a file in one of the samples' folders. They are spelled right, so it is gone."""
    deleted = set()
    for source, table in enumerate(catalog.tables):
        folders = set(map(folder_of, table.names))
        for key in _file_names_among(unmatched, catalog):
            if folders.intersection(map(folder_of, _meanings(key, catalog, source))):
                deleted.add(key)
    return deleted


def check_substitutes(builder: Builder) -> None:
    """Stops now, and not at some later step, if a bucket has nothing that can stand in for its excluded samples."""
    for index, bucket in enumerate(builder.arrangement.buckets):
        first_samples = [part.samples.item(0) for part in bucket.parts or [bucket]]
        builder.without_excluded(Slots.of(first_samples, index))


def _meanings(key: str, catalog: Catalog, source: int) -> list[str]:
    """Returns the names that a key may stand for, the surest first: itself, a report's label, or a file's path."""
    prefix, suffix = catalog.label(source, "\0").split("\0")
    unlabelled = key
    if key.startswith(prefix) and key.endswith(suffix):
        unlabelled = key[len(prefix) : len(key) - len(suffix)]
    root = f"{catalog.tables[source].root}/"
    paths = key, posixpath.normpath(system.slashed(key)), full_path(key)
    relative_paths = [path[len(root) :] for path in paths if path.startswith(root)]
    return [key, unlabelled, *paths, *relative_paths]


def _identities(table: SampleTable) -> list[Strings]:
    """Returns the keys, and also the files' names unless those only count the records."""
    return [table.keys, table.names] if table.ids is not None and table.reader.names_last else [table.keys]


def _some_of(keys: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(keys)[:_MOST_NAMED]))
    return f"{shown} and more" if len(keys) > _MOST_NAMED else shown
