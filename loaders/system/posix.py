"""Linux and macOS."""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

_IS_MAC = sys.platform == "darwin"

ROOTS: tuple[str, ...] = ("/",)  # An absolute path starts with one of these, once it is `slashed`.
IGNORES_CASE = _IS_MAC  # Its usual disks open a file by any letter case.
NAME_ENCODING = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
BINARY = 0  # Every `os.open` needs this flag, or Windows would change line ends.
FORKS_SAFELY = not _IS_MAC  # Apple's libraries crash in a forked child.

# These read and write at an offset, and threads may share the descriptor.
pread = os.pread
pwrite = os.pwrite

replace = os.replace


def slashed(path: str) -> str:
    """Returns a path with forward slashes.

    Every system takes them, so the package has no other kind, and keys are the same on all.
    """
    return path


def user_cache(name: str) -> Path:
    """Returns a folder in the user's cache. That is ~/.cache on a Mac too, as for torch and Hugging Face."""
    return Path(os.path.expanduser("~/.cache"), name)


def private_folder(name: str) -> Path | None:
    """Makes a folder for this user in the temporary folder, and returns it.

    Returns None if another user could write to it, and so choose what is trained on.
    """
    folder = Path(tempfile.gettempdir(), f"{name}-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if is_ours and not others_can_write else None


def pread_into(descriptor: int, buffers: list[Any], offset: int) -> int:
    """Fills the buffers in turn, and returns how many bytes that took."""
    return os.preadv(descriptor, buffers, offset)


def change_time(path: str, status: os.stat_result) -> int:
    """Returns when the file or its metadata last changed, in nanoseconds. Copying tools cannot set it back."""
    return status.st_ctime_ns


def lock(descriptor: int) -> bool:
    """Tries once to lock an open file, and returns whether it did. Raises OSError where there are no locks.

    For Python 3.8, `filelock` can only lock a path, and empties it. That would look like a holder's sign of life.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # SMB says the second.
        return False
    return True


def unlock(descriptor: int) -> None:
    """Releases a file's lock. Closing is not enough if a child was forked meanwhile."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def after_fork(in_child: Callable[[], object]) -> None:
    """Has a function called in every forked child."""
    os.register_at_fork(after_in_child=in_child)


def usable_cpus() -> set[int]:
    """Returns the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))  # macOS binds a process to none.


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write failed because the reader of its pipe has gone."""
    return isinstance(error, BrokenPipeError)


def socket_pair(seconds: int) -> tuple[socket.socket, socket.socket]:
    """Returns two connected sockets.

    A wait on the first raises BlockingIOError or socket.timeout after `seconds`. The second waits for ever.
    """
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)
    # With Python's own timeout, a read would return with every few kilobytes.
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
    return ours, theirs


def receive_into(end: socket.socket, buffers: list[memoryview]) -> int:
    """Starts to fill the buffers, and returns how many bytes came: 0 if the other end is closed."""
    return end.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
