"""How saved state describes a set: its sources, a digest of each shard's keys, and what arranged it."""

from __future__ import annotations

import dataclasses
import json
import operator
import posixpath
import re
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import mix
from loaders.sources.catalog import Catalog
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable

# In place of a key column: the keys only count the records, or are the paths that the records give.
NUMBERED = "#"
BY_PATH = "/"
_COUNT_OF_RECORDS = re.compile(r" of [\d,]+ records>$")  # in the name of a source that has no path
_HASHED_AT_ONCE = 1 << 15  # These stay in the CPU's cache.
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class SourceSketch(NamedTuple):
    """A block is one shard's samples, or all of a source that has no shards."""

    id: int  # It stays with the source through an epoch's changes.
    path: str  # This and the next are digests, since state should not give away where data lies.
    name: str
    blocks: str  # "count:digest" of each block's keys, with spaces between
    key: str = ""  # the column that the keys come from

    def ranges(self) -> dict[str, range]:
        """Block -> its rows."""
        ranges, start = {}, 0
        for block in self.blocks.split():
            ranges[block] = range(start, start := start + int(block.partition(":")[0]))
        return ranges

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges().values()))


class Sketch(NamedTuple):
    sources: tuple[SourceSketch, ...]
    arrangement: str
    window: int
    listed_packs: str
    made_with: str  # JSON of `Arrangement.made_with`

    @property
    def name(self) -> str:
        """It is the same for two sets if their samples are, and are arranged alike."""
        facts = [[source.blocks for source in self.sources], self.arrangement, self.window]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    @property
    def ids(self) -> list[int]:
        return [source.id for source in self.sources]

    def with_ids(self, ids: Sequence[int]) -> Sketch:
        return self._replace(sources=tuple(source._replace(id=own) for source, own in zip(self.sources, ids)))

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "sources": list(map(list, self.sources)), "made_with": json.loads(self.made_with)}

    @classmethod
    def parse(cls, saved: Mapping[str, Any]) -> Sketch:
        """Raises KeyError, TypeError or ValueError if it is damaged."""
        sources = tuple(SourceSketch(int(own), *map(str, rest)) for own, *rest in saved["sources"])
        if not sources or not all(source.size for source in sources):
            raise ValueError("a source has no samples")
        listed_packs, made_with = str(saved["listed_packs"]), json.dumps(saved["made_with"])
        return cls(sources, str(saved["arrangement"]), int(saved["window"]), listed_packs, made_with)


class KnownSet(NamedTuple):
    """Enough to work out what was seen of a set."""

    arrangement: Arrangement
    keys: Callable[[], np.ndarray]  # a hash of each sample's


def sketch_of(catalog: Catalog, arrangement: Arrangement) -> Sketch:
    sources = []
    for number, table in enumerate(catalog.tables):
        key = table.settings.get("key", "").rpartition(" ")[0] or _kind_of_key(table)
        # Generated data has no keys to look at.
        blocks, key = (blocks_of(table), key) if arrangement.made_with else (f"{len(table)}:", NUMBERED)
        root = _COUNT_OF_RECORDS.sub("", table.root)
        path, name = (_digest(ascii(text).encode())[:8] for text in (root, posixpath.basename(root)))
        sources.append(SourceSketch(number, path, name, blocks, key))
    packs = arrangement.packs
    listed = _digest(np.concatenate((packs.starts, packs.samples)).astype("<i8").tobytes()) if packs else ""
    return Sketch(tuple(sources), *describe_arrangement(arrangement), listed, json.dumps(arrangement.made_with))


def _kind_of_key(table: SampleTable) -> str:
    if table.ids is not None:
        return BY_PATH
    return NUMBERED if table.is_numbered else ""


def keyed_as(saved: Sequence[Sketch], catalog: Catalog) -> Catalog:
    """Returns the catalog with the keys that saved state means. Unless it says so, it knows records by their names."""
    if any(source.key == BY_PATH for sketch in saved for source in sketch.sources):
        return catalog
    tables = [
        table
        if table.ids is None or "key" in table.settings
        else dataclasses.replace(table, ids=None, is_numbered=not table.reader.is_loose)
        for table in catalog.tables
    ]
    return catalog if all(map(operator.is_, tables, catalog.tables)) else Catalog(tables)


def describe_arrangement(arrangement: Arrangement) -> tuple[str, int]:
    """A digest of all in it that decides the order, and the window."""
    locality = arrangement.locality
    return arrangement.digest + (locality.digest if locality else ""), locality.window if locality else 0


def shard_edges(table: SampleTable) -> list[int]:
    """The rows where its blocks begin, and its length."""
    if not table.reader.window:
        return [0, len(table)]
    shards = table.reader.stored.array("shard")  # type: ignore[attr-defined]
    edges: list[int] = np.unique(shards.searchsorted(np.arange(shards[-1] + 2, dtype=shards.dtype))).tolist()
    return edges


def blocks_of(table: SampleTable) -> str:
    edges = shard_edges(table)
    return " ".join(
        f"{stop - start}:{_digest(packed(table.keys, start, stop))}" for start, stop in zip(edges, edges[1:])
    )


def packed(column: Strings, start: int, stop: int) -> memoryview:
    """These rows' bytes, each with a zero after it."""
    return memoryview(column.data)[column.starts[start] : column.starts[stop]]


def key_hashes(table: SampleTable, rows: Sequence[range]) -> np.ndarray:
    """64 bits for each key, made eight bytes at a time for many keys at once. Records of sets store them."""
    hashes, done = np.empty(sum(map(len, rows)), np.uint64), 0
    for some in (
        each[start : start + _HASHED_AT_ONCE] for each in rows for start in range(0, len(each), _HASHED_AT_ONCE)
    ):
        data = b"".join([packed(table.keys, some.start, some.stop), bytes(8)])
        words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        starts = table.keys.starts[some.start : some.stop + 1]
        places, left = starts[:-1] - starts[0], np.diff(starts) - 1
        own, done = hashes[done : done + len(some)], done + len(some)
        own[:] = left
        going: Any = slice(None)
        while len(left):
            own[going] = mix(own[going] ^ (words[places] & _FIRST_BYTES[np.minimum(left, 8)]), 0)
            places, left = places + 8, left - 8
            if left.min() <= 0:
                going, places, left = np.arange(len(own))[going][left > 0], places[left > 0], left[left > 0]
    return hashes


def all_key_hashes(tables: Sequence[SampleTable], rows: Sequence[Sequence[range]] | None = None) -> np.ndarray:
    parts = list(map(key_hashes, tables, rows or [[range(len(table))] for table in tables]))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:12]
