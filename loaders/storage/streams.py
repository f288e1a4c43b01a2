"""File objects over ranged reads, so that parsers get the same retries and timeout as any other read."""

from __future__ import annotations

import functools
import io
from typing import Any, Callable

import xxhash

from loaders.errors import StorageError
from loaders.storage.files import read_range, status

_BLOCK_BYTES = 1 << 20


class RangeStream(io.RawIOBase):
    """Unbuffered and seekable. `failure` keeps a storage error, which a parser may turn into one of its own."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0
        self.failure: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._at + size)
        try:
            data = self._read(self._at, stop) if stop > self._at else b""
        except StorageError as error:
            self.failure = error
            raise
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def local_stream(path: str) -> RangeStream:
    return RangeStream(functools.partial(read_range, path), status(path).st_size)


class _Buffered(io.BufferedReader):
    def read1(self, size: int = -1) -> bytes:
        """A text wrapper's small reads would otherwise pass by the buffer, each as a read of its own."""
        return self.read(size)


def open_file(path: str) -> io.BufferedReader:
    return _Buffered(local_stream(path), _BLOCK_BYTES)


def file_digest(path: str) -> str:
    digest, stream = xxhash.xxh3_128(), local_stream(path)
    while block := stream.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()
