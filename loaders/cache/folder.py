"""A cache's folder: the lock that writers take, and the budget that they share."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from functools import cached_property
from typing import Iterator

from loaders import system
from loaders.errors import SettingError
from loaders.parallel.threads import watched
from loaders.storage.locks import locked

log = logging.getLogger("loaders")

LOCK = "lock"
_COUNTED = (".data", ".index")
_LOCK_SECONDS = 2.0


class Folder:
    """A cache's folder, which is made only when the first entry is written."""

    def __init__(self, path: str | os.PathLike[str], budget: int | None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._budget = budget
        self._insists = False  # A write waits for the lock however long that takes.
        self._was_busy = False  # The last try for the lock failed.
        self._has_warned = False
        if fault := watched(self.path, _why_unusable, self.path):
            raise SettingError(f"cannot use {self.path} as a cache folder: {fault}")

    @cached_property
    def budget(self) -> int:
        """The most that the folder may hold.

        By default that is half of the room, so that the run's checkpoints still fit. Filling does not change it.
        """
        if self._budget is not None:
            return self._budget
        return (self.free() + self.used()) // 2

    def free(self) -> int:
        """Returns the free bytes on its disk."""
        return watched(self.path, lambda: shutil.disk_usage(_nearest_existing(self.path))).free

    def used(self) -> int:
        """Returns the bytes that count against the budget."""
        return watched(self.path, self._used)

    def _used(self) -> int:
        total = 0
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                if entry.name.endswith(_COUNTED):
                    with contextlib.suppress(FileNotFoundError):  # It has just been reclaimed.
                        total += entry.stat().st_size
        return total

    @contextlib.contextmanager
    def insisting(self) -> Iterator[None]:
        """Has each write wait for the lock however long that takes, as `prepare()` needs."""
        insisted = self._insists
        self._insists = True
        try:
            yield
        finally:
            self._insists = insisted

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        """Takes the writers' lock, and yields whether it got it.

        After one wait in vain, training waits no more until it has had the lock again.
        """
        path = os.path.join(self.path, LOCK)
        while True:
            may_wait = self._insists or not self._was_busy
            with locked(path, _LOCK_SECONDS if may_wait else 0) as is_held:
                self._was_busy = not is_held
                if not is_held and not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        "another writer keeps %s locked, and may be paused. Until it lets go, prepare() waits, and "
                        "training keeps no new entries",
                        path,
                    )
                if is_held or not self._insists:
                    yield is_held
                    return


def _why_unusable(path: str) -> str | None:
    existing = _nearest_existing(path)
    if not os.path.isdir(existing):
        return "it is a file" if existing == path else f"{existing} is a file"
    if existing != path and not os.access(existing, os.W_OK):
        return f"{existing} cannot be written to"
    return None


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Writes all of the data. It uses no memory map, where a full disk is a crash instead of an error."""
    while data:
        written = system.pwrite(descriptor, data, offset)
        data = data[written:]
        offset += written
