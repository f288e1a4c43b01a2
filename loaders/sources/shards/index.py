"""An `Index` whose samples lie in shards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Mapping

import numpy as np

from loaders.errors import SettingError
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.reader import Reader


@dataclass(frozen=True)
class ShardIndex(Index):
    """Its paths are a shard's name, a slash, and a member's name or a row's number."""

    window: int = 0
    is_loose = False

    def __reduce__(self) -> tuple[Any, ...]:
        return shard_index, (self.fetcher, list(self.files), self.root, self.skipped, self.notes, self.window)

    @property
    def reader(self) -> Reader:
        reader: Reader = self.fetcher.reader
        return reader

    @property
    def runs(self) -> np.ndarray:
        return self.reader.stored.array("run")

    @property
    def reads_ahead(self) -> bool:
        """A local tar is read where it lies."""
        return bool(self.reader.shards[0].remote or self.reader.shards[0].is_parquet)

    def sizes(self) -> tuple[list[tuple[int, int]], np.ndarray]:
        """The distinct upright sizes, and each sample's number among them."""
        return list(map(tuple, self.reader.stored.facts["sizes"])), self.reader.stored.array("size")

    def read(self, sample: int, name: str) -> bytes:
        entry = list(self.files).index(name)
        data: bytes = (self.fetcher if self.reads_ahead else self.reader).read(sample, entry)
        return data

    def version(self, sample: int) -> str:
        return f"{self.keys[sample]} {self.reader.places['checksum'][sample].tolist()}"

    def flattened(self, round_repeats: bool = True) -> Index:
        if list(self.files) != ["image"]:
            raise SettingError("this interface takes one image from each sample; name one with images=")
        return self


class _Turns(Mapping[int, int]):
    """A column of EXIF values, where 0 is none."""

    def __init__(self, column: np.ndarray) -> None:
        self._column = column

    def __contains__(self, row: Any) -> bool:
        return bool(self._column.item(row))

    def __getitem__(self, row: int) -> int:
        if row not in self:
            raise KeyError(row)
        return int(self._column.item(row))

    def __iter__(self) -> Iterator[int]:
        return map(int, np.flatnonzero(self._column))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._column))


def shard_index(
    fetcher: Fetcher, entries: list[str], root: str, skipped: tuple[Skipped, ...], notes: tuple[str, ...], window: int
) -> ShardIndex:
    stored, shards = fetcher.reader.stored, fetcher.reader.shards
    return ShardIndex(
        root,
        {name: stored.words(f"names{entry}") for entry, name in enumerate(entries)},
        PathColumn.blank(len(fetcher.reader.shard_of)),
        skipped,
        stored.words("texts"),
        orientations=_Turns(stored.array("turn")),
        layout="parquet" if shards[0].is_parquet else "webdataset",
        notes=notes,
        metadata=tuple(shard.name for shard in shards),
        fetcher=fetcher,
        window=window,
    )
