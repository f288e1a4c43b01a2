"""One shard, local or remote, read by byte range."""

from __future__ import annotations

from dataclasses import dataclass, field

import xxhash

from loaders.storage.files import read_range
from loaders.storage.remote import Remote
from loaders.storage.streams import RangeStream
from loaders.storage.urls import without_secrets

_HEAD_BYTES = 1 << 14


@dataclass(frozen=True)
class ShardFile:
    name: str  # relative to the dataset
    location: str = field(repr=False)  # may hold a secret
    size: int
    version: str  # a modification time or an ETag
    remote: Remote | None = None

    @property
    def label(self) -> str:
        return without_secrets(self.location)

    @property
    def is_parquet(self) -> bool:
        return self.name.lower().endswith(".parquet")

    def stamp(self) -> str:
        """Changes with its content, and stays the same when it is moved or mounted elsewhere."""
        is_content_hash = self.remote is not None and not self.remote.is_web and self.version
        head = b"" if is_content_hash else self.read(0, min(self.size, _HEAD_BYTES))
        return f"{self.name.rpartition('/')[2]} {self.size} {self.version} {xxhash.xxh3_64_hexdigest(head)}"

    def read(self, start: int, stop: int) -> bytes:
        if self.remote is not None:
            return self.remote.read(self.location, start, stop)
        return read_range(self.location, start, stop)

    def open(self) -> RangeStream:
        return RangeStream(self.read, self.size)
