"""An entry's checksum, as kernel/storage/gather.c has it.

It catches lost, flipped, reordered and misplaced data, but is no defence against tampering.
"""

from __future__ import annotations

import numpy as np

from loaders import native

_STEP = np.uint64(0x9E3779B97F4A7C15)


def salt_of(key: bytes) -> int:
    """Returns the salt of the entry with this first key. It is never 0, which marks an entry of version 1."""
    return int.from_bytes(key[:8], "little", signed=True) | 1


def checksum(entry: np.ndarray, salt: int) -> int:
    """Returns the checksum of an entry's bytes.

    Each word is offset by the salt and its position, and is then summed together with the product of its halves.
    Version 1 has the plain sum of the words, which is blind to their order.
    """
    if native.files is not None:
        return int(native.files.checksum(entry, salt))
    words = entry.view("<u8")
    if not salt:
        return int(words.view("<i8").sum())
    terms = np.arange(len(words), dtype="<u8")
    terms *= _STEP
    terms += np.uint64(salt % 2**64)
    terms += words
    halves = terms.view("<u4")
    terms += np.multiply(halves[::2], halves[1::2], dtype="<u8")
    return int(terms.view("<i8").sum())
