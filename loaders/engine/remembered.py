"""Keeps a cached sample's place and tokenized captions in memory, which leaves a stat() per file to do.

Finding them again takes longer than copying the pixels. Beyond the limits below, that is done each time.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from loaders.cache.keys import Status, current_status, key_of_status, settled_status
from loaders.cache.records import Record
from loaders.engine.cached import CachedRows
from loaders.engine.content import Pick
from loaders.engine.texts import Text, Texts

MOST_SAMPLES = 150_000
_MOST_CHARACTERS = 40_000_000


class Known(NamedTuple):
    paths: tuple[str, ...]
    status: tuple[Status, ...]
    record: Record
    texts: tuple[Text, ...]  # one for each caption that it can get


class Remembered:
    """Safe on many threads."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Known] = {}
        self._characters = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Remembered, ()

    def recall(self, texts: Texts, cached: CachedRows, bucket: int, samples: Sequence[int]) -> list[Known] | None:
        """None unless all of the samples are in the cache, and their files have not changed."""
        found = []
        for sample in samples:
            known = self._known.get((bucket, sample)) or self._learn(texts, cached, bucket, sample)
            if known is None:
                return None
            found.append(known)
        paths, statuses, _, _ = zip(*found)
        if current_status(list(itertools.chain.from_iterable(paths))) == tuple(itertools.chain.from_iterable(statuses)):
            return found
        self.forget(bucket, samples)
        return None

    def forget(self, bucket: int, samples: Sequence[int]) -> None:
        for sample in samples:
            self._known.pop((bucket, sample), None)

    def _learn(self, texts: Texts, cached: CachedRows, bucket: int, sample: int) -> Known | None:
        source, index, place = texts.catalog.find(sample)
        if self._characters > _MOST_CHARACTERS or place in index.unusable:
            return None
        pick = Pick(0, index, place)
        key, paths = cached.indexed_key(pick), []
        status: tuple[Status, ...] | None = ()
        if key is None:
            pictures = list(index.paths(place).values())
            paths = [*pictures, *map(index.locate, filter(None, [index.captions[place]]))]
            status = settled_status(paths)  # before the captions are read, so that an edit in between shows
            key = key_of_status(pictures, status, cached.variant(pick)) if status else None
        (record,) = cached.shelf.records.find([key])
        if status is None or record is None:
            return None
        try:
            variants, name = texts.variants(source, place), index.keys[place]
            captions = texts.rules[source].every_caption(variants)
            encoded = tuple(texts.encode(source, index, place, each, name, not variants) for each in captions)
        except Exception:  # the usual path meets it too, and reports it
            return None
        self._characters += sum(map(len, captions))
        self._known[bucket, sample] = known = Known(tuple(paths), status, record, encoded)
        return known
