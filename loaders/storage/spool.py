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
    """A position counts all bytes ever written. A read can race with the write that replaces it, so check it."""

    def __init__(self, folder: str | None, capacity: int) -> None:
        self.capacity, self.head = capacity, 0
        self._folder, self._lock = folder, threading.Lock()
        self._descriptor: int | None = None
        self.broken = False

    def write(self, data: bytes) -> int | None:
        """Its position, or None if it cannot be kept."""
        if len(data) > self.capacity or self.broken:
            return None
        try:
            with self._lock:
                if self._descriptor is None:
                    self._descriptor = self._create()
                if self.head % self.capacity + len(data) > self.capacity:
                    self.head += -self.head % self.capacity
                position, self.head = self.head, self.head + len(data)
            if system.pwrite(self._descriptor, data, position % self.capacity) < len(data):
                raise OSError("the disk is full")
            return position
        except OSError as error:
            if not self.broken:
                self.broken = True
                where = self._folder or tempfile.gettempdir()
                log.warning(
                    "cannot write to %s (%s), so shards are read sample by sample; choose another folder with "
                    "Shards(spool=)",
                    where,
                    error,
                )
            return None

    def holds(self, position: int, margin: int = 0) -> bool:
        """Whether it is still there, and will be after `margin` more bytes."""
        return position >= self.head + margin - self.capacity

    def read(self, position: int, length: int) -> bytes:
        if self._descriptor is None:
            return b""
        return watched(self._name, system.pread, self._descriptor, length, position % self.capacity)

    def try_reading(self, positions: np.ndarray, lengths: np.ndarray) -> list[bytes | None]:
        """Reads many in one quick try. It gives None for a length of 0."""
        if self._descriptor is None:
            return [None] * len(positions)
        return try_reading_ranges([self._name] * len(positions), positions % self.capacity, lengths, self._descriptor)

    @property
    def _name(self) -> str:
        return self._folder or "the temporary folder"

    def _create(self) -> int:
        if self._folder is not None:
            os.makedirs(self._folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor
