from array import array
from typing import Any

import numpy as np

def read(paths: list[str], limit: int, place: array[int], /) -> list[bytes | None]:
    """Each regular file of at most `limit` bytes, whole. `place[0]` is kept at the number of the file in hand."""

def read_ranges(paths: list[str], ranges: np.ndarray, descriptor: int, place: array[int], /) -> list[bytes | None]:
    """A part of each file, by an int64 row of offset and length. Unless `descriptor` is -1, that open file is read."""

def stat(paths: list[str], place: array[int], /) -> list[tuple[int, int, int, int] | None]:
    """Each file's change and modification times in nanoseconds, its size and its inode."""

def stamp(paths: list[str], settled: int, place: array[int], /) -> bytes:
    """The int64 numbers that `files.stamps` describes."""

def gather(memory: Any, records: np.ndarray, targets: tuple[np.ndarray, ...], /) -> bytes:
    """Copies each record's entry from a memory map into its row of the targets. A row's byte is 1 if it was whole."""

def checksum(entry: np.ndarray, salt: int, /) -> int:
    """See loaders/cache/checksum.py."""
