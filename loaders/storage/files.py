"""Reads local and mounted files, with retries and a timeout."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from typing import Any, Callable, Tuple, TypeVar

import numpy as np
from xxhash import xxh3_128_digest

from loaders import native, system
from loaders.errors import DamagedContent, StorageError
from loaders.parallel.threads import Read, watched, with_progress

T = TypeVar("T")
# A file's change and modification times, its size and its inode. No tool can set the change time back.
Status = Tuple[int, int, int, int]
_CHANGE_TIME = 0  # its index in a Status

MAX_IMAGE_BYTES = 1 << 30
RETRY_DELAYS = (0.05, 0.2, 0.8)
_READ_FLAGS = os.O_RDONLY | system.BINARY
# A file can change again within one tick of its clock, and some file systems tick every two seconds.
_SETTLED_NANOSECONDS = 2_500_000_000


# One file at a time, with retries


def with_retries(path: str, read: Callable[..., T], *arguments: Any) -> T:
    """Returns `read(*arguments)`, which reads `path`, and tries again after an OSError.

    A lasting failure is a StorageError. A read that stalls is not tried again.
    """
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


def read_file(path: str, limit: int) -> bytes:
    """Returns a whole file. One of more than `limit` bytes is refused unread."""
    return with_retries(path, _read, path, limit)


def read_start(path: str, count: int) -> bytes:
    """Returns a file's first `count` bytes, or all of a shorter file."""
    return with_retries(path, _read_start_or_end, path, count, False)


def read_end(path: str, count: int) -> bytes:
    """Returns a file's last `count` bytes, or all of a shorter file."""
    return with_retries(path, _read_start_or_end, path, count, True)


def read_range(path: str, start: int, stop: int) -> bytes:
    """Returns a file's bytes from `start` to `stop`. It is an error if the file is shorter."""
    return with_retries(path, _read_range, path, start, stop)


def status(path: str) -> os.stat_result:
    return with_retries(path, os.stat, path)


def full_status(path: str) -> Status:
    """Returns a file's status with its true change time, which `os.stat` lacks on Windows."""
    return with_retries(path, _stat, path)


def list_folder(path: str, most: int | None = None) -> list[os.DirEntry[str]]:
    """Returns what a folder holds, in no particular order, and no more than `most` items."""
    return with_retries(path, _scan_folder, path, most)


def _read(path: str, limit: int) -> bytes:
    # open() makes three more system calls, and each one gives up the GIL.
    descriptor = os.open(path, _READ_FLAGS)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        if size > limit:
            system.pread(descriptor, 1, 0)  # A folder also claims a vast size. This makes it a storage error.
            raise DamagedContent(f"{size:,} bytes, over the limit of {limit:,}")
        return _read_exactly(descriptor, size, 0)
    finally:
        os.close(descriptor)


def _read_start_or_end(path: str, count: int, from_end: bool) -> bytes:
    with open(path, "rb") as file:
        if from_end:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - count))
        return file.read(count)


def _read_range(path: str, start: int, stop: int) -> bytes:
    descriptor = os.open(path, _READ_FLAGS)
    try:
        return _read_exactly(descriptor, stop - start, start)
    finally:
        os.close(descriptor)


def _read_exactly(descriptor: int, count: int, start: int) -> bytes:
    data = system.pread(descriptor, count, start)
    while len(data) < count:
        more = system.pread(descriptor, count - len(data), start + len(data))
        if not more:
            raise OSError(f"got {len(data):,} of {count:,} bytes, so it has changed since it was opened")
        data += more
    return data


def _stat(path: str) -> Status:
    result = os.stat(path)
    return system.change_time(path, result), result.st_mtime_ns, result.st_size, result.st_ino


def _scan_folder(path: str, most: int | None) -> list[os.DirEntry[str]]:
    with os.scandir(path) as items:
        return list(with_progress(itertools.islice(items, most)))


# Many files in one native call


def try_reading(paths: list[str], limit: int) -> list[bytes | None]:
    """Reads many files in one quick try. Where it gives None, `read_file` will read the file or say what is wrong.

    An empty path is passed over.
    """
    if native.files is None or not any(paths):
        return [None] * len(paths)
    read = Read(paths)
    return read.run(native.files.read, paths, limit, read.position)


def try_reading_ranges(
    paths: list[str], offsets: np.ndarray, lengths: np.ndarray, descriptor: int = -1
) -> list[bytes | None]:
    """Reads a range of each of many files in one quick try, with None for those that it cannot read.

    With a `descriptor`, all ranges lie in that open file, and `paths` only name it.
    """
    if native.files is None:
        return [None] * len(paths)
    ranges = np.column_stack((offsets, lengths)).astype(np.int64, copy=False)
    read = Read(paths)
    return read.run(native.files.read_ranges, paths, ranges, descriptor, read.position)


def statuses(paths: list[str]) -> list[Status | None]:
    """Returns each file's status, with None for an empty path and for a file that cannot be found just now."""
    results: list[Status | None] = [None] * len(paths)
    if native.files and any(paths):
        read = Read(paths)
        results = read.run(native.files.stat, paths, read.position)
    if results.count(None) > paths.count(""):
        # One hand-over to a watched thread serves them all. `max` gives a path that is not empty.
        watched(max(paths), _add_missing_statuses, paths, results)
    return results


def _add_missing_statuses(paths: list[str], results: list[Status | None]) -> None:
    for index, path in enumerate(paths):
        if path and results[index] is None:
            results[index] = watched(path, _try_stat, path)


def _try_stat(path: str) -> Status | None:
    try:
        return _stat(path)
    except OSError:
        return None


def settled_before() -> int:
    """Returns the time before which a file must have last changed to count as settled.

    A settled file cannot change again without its status showing it.
    """
    return time.time_ns() - _SETTLED_NANOSECONDS


def stamps(paths: list[str]) -> np.ndarray:
    """Returns a hash of each file's status, for this process to compare.

    It is 0 where `statuses` gives None, and odd if the file has settled.
    """
    if not any(paths):
        return np.zeros(len(paths), np.int64)
    settled = settled_before()
    if native.files:
        read = Read(paths)
        hashes = np.frombuffer(read.run(native.files.stamp, paths, settled, read.position), np.int64)
        if np.count_nonzero(hashes) == len(paths) - paths.count(""):
            return hashes
    return np.array([_stamp(status, settled) for status in statuses(paths)], np.int64)


def _stamp(status: Status | None, settled: int) -> int:
    if status is None:
        return 0
    even = hash(status) & ~1 | 2  # The second bit keeps it from being 0.
    return even + 1 if status[_CHANGE_TIME] <= settled else even


def versions(paths: list[str], settled: int) -> list[Status | bytes | None]:
    """Returns each file's status, or a digest of its content if it has changed since the time `settled`."""
    results: list[Any] = statuses(paths)
    for index, (path, status) in enumerate(zip(paths, results)):
        if status and status[_CHANGE_TIME] > settled:
            with contextlib.suppress(OSError, DamagedContent):
                results[index] = xxh3_128_digest(watched(path, _read, path, MAX_IMAGE_BYTES))
    return results
