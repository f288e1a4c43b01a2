"""Keeps what is stored from being more readable than the data that it was made from."""

from __future__ import annotations

import os
import stat
from typing import Iterable, NamedTuple

from loaders.parallel.threads import watched, with_progress
from loaders.storage.urls import without_secrets
from loaders.system import ROOTS

_OTHERS = stat.S_IRWXO
_GROUP = stat.S_IRWXG


class Readers(NamedTuple):
    """Who may read some data, besides its owner.

    is_known: False for data that is not in this machine's files, such as a bucket's or a list's. What is stored of it
        starts as private, and its owner may then open it to a group.
    """

    everyone: bool = False
    group: int | None = None
    is_known: bool = True

    @property
    def file_mode(self) -> int:
        """The mode for a new file, to which the umask still applies. Call `restrict` before writing to it."""
        if self.everyone:
            return 0o666
        return 0o600 if self.group is None else 0o660

    @property
    def folder_mode(self) -> int:
        """The same for a new folder, which all who may read it may enter."""
        may_read = self.file_mode & 0o444
        return self.file_mode | may_read >> 2

    def shared_with(self, other: Readers) -> Readers:
        """Returns those who may read both."""
        if self.everyone or self == other:
            return other
        return self if other.everyone else OWNER

    def restrict(self, path: str) -> None:
        """Closes a file or folder to anyone else. Raises PermissionError if it is too open, and another user's."""
        if self.everyone:
            return
        status = os.stat(path)
        was_shared_by_owner = not self.is_known and not status.st_mode & _OTHERS
        is_group_allowed = status.st_gid == self.group or was_shared_by_owner
        forbidden = _OTHERS if is_group_allowed else _OTHERS | _GROUP
        if status.st_mode & forbidden:
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~forbidden)


EVERYONE = Readers(everyone=True)
OWNER = Readers()
UNKNOWN = Readers(is_known=False)


def readers_of(paths: Iterable[str], folders: dict[str, Readers] | None = None) -> Readers:
    """Returns who may read all of these files, through the folders that hold them. Absent files do not count.

    `folders` remembers who may pass through each, from one call to the next.
    """
    paths = list(paths)
    if not paths:
        return EVERYONE
    return watched(without_secrets(paths[0]), _readers_of_all, paths, {} if folders is None else folders)


def _readers_of_all(paths: list[str], folders: dict[str, Readers]) -> Readers:
    readers = EVERYONE
    for path in with_progress(paths):
        readers = readers.shared_with(_readers_of_file(path, folders))
        if readers == OWNER:
            break
    return readers


def _readers_of_file(path: str, folders: dict[str, Readers]) -> Readers:
    if not path.startswith(ROOTS):  # It is a URL.
        return UNKNOWN
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            path = os.path.realpath(path)
            status = os.stat(path)
        folder = os.path.dirname(path)
        if folder not in folders:
            folders[folder] = _who_may_enter(os.path.realpath(folder))
    except OSError:
        return EVERYONE
    return folders[folder].shared_with(_allowed(status, stat.S_IROTH, stat.S_IRGRP))


def _who_may_enter(folder: str) -> Readers:
    """Returns who may pass through a folder and all above it."""
    allowed = _allowed(os.stat(folder), stat.S_IXOTH, stat.S_IXGRP)
    parent = os.path.dirname(folder)
    if parent == folder:
        return allowed
    return allowed.shared_with(_who_may_enter(parent))


def _allowed(status: os.stat_result, for_others: int, for_group: int) -> Readers:
    """Returns who has a permission, given its bits in a file's mode."""
    if status.st_mode & for_others:
        return EVERYONE
    return Readers(group=status.st_gid) if status.st_mode & for_group else OWNER
