"""An `Index` whose samples lie in shards."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Iterator, Mapping

import numpy as np

from loaders.sources.index import Index, PathColumn
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.reader import Reader


@dataclass(frozen=True)
class ShardIndex(Index):
    """Its paths are a shard's name, a slash, and a member's name or a row's number."""

    aliases: Mapping[str, str] = field(default_factory=dict)  # entry -> another whose file it reads
    is_loose = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the stored columns itself."""
        stored = shard_index(self.fetcher, self._stored_slots, self.root)
        is_stored = self.texts is not None and self.texts.digest() == stored.texts.digest()  # type: ignore[union-attr]
        left_out = ("files", "captions", "orientations", "originals", "records", *["texts"] * is_stored)
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in left_out}
        return _restored, (self._stored_slots, own)

    @cached_property
    def _stored_slots(self) -> list[str]:
        return [name for name in self.files if name not in self.aliases]

    def with_alias(self, name: str, other: str) -> Index:
        return replace(self, files={**self.files, name: self.files[other]}, aliases={**self.aliases, name: other})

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

    def headers(self, name: str) -> tuple[list[Any], np.ndarray] | None:
        stored, entry = self.reader.stored, self._stored_slots.index(self.aliases.get(name, name))
        if f"header{entry}" not in stored.facts["checksums"]:
            return None if entry else (list(map(tuple, stored.facts["sizes"])), stored.array("size"))
        return list(map(tuple, stored.facts["headers"])), stored.array(f"header{entry}")

    def read(self, sample: int, name: str) -> bytes:
        entry = self._stored_slots.index(self.aliases.get(name, name))
        data: bytes = (self.fetcher if self.reads_ahead else self.reader).read(sample, entry)
        return data

    def version(self, sample: int) -> str:
        return f"{self.keys[sample]} {self.reader.places['checksum'][sample].tolist()}"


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


def shard_index(fetcher: Fetcher, slots: list[str], root: str) -> ShardIndex:
    stored, shards = fetcher.reader.stored, fetcher.reader.shards
    return ShardIndex(
        root,
        {name: stored.words(f"names{entry}") for entry, name in enumerate(slots)},
        PathColumn.blank(len(fetcher.reader.shard_of)),
        texts=stored.words("texts"),
        orientations=_Turns(stored.array("turn")),
        originals=stored.array("original").reshape(-1, 2) if "original" in stored.facts["checksums"] else None,
        layout="parquet" if shards[0].is_parquet else "webdataset",
        metadata=tuple(shard.name for shard in shards),
        fetcher=fetcher,
    )


def _restored(slots: list[str], own: dict[str, Any]) -> ShardIndex:
    index = shard_index(own["fetcher"], slots, own["root"])
    aliased = {name: index.files[other] for name, other in own["aliases"].items()}
    return replace(index, files={**index.files, **aliased}, **own)
