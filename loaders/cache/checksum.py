"""An entry's checksum, as kernel/storage/gather.c has it."""

from __future__ import annotations

import numpy as np

from loaders import native

_STEP = np.uint64(0x9E3779B97F4A7C15)


def salt_of(key: bytes) -> int:
    """It is never 0, which marks an entry of version 1."""
    return int.from_bytes(key[:8], "little", signed=True) | 1


def checksum(entry: np.ndarray, salt: int) -> int:
    """Each word is offset by the salt and its place, and then counts with the product of its halves.

    Version 1 has the plain sum of the words, which is blind to their order.
    """
    if native.files is not None:
        return int(native.files.checksum(entry, salt))
    words = entry.view("<u8")
    if not salt:
        return int(words.view("<i8").sum())
    offset = np.arange(len(words), dtype="<u8")
    offset *= _STEP
    offset += np.uint64(salt % 2**64)
    offset += words
    halves = offset.view("<u4")
    offset += np.multiply(halves[::2], halves[1::2], dtype="<u8")
    return int(offset.view("<i8").sum())
