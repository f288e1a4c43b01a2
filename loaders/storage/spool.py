"""A bounded disk cache: one nameless file, written as a ring. Nothing is left of it when the process ends."""

from __future__ import annotations

import logging
import os
import tempfile
import threading
import weakref

import numpy as np

from loaders import system
from loaders.parallel.threads import watched
from loaders.storage.files import try_reading_ranges

log = logging.getLogger("loaders")


class Spool:
    """Keeps the last `capacity` bytes that were written to it, in `folder` or the temporary folder.

    A position counts all bytes ever written. A read can race with the write that replaces it, so check what it gives.
    """

    def __init__(self, folder: str | None, capacity: int) -> None:
        self.is_broken = False  # A write has failed, and no more are tried.
        self._folder = folder
        self._label = folder or "the temporary folder"
        self._capacity = capacity
        self._head = 0  # the position of the next write
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def write(self, data: bytes) -> int | None:
        """Keeps some bytes and returns their position, or None if they cannot be kept."""
        if len(data) > self._capacity or self.is_broken:
            return None
        try:
            with self._lock:
                if self._descriptor is None:
                    self._descriptor = self._create_file()
                room_to_end = self._capacity - self._head % self._capacity
                if len(data) > room_to_end:  # Nothing is split over the end of the ring.
                    self._head += room_to_end
                position = self._head
                self._head += len(data)
            if system.pwrite(self._descriptor, data, position % self._capacity) < len(data):
                raise OSError("the disk is full")
            return position
        except OSError as error:
            if not self.is_broken:
                self.is_broken = True
                log.warning(
                    "cannot write to %s (%s), so shards are read sample by sample; choose another folder with "
                    "Shards(spool=)",
                    self._folder or tempfile.gettempdir(),
                    error,
                )
            return None

    def holds(self, position: int, margin: int = 0) -> bool:
        """Whether what was written at a position is still there, and will be after `margin` more bytes."""
        return position >= self._head + margin - self._capacity

    def read(self, position: int, length: int) -> bytes:
        if self._descriptor is None:
            return b""
        return watched(self._label, system.pread, self._descriptor, length, position % self._capacity)

    def try_reading(self, positions: np.ndarray, lengths: np.ndarray) -> list[bytes | None]:
        """Reads from many positions in one quick try. It gives None for a length of 0."""
        if self._descriptor is None:
            return [None] * len(positions)
        labels = [self._label] * len(positions)
        return try_reading_ranges(labels, positions % self._capacity, lengths, self._descriptor)

    def _create_file(self) -> int:
        if self._folder is not None:
            os.makedirs(self._folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor
