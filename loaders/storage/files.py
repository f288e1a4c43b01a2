"""Reads local and mounted files, with retries."""

from __future__ import annotations

import os
import time
from typing import Callable, TypeVar

from loaders.errors import DamagedContent, StorageError

T = TypeVar("T")

RETRY_DELAYS = (0.05, 0.2, 0.8)
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read_file(path: str, limit: int) -> bytes:
    """The whole file. One of more than `limit` bytes is refused unread."""
    return with_retries(lambda: _read(path, limit), path)


def read_start(path: str, count: int) -> bytes:
    return with_retries(lambda: _read_part(path, count, from_end=False), path)


def read_end(path: str, count: int) -> bytes:
    return with_retries(lambda: _read_part(path, count, from_end=True), path)


def with_retries(action: Callable[[], T], path: str) -> T:
    for delay in RETRY_DELAYS:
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
    descriptor = os.open(path, _READ_FLAGS)
    try:
        size = os.fstat(descriptor).st_size
        if size > limit:
            raise DamagedContent(f"{size:,} bytes, over the limit of {limit:,}")
        data = os.read(descriptor, size)
        while len(data) < size:
            more = os.read(descriptor, size - len(data))
            if not more:
                raise OSError(f"got {len(data):,} of {size:,} bytes")
            data += more
        return data
    finally:
        os.close(descriptor)
