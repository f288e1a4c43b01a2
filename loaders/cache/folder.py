"""A cache's folder: the lock that writers take, and the budget that they share."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Iterator

from loaders.errors import SettingError

_COUNTED = (".data", ".index")


class Folder:
    def __init__(self, path: str | os.PathLike[str], budget: int | None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        try:
            os.makedirs(self.path, exist_ok=True)
            # By default half, so that the run's checkpoints still fit. Filling the cache does not change this sum.
            self.budget = (shutil.disk_usage(self.path).free + self.used()) // 2 if budget is None else budget
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise SettingError(f"cannot use {self.path} as a cache folder: {cause}") from error

    def used(self) -> int:
        with os.scandir(self.path) as entries:
            return sum(entry.stat().st_size for entry in entries if entry.name.endswith(_COUNTED))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against other threads and processes. The system lets go of it for one that is killed."""
        import fcntl  # not on every platform, and only writers need it

        with open_for_writing(os.path.join(self.path, "lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


@contextlib.contextmanager
def open_for_writing(path: str) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:  # the cache was deleted while in use
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Never through a memory map, where a full disk is a crash instead of an error."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
