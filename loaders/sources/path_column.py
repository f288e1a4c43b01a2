"""An index's column of text."""

from __future__ import annotations

import hashlib
import os
import sys
from typing import Any, Iterable, Iterator

import numpy as np

_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class PathColumn:
    """Many paths in one buffer: forked workers would slowly copy a Python object per sample."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._bytes = os.fsencode("\0".join([*paths, ""]))
        ends = np.flatnonzero(np.frombuffer(self._bytes, np.uint8) == 0)
        self._starts = np.concatenate(([0], ends + 1))
        self._digest: bytes | None = None

    @classmethod
    def of_buffer(cls, data: Any, starts: np.ndarray, digest: bytes) -> PathColumn:
        """Over bytes that are packed already, such as a memory map's."""
        column = cls(())
        column._bytes, column._starts, column._digest = data, starts, digest
        return column

    @classmethod
    def blank(cls, count: int) -> PathColumn:
        return cls.of_buffer(b"", np.broadcast_to(np.int64(0), count + 1), b"")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        start = self._starts.item
        return self._bytes[start(row) : start(row + 1) - 1].decode(*_FILE_NAMES)  # os.fsdecode takes twice as long

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))

    def digest(self) -> bytes:
        return hashlib.sha256(self._bytes).digest() if self._digest is None else self._digest
