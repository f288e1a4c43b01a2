from array import array
from typing import Any

import numpy as np

def read(paths: list[str], limit: int, position: array[int], /) -> list[bytes | None]:
    """Reads each regular file of at most `limit` bytes, whole. `position[0]` is the index of the file in hand."""

def read_ranges(paths: list[str], ranges: np.ndarray, descriptor: int, position: array[int], /) -> list[bytes | None]:
    """Reads each file's range, an int64 row of offset and length. Unless `descriptor` is -1, it reads that file."""

def stat(paths: list[str], position: array[int], /) -> list[tuple[int, int, int, int] | None]:
    """Returns each file's change and modification times in nanoseconds, its size and its inode."""

def stamp(paths: list[str], settled: int, position: array[int], /) -> bytes:
    """Returns the int64 numbers that `files.stamps` describes."""

def gather(memory: Any, records: np.ndarray, targets: tuple[np.ndarray, ...], /) -> bytes:
    """Copies each record's entry from a memory map into its row of the targets. A row's byte is 1 if it was whole."""

def checksum(entry: np.ndarray, salt: int, /) -> int:
    """See loaders/cache/checksum.py."""
