"""One shard, local or remote, read by byte range."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field
from typing import Any

import xxhash

from loaders.errors import StorageError
from loaders.storage.files import read_exactly, with_retries
from loaders.storage.remote import Remote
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
        return with_retries(lambda: self._read_locally(start, stop), self.location)

    def open(self) -> Any:
        """An unbuffered, seekable file."""
        return _Ranges(self)

    def _read_locally(self, start: int, stop: int) -> bytes:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            return read_exactly(descriptor, stop - start, start, ", so it has changed since it was opened")
        finally:
            os.close(descriptor)


class _Ranges(io.RawIOBase):
    def __init__(self, shard: ShardFile) -> None:
        self._shard, self._at = shard, 0
        self.failure: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._shard.size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        stop = self._shard.size if size is None or size < 0 else min(self._shard.size, self._at + size)
        try:
            data = self._shard.read(self._at, stop) if stop > self._at else b""
        except StorageError as error:
            self.failure = error
            raise
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
