"""How saved state describes a set: its sources, a digest of each shard's keys, and what arranged it."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.errors import DamagedContent, StorageError
from loaders.plan.arrangement import Arrangement
from loaders.resume.keys import BY_NAME, BY_PATH, NUMBERED, key_hashes, keys_of, kind_of_key, packed
from loaders.sources.caption_reading import captions_of
from loaders.sources.catalog import Catalog
from loaders.sources.table import SampleTable

_COUNT_OF_RECORDS = re.compile(r" of [\d,]+ records>$")  # in the name of a source that has no path
_CAPTIONS_SAMPLED = 6


class SourceSketch(NamedTuple):
    """One source of a set. A block is one shard's samples, or all of a source that has no shards.

    It holds digests, since state should be small, and should not give away where data lies.
    """

    id: int  # It stays with the source through an epoch's changes.
    path: str
    name: str  # the path's last part
    blocks: str  # "count:digest" of each block's keys, with spaces between
    key: str = BY_NAME  # the column that the keys come from, or another kind of key
    selection: str = ""  # the rows that filters keep
    contents: str = ""  # "part:digest" of what the rows hold, where their keys are only their numbers
    captions: str = ""  # "key:digest" of a few captions, since another source may have the same keys

    def ranges(self) -> dict[str, range]:
        """Returns each block's rows."""
        ranges = {}
        start = 0
        for block in self.blocks.split():
            ranges[block] = range(start, start + int(block.partition(":")[0]))
            start = ranges[block].stop
        return ranges

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges().values()))


class Sketch(NamedTuple):
    sources: tuple[SourceSketch, ...]
    arrangement: str
    window: int
    listed_packs: str
    made_with: Any  # `Arrangement.made_with`

    @property
    def name(self) -> str:
        """It is the same for two sets if their samples are, and are arranged alike."""
        facts = [[source.blocks for source in self.sources], self.arrangement, self.window]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    @property
    def ids(self) -> list[int]:
        return [source.id for source in self.sources]

    @classmethod
    def parse(cls, saved: Mapping[str, Any]) -> Sketch:
        """Reads what `_asdict()` gave, after JSON. Raises KeyError, TypeError or ValueError if it is damaged."""
        sources = tuple(SourceSketch(int(own), *map(str, rest)) for own, *rest in saved["sources"])
        if not sources or not all(source.size for source in sources):
            raise ValueError("a source has no samples")
        listed_packs = str(saved["listed_packs"])
        return cls(sources, str(saved["arrangement"]), int(saved["window"]), listed_packs, saved["made_with"])


class KnownSet(NamedTuple):
    """Enough to work out what was seen of a set."""

    arrangement: Arrangement
    keys: Callable[[], np.ndarray]  # a hash of each sample's


def sketch_of(catalog: Catalog, arrangement: Arrangement) -> Sketch:
    """Describes a loader's own set. Its sources' ids are their places."""
    sources = []
    for place, table in enumerate(catalog.tables):
        root = _COUNT_OF_RECORDS.sub("", table.root)
        source = SourceSketch(place, _short(root), _short(posixpath.basename(root)), f"{len(table)}:", NUMBERED)
        if arrangement.made_with:  # Generated data has no keys to look at.
            source = with_keys(source, table, kind_of_key(table))
        sources.append(source)
    packs = arrangement.packs
    listed = _digest(np.concatenate((packs.starts, packs.samples)).astype("<i8").tobytes()) if packs else ""
    return Sketch(tuple(sources), *describe_arrangement(arrangement), listed, arrangement.made_with)


def with_keys(source: SourceSketch, table: SampleTable, kind: str) -> SourceSketch:
    """Completes a source's description from its table, going by one kind of key."""
    contents = {} if kind == BY_PATH else table.settings.get("contents", {})
    return source._replace(
        blocks=blocks_of(table, kind),
        key=kind,
        selection=table.settings.get("filter", "").rpartition(" ")[2],
        contents=" ".join(f"{_short(part)}:{digest[:8]}" for part, digest in contents.items()),
        captions=_sampled_captions(table),
    )


def pairs_in(text: str) -> dict[str, str]:
    """Reads a source's `contents` or `captions`."""
    return dict(pair.partition(":")[::2] for pair in text.split())


def describe_arrangement(arrangement: Arrangement) -> tuple[str, int]:
    """Returns a digest of all in it that decides the order, and the window."""
    locality = arrangement.locality
    if locality is None:
        return arrangement.digest, 0
    return arrangement.digest + locality.digest, locality.window


def blocks_of(table: SampleTable, kind: str) -> str:
    keys = keys_of(table, kind)
    edges = _block_edges(table)
    return " ".join(f"{stop - start}:{_digest(packed(keys, start, stop))}" for start, stop in zip(edges, edges[1:]))


def _block_edges(table: SampleTable) -> Sequence[int]:
    """Returns the rows where its blocks begin, and its length."""
    if not table.reader.window:
        return [0, len(table)]
    shards = table.reader.stored.array("shard")  # type: ignore[attr-defined]
    return list(np.unique(shards.searchsorted(np.arange(shards[-1] + 2, dtype=shards.dtype))).tolist())


def _sampled_captions(table: SampleTable) -> str:
    """Describes the captions of a few keys that any other source with such keys would choose too."""
    is_records = table.layout == "records"
    if is_records and "key" not in table.settings:
        return ""
    rows = _with_shortest_keys(table) if is_records else table.usable()[:_CAPTIONS_SAMPLED]
    made_by = table.settings.get("text"), table.settings.get("caption column")
    pairs = []
    for row in rows.tolist():
        with contextlib.suppress(DamagedContent, StorageError):  # The run reports those, if it comes to the file.
            pairs.append(f"{_short((table.keys[row], made_by))}:{_short(captions_of(table, row))}")
    return " ".join(pairs)


def _with_shortest_keys(table: SampleTable) -> np.ndarray:
    """Returns a few rows whose keys two lists that count their records will both have, in any order."""
    rows = table.usable()
    lengths = np.diff(table.keys.starts).astype(np.uint64)
    ranks = lengths << np.uint64(48) | key_hashes(table.keys) >> np.uint64(16)
    count = min(_CAPTIONS_SAMPLED, len(rows))
    return np.sort(rows[np.argpartition(ranks[rows], count - 1)[:count]])


def _short(value: Any) -> str:
    return _digest(ascii(value).encode())[:8]


def _digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:12]
