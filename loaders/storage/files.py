"""Reads local and mounted files, with retries."""

from __future__ import annotations

import os
import time
from typing import Callable, TypeVar

from loaders.errors import DamagedContent, StorageError

T = TypeVar("T")

MAX_IMAGE_BYTES = 1 << 30
RETRY_DELAYS = (0.05, 0.2, 0.8)


def read_file(path: str, limit: int) -> bytes:
    """The whole file. One of more than `limit` bytes is refused unread."""
    try:
        return _read(path, limit)  # the usual case, kept short
    except OSError:
        time.sleep(sum(RETRY_DELAYS[:1]))
    return with_retries(lambda: _read(path, limit), path, tried=1)


def read_start(path: str, count: int) -> bytes:
    return with_retries(lambda: _read_part(path, count, from_end=False), path)


def read_end(path: str, count: int) -> bytes:
    return with_retries(lambda: _read_part(path, count, from_end=True), path)


def with_retries(action: Callable[[], T], path: str, tried: int = 0) -> T:
    for delay in RETRY_DELAYS[tried:]:
        try:
            return action()
        except OSError:
            time.sleep(delay)
    try:
        return action()
    except OSError as error:
        tries = len(RETRY_DELAYS) + 1
        raise StorageError(f"cannot read {path} after {tries} tries: {error.strerror or error}") from error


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
        return read_exactly(descriptor, size, 0)
    finally:
        os.close(descriptor)


def read_exactly(descriptor: int, count: int, start: int, if_short: str = "") -> bytes:
    data = os.pread(descriptor, count, start)
    while len(data) < count:
        more = os.pread(descriptor, count - len(data), start + len(data))
        if not more:
            raise OSError(f"got {len(data):,} of {count:,} bytes{if_short}")
        data += more
    return data
