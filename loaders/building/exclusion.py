"""`Loader(exclude=keys)`: the samples that the keys name."""

from __future__ import annotations

import itertools
import logging
import os
import posixpath
from collections import Counter
from numbers import Integral
from typing import Any, Collection, Iterable

from loaders import system
from loaders.errors import SettingError
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.sources.catalog import Catalog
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
    sources_of: Counter[str] = Counter()
    for source, table in enumerate(catalog.tables if keys else ()):
        meanings = {key: _meanings(key, catalog, source) for key in keys}
        wanted = set().union(*meanings.values())
        found: dict[str, list[int]] = {name: [] for name, _ in table.account.skipped if name in wanted}
        for column in _identities(table):
            for row, name in itertools.compress(enumerate(column), map(wanted.__contains__, column)):
                found.setdefault(name, []).append(row)
        for key, names in meanings.items():
            if name := next(filter(found.__contains__, names), ""):
                sources_of[key] += 1
                samples += [catalog.starts[source] + row for row in found[name]]
                labels.update(
                    catalog.label(source, each) for each in (name, *map(table.names.__getitem__, found[name]))
                )
    if unmatched := set(keys).difference(sources_of):
        problem = f"exclude has {len(unmatched)} keys that match no sample: {_listed(unmatched)}"
        may_be_filtered = any(table.account.dropped for table in catalog.tables)  # Such samples have no row.
        if not (sources_of or may_be_filtered):
            raise SettingError(f"{problem}. Keys are such as {catalog.tables[0].keys[0]!r}")
        log.warning("%s", problem)
    if shared := [key for key, count in sources_of.items() if count > 1]:
        log.warning(
            "exclude drops %s from each source that has such a key; to name one source's, give its full path",
            _listed(shared),
        )
    return frozenset(samples), labels


def check_substitutes(builder: Builder) -> None:
    """Refuses now what would stop the run at some later step."""
    for number, bucket in enumerate(builder.arrangement.buckets):
        builder.without_excluded(Slots.of([part.samples.item(0) for part in bucket.parts or [bucket]], number))


def _meanings(key: str, catalog: Catalog, source: int) -> list[str]:
    """Returns the names that a key may stand for, the surest first: itself, a report's label, or a file's path."""
    start, end = catalog.label(source, "\0").replace(repr("\0"), "'\0'").split("\0")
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
