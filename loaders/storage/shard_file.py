"""One shard, local or remote, read by byte range."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

import xxhash

from loaders.storage.files import full_status, read_range
from loaders.storage.remote import Remote
from loaders.storage.streams import RangeStream
from loaders.storage.urls import without_secrets

_PROBE_BYTES = 1 << 14
_LATER_PROBES = 4  # besides the one at the start


@dataclass(frozen=True)
class ShardFile:
    """A shard as it was when it was found."""

    name: str  # relative to the dataset
    location: str = field(repr=False)  # may hold a secret
    size: int
    version: str  # a modification time in microseconds, or an ETag
    remote: Remote | None = None

    @property
    def label(self) -> str:
        """Its location as messages show it."""
        return without_secrets(self.location)

    @property
    def is_parquet(self) -> bool:
        return self.name.lower().endswith(".parquet")

    def stamps(self) -> tuple[str, str]:
        """Returns a short stamp, which named parts in version 1, and the full one, which names them since.

        A stamp changes with the shard's content, and stays the same when the shard is moved. Stored indexes are found
        by these very texts.
        """
        has_content_hash = self.remote and not self.remote.is_web and self.version
        head = b"" if has_content_hash else self._probe(0)
        short = f"{posixpath.basename(self.name)} {self.size} {self.version} {xxhash.xxh3_64_hexdigest(head)}"
        if self.remote and self.version:
            return short, short
        ends = [self.size * step // _LATER_PROBES for step in range(1, _LATER_PROBES + 1)]
        probes = b"".join(self._probe(max(0, end - _PROBE_BYTES)) for end in ends)
        # A time in whole seconds was set by a tool, which may give another content the same one.
        is_time_doubtful = not self.remote and int(self.version) % 10**6 == 0
        change_time = full_status(self.location)[0] if is_time_doubtful else ""
        return short, f"{short} {xxhash.xxh3_64_hexdigest(probes)} {change_time}"

    def _probe(self, start: int) -> bytes:
        return self.read(start, min(self.size, start + _PROBE_BYTES))

    def read(self, start: int, stop: int) -> bytes:
        if self.remote is not None:
            return self.remote.read(self.location, start, stop)
        return read_range(self.location, start, stop)

    def open(self) -> RangeStream:
        return RangeStream(self.read, self.size)
