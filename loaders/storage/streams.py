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
    """An unbuffered file of `size` bytes, which `read_range(start, stop)` gives."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0
        self.failure: StorageError | None = None  # A parser may turn this error into one of its own.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._size
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            size = self._size
        stop = min(self._size, self._position + size)
        if stop <= self._position:
            return b""
        try:
            data = self._read_range(self._position, stop)
        except StorageError as error:
            self.failure = error
            raise
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def local_stream(path: str) -> RangeStream:
    """Opens a local file without a buffer."""
    return RangeStream(functools.partial(read_range, path), status(path).st_size)


class _Buffered(io.BufferedReader):
    def read1(self, size: int = -1) -> bytes:
        """Reads through the buffer. A text wrapper's small reads would otherwise each go to the file."""
        return self.read(size)


def open_file(path: str) -> io.BufferedReader:
    """Opens a local file with a buffer."""
    return _Buffered(local_stream(path), _BLOCK_BYTES)


def file_digest(path: str) -> str:
    """Returns a digest of a local file's content."""
    digest = xxhash.xxh3_128()
    stream = local_stream(path)
    while block := stream.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()
