"""The keys that entries are found by. An entry is never stale, because whatever it was made from is in its key."""

from __future__ import annotations

from typing import Iterable, Optional, Sequence

from xxhash import xxh3_128_digest

from loaders.storage.files import settled_before, statuses

Keys = Sequence[Optional[bytes]]  # None stands for a key that cannot be made, and finds nothing.

KEY_BYTES = 16


def text_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def content_key(name: str, variant: str, contents: Iterable[bytes]) -> bytes:
    """Returns the key of an entry that is made from these contents.

    It holds wherever the dataset is copied or mounted, but needs the files to be read.
    """
    digests = [xxh3_128_digest(content).hex() for content in contents]
    return text_key("\0".join(["content", name, variant, *digests]))


def status_keys(variants: list[str], paths_by_slot: Sequence[list[str]]) -> list[bytes | None]:
    """Returns a shortcut to each row's entry, from its files' paths and statuses alone.

    A row has None if no slot is given, or if one of its files is missing or has only just changed.
    """
    if not paths_by_slot:
        return [None] * len(variants)
    settled = settled_before()
    texts = [f"status\0{variant}" for variant in variants]
    unsettled = set()
    for paths in paths_by_slot:
        for row, (path, status) in enumerate(zip(paths, statuses(paths))):
            texts[row] += f"\0{path}\0{status}"
            if path and (status is None or status[0] > settled):
                unsettled.add(row)
    return [None if row in unsettled else text_key(text) for row, text in enumerate(texts)]


def indexed_key(variant: str, version: str) -> bytes:
    """Returns the shortcut to an entry whose files' content is known to an index, such as that of shards."""
    return text_key(f"indexed\0{variant}\0{version}")
