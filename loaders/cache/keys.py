"""The keys that entries are found by. An entry is never stale, because whatever it was made from is in its key."""

from __future__ import annotations

from typing import Iterable

from xxhash import xxh3_128_digest

from loaders.storage.files import Status

KEY_BYTES = 16


def text_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def content_key(name: str, variant: str, contents: Iterable[bytes]) -> bytes:
    """Holds wherever the dataset is copied or mounted, but needs its files read."""
    return text_key("\0".join(["content", name, variant, *(xxh3_128_digest(each).hex() for each in contents)]))


def status_key(variant: str, files: Iterable[tuple[str, Status | None]]) -> bytes:
    """A shortcut to the same entry, from the paths and statuses alone of files that have settled."""
    return text_key("\0".join(["status", variant, *[f"{path}\0{status}" for path, status in files]]))


def indexed_key(variant: str, version: str) -> bytes:
    """The shortcut where an index knows the pictures' content, as that of shards does."""
    return text_key(f"indexed\0{variant}\0{version}")
