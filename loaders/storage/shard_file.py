"""One shard, local or remote, read by byte range."""

from __future__ import annotations

from dataclasses import dataclass, field

import xxhash

from loaders.storage.files import full_status, read_range
from loaders.storage.remote import Remote
from loaders.storage.streams import RangeStream
from loaders.storage.urls import without_secrets

_HEAD_BYTES = 1 << 14
_PROBES = 4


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

    def stamps(self) -> tuple[str, str]:
        """For indexes of version 1 and 2. They change with its content, and stay the same when it is moved."""
        is_content_hash = self.remote is not None and not self.remote.is_web and self.version
        head = b"" if is_content_hash else self.read(0, min(self.size, _HEAD_BYTES))
        first = f"{self.name.rpartition('/')[2]} {self.size} {self.version} {xxhash.xxh3_64_hexdigest(head)}"
        if is_content_hash or (self.remote is not None and self.version):
            return first, first
        starts = [max(0, self.size * n // _PROBES - _HEAD_BYTES) for n in range(1, _PROBES + 1)]
        probes = b"".join(self.read(start, min(self.size, start + _HEAD_BYTES)) for start in starts)
        # A time in whole seconds was set by a tool, which may give another content the same one.
        changed = full_status(self.location)[0] if self.remote is None and not int(self.version) % 10**6 else ""
        return first, f"{first} {xxhash.xxh3_64_hexdigest(probes)} {changed}"

    def read(self, start: int, stop: int) -> bytes:
        if self.remote is not None:
            return self.remote.read(self.location, start, stop)
        return read_range(self.location, start, stop)

    def open(self) -> RangeStream:
        return RangeStream(self.read, self.size)
