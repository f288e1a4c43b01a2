"""The keys that entries are found by. An entry is never stale, because whatever it was made from is in its key."""

from __future__ import annotations

import operator
import os
import time
from typing import Collection, Iterable, Tuple

from xxhash import xxh3_128_digest

from loaders.errors import StorageError
from loaders.parallel.stalls import watched

KEY_BYTES = 16
# A file can change again within one tick of its clock, and some file systems tick every two seconds.
_SETTLED_NANOSECONDS = 2_500_000_000

Status = Tuple[int, int, int, int]
# Unlike the modification time, no tool can set the first one back.
_status_of = operator.attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino")


def text_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def content_key(name: str, variant: str, contents: Iterable[bytes]) -> bytes:
    """Holds wherever the dataset is copied or mounted, but needs its files read."""
    return text_key("\0".join(["content", name, variant, *(xxh3_128_digest(each).hex() for each in contents)]))


def status_key(paths: Collection[str], variant: str) -> bytes | None:
    """A shortcut to the same entry, from the files' status alone. None where that cannot be relied on."""
    status = settled_status(paths)
    return key_of_status(paths, status, variant) if status else None


def key_of_status(paths: Iterable[str], status: Iterable[Status], variant: str) -> bytes:
    return text_key("\0".join(["status", variant, *[f"{path}\0{each}" for path, each in zip(paths, status)]]))


def settled_status(paths: Collection[str]) -> tuple[Status, ...] | None:
    """None if a file has only just changed, or has gone: reading it will retry, and report that."""
    settled = time.time_ns() - _SETTLED_NANOSECONDS
    status = current_status(paths)
    return status if status and max(status)[0] <= settled else None


def current_status(paths: Collection[str]) -> tuple[Status, ...] | None:
    if not paths:
        return ()
    label = next(iter(paths)) + ", or a file checked with it," * (len(paths) > 1)
    try:
        return watched(label, lambda: tuple(map(_status_of, map(os.stat, paths))))
    except StorageError:
        raise
    except OSError:
        return None
