"""`Strings`: a column of text, packed into one buffer."""

from __future__ import annotations

import hashlib
import itertools
from typing import Any, Iterable, Iterator

import numpy as np

from loaders import native
from loaders.system import NAME_ENCODING

_ERRORS = NAME_ENCODING[1]  # A file's name need not be valid text.
ENCODING = "utf-8", _ERRORS
_ROWS_AT_ONCE = 1 << 14


class Strings:
    """Many strings in one buffer, each followed by a zero. Row n is `data[starts[n] : starts[n + 1]]`.

    Forked workers share such a buffer, whereas they would slowly copy a Python object for each sample.
    """

    def __init__(self, items: Iterable[str] = ()) -> None:
        self.data: Any = "\0".join([*items, ""]).encode(*ENCODING)
        ends = np.flatnonzero(np.frombuffer(self.data, np.uint8) == 0)
        self.starts = np.concatenate(([0], ends + 1)).astype(np.int64, copy=False)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> str:
        start = self.starts.item(row)
        stop = self.starts.item(row + 1) - 1  # without the zero
        return self.data[start:stop].decode(*ENCODING)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(_unpacked, self.blocks()))

    def blocks(self) -> Iterator[bytes]:
        """Yields the buffer in pieces of whole rows."""
        edges = self.starts[:-1:_ROWS_AT_ONCE].tolist()
        edges.append(self.starts.item(-1))
        return (self.data[start:stop] for start, stop in zip(edges, edges[1:]))

    def take(self, rows: np.ndarray) -> list[str]:
        """Returns any rows, several times as fast as one by one."""
        is_long_run = len(rows) > _ROWS_AT_ONCE and (np.diff(rows) == 1).all()
        if is_long_run:
            return _unpacked(self.data[self.starts[rows[0]] : self.starts[rows[-1] + 1]])
        if native.text:
            return native.text.take(self.data, self.starts, rows.tolist(), _ERRORS)
        ranges = zip(self.starts[rows].tolist(), self.starts[rows + 1].tolist())
        return _unpacked(b"".join([self.data[start:stop] for start, stop in ranges]))

    def are_blank(self) -> np.ndarray:
        """Returns whether each row is the empty string."""
        return np.diff(self.starts) == 1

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

    def blocks(self) -> Iterator[bytes]:
        yield bytes(self.count)

    def take(self, rows: np.ndarray) -> list[str]:
        return [""] * len(rows)

    def are_blank(self) -> np.ndarray:
        return np.ones(self.count, bool)

    def digest(self) -> bytes:
        return b""


def can_hold(text: str) -> bool:
    """Whether `Strings` can hold a text. Like a path, it must have no zero, and no half of a surrogate pair."""
    try:
        return b"\0" not in text.encode(*ENCODING)
    except UnicodeEncodeError:
        return False


def _unpacked(data: bytes) -> list[str]:
    """Returns the strings in a piece of the buffer that holds whole rows."""
    return data.decode(*ENCODING).split("\0")[:-1]
