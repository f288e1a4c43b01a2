"""A cache's folder: the lock that writers take, and the budget that they share."""

from __future__ import annotations

import os
import shutil
from typing import ContextManager

from tqdm import tqdm

from loaders.errors import SettingError
from loaders.parallel.threads import watched
from loaders.storage.locks import locked

_COUNTED = (".data", ".index")


class Folder:
    def __init__(self, path: str | os.PathLike[str], budget: int | None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.budget = watched(self.path, self._create, budget)

    def _create(self, budget: int | None) -> int:
        try:
            os.makedirs(self.path, exist_ok=True)
            # By default half, so that the run's checkpoints still fit. Filling the cache does not change this sum.
            return (self.free() + self.used()) // 2 if budget is None else budget
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise SettingError(f"cannot use {self.path} as a cache folder: {cause}") from error

    def free(self) -> int:
        return watched(self.path, shutil.disk_usage, self.path).free

    def used(self) -> int:
        return watched(self.path, self._used)

    def _used(self) -> int:
        with os.scandir(self.path) as entries:
            return sum(entry.stat().st_size for entry in entries if entry.name.endswith(_COUNTED))

    def locked(self) -> ContextManager[bool]:
        return locked(os.path.join(self.path, "lock"))


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Never through a memory map, where a full disk is a crash instead of an error."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B") if count else "0B"
