"""Reads entries from a store's data file. An entry is a run of parts, each of which is padded to whole words."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any, NamedTuple, Sequence

import numpy as np

from loaders import native, system
from loaders.cache.checksum import checksum
from loaders.cache.records import LENGTH, WORD, Record
from loaders.parallel.threads import watched


class _Map(NamedTuple):
    memory: Any = b""
    inode: int = 0


class DataFile:
    """A store's data file, which may grow, shrink, go or be replaced at any time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._map = _Map()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DataFile, (self.path,)

    def refresh(self) -> None:
        """Lets go of a file that has been deleted."""
        if self._map.inode:
            watched(self.path, self._remap)

    def gather(self, records: np.ndarray, targets: Sequence[np.ndarray]) -> Sequence[int]:
        """Copies each entry's parts into its row of the contiguous targets. Returns whether each one was valid."""
        return watched(self.path, self._gather, np.ascontiguousarray(records), tuple(targets))

    def _gather(self, records: np.ndarray, targets: tuple[np.ndarray, ...]) -> Sequence[int]:
        if native.files is None:
            return _gather_without_kernel(self.path, records, targets)
        tried = self._map
        valid: bytes = native.files.gather(tried.memory, records, targets)
        if sum(valid) < np.count_nonzero(records[:, LENGTH]):
            self._remap()  # The other entries may be newer than the map.
            if self._map is not tried:
                valid = native.files.gather(self._map.memory, records, targets)
        return valid

    def _remap(self) -> None:
        """Maps the file again if it has another size, or has been replaced.

        It is opened to learn its size, since NFS may otherwise give one that is a minute old.
        """
        try:
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size != len(self._map.memory) or status.st_ino != self._map.inode:
                    self._map = _Map(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), status.st_ino)
        except (OSError, ValueError):  # It is gone, or empty.
            self._map = _Map()


def padding(length: int, multiple: int = WORD.itemsize) -> int:
    """Returns how many bytes bring a length up to the next multiple."""
    return -length % multiple


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the bytes of the entry that has these contiguous parts."""
    flat = [part.reshape(-1).view(np.uint8) for part in parts]
    if len(flat) == 1 and not padding(flat[0].size):
        return flat[0]
    return np.concatenate([np.pad(part, (0, padding(part.size))) for part in flat])


def _gather_without_kernel(path: str, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[bool]:
    """Reads the entries one by one. Python cannot read a memory map safely, since it crashes if the file is cut."""
    valid = [False] * len(records)
    columns = [target.reshape(len(records), -1).view(np.uint8) for target in targets]
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        for row, record in enumerate(map(Record._make, records.tolist())):
            valid[row] = _read_entry(file.fileno(), record, [column[row] for column in columns])
    return valid


def _read_entry(descriptor: int, record: Record, parts: list[np.ndarray]) -> bool:
    """Reads one entry into its parts, and returns whether it was valid."""
    buffers: list[Any] = []
    for part in parts:
        buffers += [part, np.empty(padding(part.size), np.uint8)]
    return (
        sum(map(len, buffers)) == record.length
        and system.pread_into(descriptor, buffers, record.offset) == record.length
        and checksum(joined(parts), record.salt) == record.checksum
    )
