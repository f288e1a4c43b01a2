"""How saved state describes a set: its sources, a digest of each shard's keys, and what arranged it.

A *set* is the samples of all of a loader's sources, with their arrangement.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from typing import Any, Callable, Mapping, NamedTuple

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


class SourceDescription(NamedTuple):
    """One source of a set. A block is one shard's samples, or all of a source that has no shards.

    It holds digests, since state should be small, and should not give away where data lies.
    """

    id: int  # It stays with the source through an epoch's changes.
    path: str  # a digest
    name: str  # a digest of the path's last part
    blocks: str  # "count:digest" of each block's keys, with spaces between
    key: str = BY_NAME  # the column that the keys come from, or another kind of key
    selection: str = ""  # a digest of the rows that filters keep
    contents: str = ""  # "part:digest" of what the rows hold, where their keys are only their numbers
    captions: str = ""  # "key:digest" of a few captions, since another source may have the same keys

    @property
    def size(self) -> int:
        """The number of its rows."""
        return sum(map(len, rows_of_blocks(self.blocks).values()))


class SetDescription(NamedTuple):
    """A whole set. Saved state holds its fields under these names."""

    sources: tuple[SourceDescription, ...]
    arrangement: str  # a digest
    window: int  # that of the arrangement's `Locality`, or 0
    listed_packs: str  # a digest of the user's list, or ""
    made_with: Any  # `Arrangement.made_with`, after JSON

    @property
    def name(self) -> str:
        """A digest that is the same for two sets if their samples are, and are arranged alike."""
        facts = [[source.blocks for source in self.sources], self.arrangement, self.window]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    @property
    def ids(self) -> list[int]:
        return [source.id for source in self.sources]

    @classmethod
    def parse(cls, saved: Mapping[str, Any]) -> SetDescription:
        """Reads what `_asdict()` gave, after JSON. Raises KeyError, TypeError or ValueError if it is damaged."""
        sources = tuple(SourceDescription(int(source_id), *map(str, texts)) for source_id, *texts in saved["sources"])
        if not sources or not all(source.size for source in sources):
            raise ValueError("a source has no samples")
        listed_packs = str(saved["listed_packs"])
        return cls(sources, str(saved["arrangement"]), int(saved["window"]), listed_packs, saved["made_with"])


class KnownSet(NamedTuple):
    """Enough to work out what was seen of a set."""

    arrangement: Arrangement
    keys: Callable[[], np.ndarray]  # gives a hash of each sample's key


def describe_set(catalog: Catalog, arrangement: Arrangement) -> SetDescription:
    """Describes a loader's set. Its sources' ids are their indices."""
    sources = []
    for index, table in enumerate(catalog.tables):
        root = _COUNT_OF_RECORDS.sub("", table.root)
        source = SourceDescription(
            index, _short_digest(root), _short_digest(posixpath.basename(root)), f"{len(table)}:", NUMBERED
        )
        if arrangement.made_with:  # Generated data has no keys to look at.
            source = with_keys(source, table, kind_of_key(table))
        sources.append(source)
    digest, window = describe_arrangement(arrangement)
    listed_packs = _digest(arrangement.packs.as_bytes()) if arrangement.packs else ""
    return SetDescription(tuple(sources), digest, window, listed_packs, arrangement.made_with)


def with_keys(source: SourceDescription, table: SampleTable, kind: str) -> SourceDescription:
    """Completes a source's description from its table, going by one kind of key."""
    contents = {} if kind == BY_PATH else table.settings.get("contents", {})
    _, _, filter_digest = table.settings.get("filter", "").rpartition(" ")
    return source._replace(
        blocks=blocks_of(table, kind),
        key=kind,
        selection=filter_digest,
        contents=" ".join(f"{_short_digest(part)}:{digest[:8]}" for part, digest in contents.items()),
        captions=_sampled_captions(table),
    )


def pairs_in(text: str) -> dict[str, str]:
    """Reads a source's `contents` or `captions`."""
    pairs = (pair.partition(":") for pair in text.split())
    return {name: digest for name, _, digest in pairs}


def rows_of_blocks(blocks: str) -> dict[str, range]:
    """Reads a source's `blocks`, and returns each one's rows."""
    rows = {}
    start = 0
    for block in blocks.split():
        count, _, _ = block.partition(":")
        rows[block] = range(start, start + int(count))
        start = rows[block].stop
    return rows


def describe_arrangement(arrangement: Arrangement) -> tuple[str, int]:
    """Returns a digest of all in it that decides the order, and the window."""
    locality = arrangement.locality
    if locality is None:
        return arrangement.digest, 0
    return arrangement.digest + locality.digest, locality.window


def blocks_of(table: SampleTable, kind: str) -> str:
    """Returns a table's `blocks`, going by one kind of key."""
    keys = keys_of(table, kind)
    edges = _block_edges(table)
    return " ".join(f"{stop - start}:{_digest(packed(keys, start, stop))}" for start, stop in zip(edges, edges[1:]))


def _block_edges(table: SampleTable) -> list[int]:
    """Returns the rows where its blocks begin, and its length."""
    if not table.reader.window:
        return [0, len(table)]
    shard_of_row = table.reader.stored.array("shard")  # type: ignore[attr-defined]
    shards = np.arange(shard_of_row[-1] + 2, dtype=shard_of_row.dtype)  # One past the last gives the table's end.
    return np.unique(shard_of_row.searchsorted(shards)).tolist()  # A shard with no rows is no block.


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
            key = _short_digest((table.keys[row], made_by))
            pairs.append(f"{key}:{_short_digest(captions_of(table, row))}")
    return " ".join(pairs)


def _with_shortest_keys(table: SampleTable) -> np.ndarray:
    """Returns a few rows whose keys two lists that count their records will both have, in any order."""
    rows = table.usable()
    lengths = np.diff(table.keys.starts).astype(np.uint64)
    by_length_then_hash = (lengths << np.uint64(48)) | (key_hashes(table.keys) >> np.uint64(16))
    count = min(_CAPTIONS_SAMPLED, len(rows))
    lowest = np.argpartition(by_length_then_hash[rows], count - 1)[:count]
    return np.sort(rows[lowest])


def _short_digest(value: Any) -> str:
    return _digest(ascii(value).encode())[:8]


def _digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:12]
