"""Reads local and mounted files as bytes or text, with retries and a timeout."""

from __future__ import annotations

import codecs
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
# The change and modification times, the size and the inode. No tool can set the first one back.
Status = Tuple[int, int, int, int]

MAX_IMAGE_BYTES = 1 << 30
_READING = os.O_RDONLY | system.BINARY
RETRY_DELAYS = (0.05, 0.2, 0.8)
# A file can change again within one tick of its clock, and some file systems tick every two seconds.
_SETTLED_NANOSECONDS = 2_500_000_000
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # The first starts as UTF-16's does.
}


def read_file(path: str, limit: int) -> bytes:
    """The whole file. One of more than `limit` bytes is refused unread."""
    return with_retries(path, _read, path, limit)


def try_reading(paths: list[str], limit: int) -> list[bytes | None]:
    """Many files in one quick try. Where it gives None, `read_file` will read the file or say what is wrong.

    An empty path is passed over.
    """
    if native.files is None or not any(paths):
        return [None] * len(paths)
    read = Read(paths)
    return read.run(native.files.read, paths, limit, read.place)


def try_reading_ranges(paths: list[str], offsets: Any, lengths: Any, descriptor: int = -1) -> list[bytes | None]:
    """Does the same for a part of each file. With a `descriptor`, all lie in that file, and `paths` only name it."""
    if native.files is None:
        return [None] * len(paths)
    read = Read(paths)
    ranges = np.column_stack((offsets, lengths)).astype(np.int64, copy=False)
    return read.run(native.files.read_ranges, paths, ranges, descriptor, read.place)


def statuses(paths: list[str]) -> list[Status | None]:
    """None for an empty path, and for a file that cannot be found just now."""
    found: list[Status | None] = [None] * len(paths)
    if native.files and any(paths):
        read = Read(paths)
        found = read.run(native.files.stat, paths, read.place)
    if found.count(None) > paths.count(""):
        rest = (status or path and watched(path, _status, path) or None for path, status in zip(paths, found))
        return watched(max(paths), list, rest)
    return found


def stamps(paths: list[str]) -> np.ndarray:
    """Returns a hash of each file's status, for this process to compare.

    It is 0 where `statuses` gives None, and odd if the file has settled.
    """
    if not any(paths):
        return np.zeros(len(paths), np.int64)
    settled = settled_before()
    if native.files:
        read = Read(paths)
        found = np.frombuffer(read.run(native.files.stamp, paths, settled, read.place), np.int64)
        if len(paths) - np.count_nonzero(found) == paths.count(""):
            return found
    return np.array([hash(each) & ~3 | 2 | (each[0] <= settled) if each else 0 for each in statuses(paths)], np.int64)


def settled_before() -> int:
    """A file that last changed before this time cannot change again without its status showing it."""
    return time.time_ns() - _SETTLED_NANOSECONDS


def versions(paths: list[str], settled: int) -> list[Any]:
    """Each file's status, or a digest of its content if it has changed since the time `settled`."""
    found: list[Any] = statuses(paths)
    for place, (path, status) in enumerate(zip(paths, found)):
        if status and status[0] > settled:
            with contextlib.suppress(OSError, DamagedContent):
                found[place] = xxh3_128_digest(watched(path, _read, path, MAX_IMAGE_BYTES))
    return found


def text_encoding(start: bytes, encoding: str | None) -> str:
    """Returns the encoding of a file that starts so: its byte-order mark's, else `encoding`, else UTF-8."""
    return _MARKS.get(start[:4]) or _MARKS.get(start[:3]) or _MARKS.get(start[:2]) or encoding or "utf-8"


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Returns a file's text, with "\\n" line ends."""
    encoding = text_encoding(data, encoding)
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except UnicodeError as error:
        raise not_text(encoding) from error
    if "\0" in text:
        raise DamagedContent('holds NUL bytes; save it as UTF-8, or name it, as in Source(encoding="utf-16-le")')
    return text.replace("\r\n", "\n").replace("\r", "\n")


def try_decoding(file: bytes | None, encoding: str | None) -> str:
    """Returns a file's text, or "" if there is no file or `decode_text` refuses it."""
    try:
        return decode_text(file, encoding) if file else ""
    except DamagedContent:
        return ""


def not_text(encoding: str) -> DamagedContent:
    return DamagedContent(
        f'is not {encoding} text. If it is whole, name its encoding, as in Source(encoding="cp1252") or "gbk"'
    )


def read_start(path: str, count: int) -> bytes:
    return with_retries(path, _read_part, path, count, False)


def read_end(path: str, count: int) -> bytes:
    return with_retries(path, _read_part, path, count, True)


def read_range(path: str, start: int, stop: int) -> bytes:
    return with_retries(path, _read_range, path, start, stop)


def status(path: str) -> os.stat_result:
    return with_retries(path, os.stat, path)


def full_status(path: str) -> Status:
    return with_retries(path, _stat, path)


def list_folder(path: str, most: int | None = None) -> list[os.DirEntry[str]]:
    return with_retries(path, _list, path, most)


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


def _status(path: str) -> Status | None:
    try:
        return _stat(path)
    except OSError:
        return None


def _stat(path: str) -> Status:
    found = os.stat(path)
    return system.change_time(path, found), found.st_mtime_ns, found.st_size, found.st_ino


def _list(path: str, most: int | None) -> list[os.DirEntry[str]]:
    with os.scandir(path) as found:
        return list(with_progress(itertools.islice(found, most)))


def _read_part(path: str, count: int, from_end: bool) -> bytes:
    with open(path, "rb") as file:
        if from_end:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count))
        return file.read(count)


def _read(path: str, limit: int) -> bytes:
    # open() makes three more system calls, and each one gives up the GIL.
    descriptor = os.open(path, _READING)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        if size > limit:
            system.pread(descriptor, 1, 0)  # a folder also claims a vast size, and is a storage error
            raise DamagedContent(f"{size:,} bytes, over the limit of {limit:,}")
        return _read_exactly(descriptor, size, 0)
    finally:
        os.close(descriptor)


def _read_range(path: str, start: int, stop: int) -> bytes:
    descriptor = os.open(path, _READING)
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
