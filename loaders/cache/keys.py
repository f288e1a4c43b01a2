"""The keys that entries are found by. An entry is never stale, because whatever it was made from is in its key."""

from __future__ import annotations

import os
import time
from typing import Iterable

from xxhash import xxh3_128_digest

KEY_BYTES = 16
# A file can change again within one tick of its clock, and some file systems tick every two seconds.
_SETTLED_NANOSECONDS = 2_500_000_000


def text_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def content_key(name: str, variant: str, contents: Iterable[bytes]) -> bytes:
    """Holds wherever the dataset is copied or mounted, but needs its files read."""
    return text_key("\0".join(["content", name, variant, *(xxh3_128_digest(each).hex() for each in contents)]))


def status_key(paths: Iterable[str], variant: str) -> bytes | None:
    """A shortcut to the same entry, from the files' status alone. None where that cannot be relied on."""
    text, settled = f"status\0{variant}", time.time_ns() - _SETTLED_NANOSECONDS
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:  # reading will retry, and report it
            return None
        changed = status.st_ctime_ns  # unlike the modification time, no tool can set it back
        if changed > settled:
            return None
        text += f"\0{path}\0{status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"
    return text_key(text)
