"""`Strings`: a column of text, packed into one buffer."""

from __future__ import annotations

import hashlib
from typing import Any, Iterable, Iterator

import numpy as np

from loaders.system import NAME_ENCODING

ENCODING = "utf-8", NAME_ENCODING[1]  # A file's name need not be valid text.


class Strings:
    """Many strings in one buffer, each followed by a zero. Row n is `data[starts[n] : starts[n + 1]]`.

    Forked workers share such a buffer, whereas they would slowly copy a Python object for each sample.
    """

    def __init__(self, items: Iterable[str] = ()) -> None:
        self.data: Any = "\0".join([*items, ""]).encode(*ENCODING)
        ends = np.flatnonzero(np.frombuffer(self.data, np.uint8) == 0)
        self.starts = np.concatenate(([0], ends + 1))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> str:
        text: str = self.data[self.starts.item(row) : self.starts.item(row + 1) - 1].decode(*ENCODING)
        return text

    def __iter__(self) -> Iterator[str]:
        return iter(self.between(0, len(self)))

    def between(self, start: int, stop: int) -> list[str]:
        """Returns the rows from `start` up to `stop`."""
        return _unpacked(self.data[self.starts[start] : self.starts[stop]])

    def take(self, rows: np.ndarray) -> list[str]:
        """Returns any rows, several times as fast as one by one."""
        ranges = zip(self.starts[rows].tolist(), self.starts[rows + 1].tolist())
        return _unpacked(b"".join([self.data[start:stop] for start, stop in ranges]))

    def digest(self) -> bytes:
        """Returns a hash of all rows. Saved state holds it."""
        return hashlib.sha256(self.data).digest()


class Blanks(Strings):
    """A column of empty strings, which takes no memory."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> str:
        return ""

    def between(self, start: int, stop: int) -> list[str]:
        return [""] * (stop - start)

    def take(self, rows: np.ndarray) -> list[str]:
        return [""] * len(rows)

    def digest(self) -> bytes:
        return b""


def _unpacked(data: bytes) -> list[str]:
    return data.decode(*ENCODING).split("\0")[:-1]
