from array import array

import numpy as np

def read(paths: list[str | None], limit: int, place: array[int], /) -> list[bytes | None]:
    """Each regular file of at most `limit` bytes, whole. `place[0]` is kept at the number of the file in hand."""

def stat(paths: list[str], place: array[int], /) -> list[tuple[int, int, int, int] | None]:
    """Each file's change and modification times in nanoseconds, its size and its inode."""

def gather(path: str, offsets: tuple[int, ...], targets: tuple[np.ndarray, ...], /) -> list[int | None]:
    """Fills row n of every target from `offsets[n]` on, unless that is negative. Returns the rows' sums of words."""
