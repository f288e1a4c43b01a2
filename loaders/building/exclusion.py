"""`Loader(exclude=keys)`: the samples that the keys name."""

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
    """Numbers are keys too, since a column of them may identify the samples."""
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        raise SettingError(f"exclude must be a list of keys, not {type(given).__name__}")
    keys = list(given)
    for key in keys:
        if not isinstance(key, (str, os.PathLike, Integral)):
            raise SettingError(f'exclude must hold keys, as batch["key"] does, not {type(key).__name__}')
    return frozenset(map(str, keys))


def find_excluded(catalog: Catalog, keys: Collection[str]) -> tuple[frozenset[int], set[str]]:
    """Returns the samples' numbers, and how reports name them and any skipped files among the keys."""
    samples: list[int] = []
    labels: set[str] = set()
    meant: dict[str, dict[str, str]] = defaultdict(dict)  # key -> each picture that it names -> a key for that alone
    for source, table in enumerate(catalog.tables if keys else ()):
        meanings = {key: _meanings(key, catalog, source) for key in keys}
        wanted = set().union(*meanings.values())
        found: dict[str, list[int]] = {name: [] for name, _ in table.account.skipped if name in wanted}
        for column in _identities(table):
            for row, name in itertools.compress(enumerate(column), map(wanted.__contains__, column)):
                found.setdefault(name, []).append(row)
        for key, names in meanings.items():
            if name := next(filter(found.__contains__, names), ""):
                files = [table.names[row] for row in found[name]] or [name]
                label = catalog.label(source, name)
                meant[key][table.locate(files[0]) if table.reader.names_last else label] = label
                samples += [catalog.starts[source] + row for row in found[name]]
                labels.update([label], (catalog.label(source, file) for file in files))
    for key, pictures in sorted(meant.items()):
        if len(pictures) > 1:
            raise SettingError(
                f"exclude has {key!r}, which names different samples in {len(pictures)} sources. "
                f"Give those that you mean in full: {_listed(pictures.values())}"
            )
    if unmatched := set(keys).difference(meant):
        _check_unmatched(catalog, unmatched, are_all=not meant)
    return frozenset(samples), labels


def _check_unmatched(catalog: Catalog, keys: set[str], are_all: bool) -> None:
    """Refuses keys that are spelled unlike the dataset's. Others may name samples that were deleted or filtered out."""
    problem = f"exclude has {len(keys)} keys that match no sample: {_listed(keys)}"
    may_be_filtered = any(table.account.dropped for table in catalog.tables)  # Such samples have no row.
    if are_all and not may_be_filtered and not any(map(_names_a_file, keys)):
        raise SettingError(f"{problem}. Keys are such as {catalog.tables[0].keys[0]!r}")
    if misspelled := next(_misspelled(catalog, keys), None):
        key, label = misspelled
        raise SettingError(
            f"exclude has {key!r}, which matches no sample. Write {label!r} if you mean that, or remove it"
        )
    if not may_be_filtered:
        log.warning("%s. Mend them, or remove them if their files are gone", problem)


def _names_a_file(key: str) -> bool:
    return extension_of(key) in IMAGE_EXTENSIONS | ARRAY_EXTENSIONS or ".parquet/" in key


def _misspelled(catalog: Catalog, keys: set[str]) -> Iterator[tuple[str, str]]:
    """Yields each key that is a sample's path without its extension or with other first folders, and that sample."""
    for source, table in enumerate(catalog.tables):
        folders = set(map(folder_of, table.names))
        in_a_folder = [key for key in keys if folders.intersection(map(folder_of, _meanings(key, catalog, source)))]
        keys = keys - {key for key in in_a_folder if _names_a_file(key)}  # Those are spelled right, and are gone.
    by_last_part = defaultdict(list)
    for key in sorted(keys):
        by_last_part[posixpath.basename(system.slashed(key))].append(key)
    for source, table in enumerate(catalog.tables):
        for name in table.names if keys and table.ids is None else ():
            full = f"/{posixpath.basename(table.root)}/{name}"
            for path in (full, posixpath.splitext(full)[0]):
                for key in by_last_part.get(posixpath.basename(path), ()):
                    spelled = f"/{system.slashed(key)}"
                    if path.endswith(spelled) or spelled.endswith(path):
                        yield key, catalog.label(source, name)


def check_substitutes(builder: Builder) -> None:
    """Refuses now what would stop the run at some later step."""
    for number, bucket in enumerate(builder.arrangement.buckets):
        builder.without_excluded(Slots.of([part.samples.item(0) for part in bucket.parts or [bucket]], number))


def _meanings(key: str, catalog: Catalog, source: int) -> list[str]:
    """Returns the names that a key may stand for, the surest first: itself, a report's label, or a file's path."""
    start, end = catalog.label(source, "\0").split("\0")
    labelled = key[len(start) : len(key) - len(end)] if key.startswith(start) and key.endswith(end) else key
    root = f"{catalog.tables[source].root}/"
    paths = key, posixpath.normpath(system.slashed(key)), full_path(key)
    return [key, labelled, *paths, *(path[len(root) :] for path in paths if path.startswith(root))]


def _identities(table: SampleTable) -> list[Strings]:
    """Returns the keys, and also the files' names unless those only count the records."""
    return [table.keys, table.names] if table.ids is not None and table.reader.names_last else [table.keys]


def _listed(keys: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(keys)[:_MOST_NAMED]))
    return f"{shown} and more" if len(keys) > _MOST_NAMED else shown
