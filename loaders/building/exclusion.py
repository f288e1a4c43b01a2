"""`Loader(exclude=keys)`: the samples that the keys name."""

from __future__ import annotations

import logging
import os
from collections import Counter
from numbers import Integral
from typing import Any, Collection, Iterable, Iterator

import numpy as np

from loaders import system
from loaders.errors import SettingError
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.sources.index import Catalog, Index

log = logging.getLogger("loaders")

_NAMES_AT_ONCE, _MOST_NAMED = 1 << 16, 20


def checked_keys(given: Any) -> frozenset[str]:
    """Numbers are keys too, since a column of them may identify the samples."""
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        raise SettingError(f"exclude must be a list of keys, not {type(given).__name__}")
    keys = list(given)
    for key in keys:
        if not isinstance(key, (str, os.PathLike, Integral)):
            raise SettingError(f'exclude must hold keys, as batch["key"] does, not {type(key).__name__}')
    return frozenset(system.slashed(str(key)) if _is_path(key) else str(key) for key in keys)


def _is_path(key: Any) -> bool:
    """Other text may be a key from a column, whose backslashes must stay."""
    return isinstance(key, os.PathLike) or os.path.isabs(str(key))


def find_excluded(catalog: Catalog, keys: Collection[str]) -> tuple[frozenset[int], set[str]]:
    """The samples' numbers, and how reports name them and any skipped files among the keys.

    A key is a sample's name, with or without its source's root.
    """
    samples: list[int] = []
    labels: set[str] = set()
    sources_of: Counter[str] = Counter()
    for source, index in enumerate(catalog.indexes if keys else ()):
        wanted = {*keys, *(key[len(index.root) + 1 :] for key in keys if key.startswith(f"{index.root}/"))}
        found = dict(_named(index, wanted))
        names = {*found.values(), *(path for path, _ in index.skipped if path in wanted)}
        samples += [catalog.starts[source] + row for row in found]
        labels.update(catalog.label(source, name) for name in (*names, *map(index.keys.__getitem__, found)))
        sources_of.update({key for name in names for key in (name, index.locate(name)) if key in keys})
    if unmatched := set(keys).difference(sources_of):
        log.warning("exclude has %d keys that match no sample: %s", len(unmatched), _listed(unmatched))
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


def _named(index: Index, wanted: set[str]) -> Iterator[tuple[int, str]]:
    for start in range(0, len(index), _NAMES_AT_ONCE):
        names = index.names.take(np.arange(start, min(start + _NAMES_AT_ONCE, len(index))))
        if not wanted.isdisjoint(names):
            yield from ((row, name) for row, name in enumerate(names, start) if name in wanted)


def _listed(keys: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(keys)[:_MOST_NAMED])) + " and more" * (len(keys) > _MOST_NAMED)
