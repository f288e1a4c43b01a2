"""Reads entries from a store's data file."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any, Sequence

import numpy as np

from loaders import native, system
from loaders.cache.checksum import checksum
from loaders.cache.records import LENGTH, Record
from loaders.parallel.threads import watched


class DataFile:
    """It may grow, shrink, go or be replaced at any time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._map: tuple[Any, int] = b"", 0  # with its inode

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DataFile, (self.path,)

    def refresh(self) -> None:
        """Lets go of a file that has been deleted."""
        if self._map[1]:
            watched(self.path, self._remap)

    def gather(self, records: np.ndarray, targets: Sequence[np.ndarray]) -> Sequence[int]:
        """Copies each entry's parts into its row of the contiguous targets, and says for each whether it was whole."""
        return watched(self.path, self._gather, np.ascontiguousarray(records), tuple(targets))

    def _gather(self, records: np.ndarray, targets: tuple[np.ndarray, ...]) -> Sequence[int]:
        if native.files is None:
            return _read_entries(self.path, records, targets)
        tried = self._map
        whole: bytes = native.files.gather(tried[0], records, targets)
        if sum(whole) < np.count_nonzero(records[:, LENGTH]) and self._remap() is not tried:
            whole = native.files.gather(self._map[0], records, targets)
        return whole

    def _remap(self) -> tuple[Any, int]:
        """The file is opened to learn its size, since NFS may otherwise give one that is a minute old."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_ino) != (len(self._map[0]), self._map[1]):
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), status.st_ino
        except (OSError, ValueError):  # It is gone, or empty.
            self._map = b"", 0
        return self._map


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """An entry's bytes, with each part padded to whole words."""
    flat = [part.reshape(-1).view(np.uint8) for part in parts]
    if len(flat) == 1 and not flat[0].size % 8:
        return flat[0]
    return np.concatenate([np.pad(part, (0, -part.size % 8)) for part in flat])


def _read_entries(path: str, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[bool]:
    """For an install with no kernel. Python cannot read a memory map safely, since it crashes if the file is cut."""
    whole, columns = [False] * len(records), [target.reshape(len(records), -1).view(np.uint8) for target in targets]
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        for row, record in enumerate(map(Record._make, records.tolist())):
            parts = [column[row] for column in columns]
            buffers: Any = [each for part in parts for each in (part, np.empty(-part.size % 8, np.uint8))]
            if sum(map(len, buffers)) == record.length == system.pread_into(file.fileno(), buffers, record.offset):
                whole[row] = checksum(joined(parts), record.salt) == record.checksum
    return whole
