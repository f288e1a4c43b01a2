"""The keys that entries are found by. An entry is never stale, because whatever it was made from is in its key."""

from __future__ import annotations

from typing import Iterable, Sequence

from xxhash import xxh3_128_digest

from loaders.storage.files import settled_before, statuses

KEY_BYTES = 16


def text_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def content_key(name: str, variant: str, contents: Iterable[bytes]) -> bytes:
    """Holds wherever the dataset is copied or mounted, but needs its files read."""
    return text_key("\0".join(["content", name, variant, *(xxh3_128_digest(each).hex() for each in contents)]))


def status_keys(paths: Sequence[Sequence[str]], variants: Sequence[str]) -> list[bytes | None]:
    """For each sample's files, a shortcut to the same entry, from their status alone.

    There is none if a file has only just changed, or has gone: reading it will retry, and report that.
    """
    settled = settled_before()
    found, keys = iter(statuses([path for own in paths for path in own])), []
    for own, variant in zip(paths, variants):
        text, is_reliable = f"status\0{variant}", bool(own)
        for path, status in zip(own, found):
            text += f"\0{path}\0{status}"
            is_reliable = is_reliable and status is not None and status[0] <= settled
        keys.append(text_key(text) if is_reliable else None)
    return keys
