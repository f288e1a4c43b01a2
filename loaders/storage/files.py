"""Reads local and mounted files, with retries and a timeout."""

from __future__ import annotations

import os
import time
from typing import Any, Callable, TypeVar

from loaders.errors import DamagedContent, StorageError
from loaders.parallel.stalls import watched, with_progress

T = TypeVar("T")

MAX_IMAGE_BYTES = 1 << 30
RETRY_DELAYS = (0.05, 0.2, 0.8)


def read_file(path: str, limit: int) -> bytes:
    """The whole file. One of more than `limit` bytes is refused unread."""
    return with_retries(path, _read, path, limit)


def read_start(path: str, count: int) -> bytes:
    return with_retries(path, _read_part, path, count, False)


def read_end(path: str, count: int) -> bytes:
    return with_retries(path, _read_part, path, count, True)


def read_range(path: str, start: int, stop: int) -> bytes:
    return with_retries(path, _read_range, path, start, stop)


def status(path: str) -> os.stat_result:
    return with_retries(path, os.stat, path)


def list_folder(path: str) -> list[os.DirEntry[str]]:
    return with_retries(path, _list, path)


def with_retries(path: str, read: Callable[..., T], *arguments: Any) -> T:
    """`read(*arguments)`, which reads `path`. One that stalls is not tried again."""
    tries = 0
    while True:
        try:
            return watched(path, read, *arguments)
        except StorageError:
            raise
        except OSError as error:
            tries += 1
            if tries > len(RETRY_DELAYS):
                raise StorageError(f"cannot read {path} after {tries} tries: {error.strerror or error}") from error
        time.sleep(RETRY_DELAYS[tries - 1])


def _list(path: str) -> list[os.DirEntry[str]]:
    with os.scandir(path) as found:
        return list(with_progress(found))


def _read_part(path: str, count: int, from_end: bool) -> bytes:
    with open(path, "rb") as file:
        if from_end:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count))
        return file.read(count)


def _read(path: str, limit: int) -> bytes:
    # open() makes three more system calls, and each one gives up the GIL.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        if size > limit:
            os.pread(descriptor, 1, 0)  # a folder also claims a vast size, and is a storage error
            raise DamagedContent(f"{size:,} bytes, over the limit of {limit:,}")
        return _read_exactly(descriptor, size, 0)
    finally:
        os.close(descriptor)


def _read_range(path: str, start: int, stop: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return _read_exactly(descriptor, stop - start, start)
    finally:
        os.close(descriptor)


def _read_exactly(descriptor: int, count: int, start: int) -> bytes:
    data = os.pread(descriptor, count, start)
    while len(data) < count:
        more = os.pread(descriptor, count - len(data), start + len(data))
        if not more:
            raise OSError(f"got {len(data):,} of {count:,} bytes, so it has changed since it was opened")
        data += more
    return data
