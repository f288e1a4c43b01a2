"""The keys that entries are found by. An entry is never stale, because whatever it was made from is in its key."""

from __future__ import annotations

from typing import Iterable, List, Optional, Sequence, Tuple

from xxhash import xxh3_128_digest

from loaders.storage.files import Status

Files = Tuple[List[str], List[Optional[Status]]]  # many rows' paths in one slot, and their statuses

KEY_BYTES = 16


def text_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def content_key(name: str, variant: str, contents: Iterable[bytes]) -> bytes:
    """Holds wherever the dataset is copied or mounted, but needs its files read."""
    return text_key("\0".join(["content", name, variant, *(xxh3_128_digest(each).hex() for each in contents)]))


def status_keys(variants: list[str], files: Sequence[Files], settled: int) -> list[bytes | None]:
    """Returns a shortcut to each of many entries, from their files' paths and statuses alone.

    It is None if one of the files has changed since the time `settled`, or if no files are given.
    """
    texts = [f"status\0{variant}" if files else "" for variant in variants]
    for paths, statuses in files:
        texts = [
            f"{text}\0{path}\0{status}" if text and (not path or (status and status[0] <= settled)) else ""
            for text, path, status in zip(texts, paths, statuses)
        ]
    return [text_key(text) if text else None for text in texts]


def indexed_key(variant: str, version: str) -> bytes:
    """The shortcut where an index knows the pictures' content, as that of shards does."""
    return text_key(f"indexed\0{variant}\0{version}")
