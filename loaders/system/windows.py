"""Windows. `posix.py` says what each name is for."""

from __future__ import annotations

import sys

assert sys.platform == "win32"  # Type checkers for other systems skip the rest.

import codecs
import contextlib
import ctypes
import errno
import os
import socket
import string
import tempfile
import threading
import time
from ctypes import wintypes
from pathlib import Path
from typing import Any, Callable, Iterator

import filelock
import platformdirs
import psutil

ROOTS = ("/", *(f"{drive}:/" for drive in string.ascii_letters))
IGNORES_CASE = True
NAME_ENCODING = "utf-8", "loaders.names"
BINARY = os.O_BINARY
FORKS_SAFELY = False

_REPLACE_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0)
_CPUS_IN_A_GROUP = 64

_FILE_READ_ATTRIBUTES = 0x80
_FILE_SHARE_ALL = 7
_OPEN_EXISTING = 3
_FILE_FLAG_BACKUP_SEMANTICS = 0x02000000  # With this, a folder can be opened too.
_FILE_BASIC_INFO = 0
_NO_HANDLE = wintypes.HANDLE(-1).value
_TICKS_BEFORE_1970 = 116_444_736_000_000_000  # A tick is 100 ns, and they are counted from 1601.

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = wintypes.HANDLE
_seek_locks: dict[int, threading.Lock] = {}  # by descriptor


def _handle_odd_name(error: UnicodeError) -> Any:
    """Encodes or decodes the part of a file's name that is not valid text.

    A name on disk may hold half a character, and one in a tar from elsewhere may hold bytes that are not UTF-8.
    """
    handlers = ["surrogateescape", "surrogatepass"]
    if isinstance(error, UnicodeDecodeError):
        handlers.reverse()
    with contextlib.suppress(UnicodeError):
        return codecs.lookup_error(handlers[0])(error)
    return codecs.lookup_error(handlers[1])(error)


codecs.register_error(NAME_ENCODING[1], _handle_odd_name)


def slashed(path: str) -> str:
    return path.replace("\\", "/")


def user_cache(name: str) -> Path:
    return platformdirs.user_cache_path(name, appauthor=False)


def private_folder(name: str) -> Path | None:
    """Makes a folder in the temporary folder, and returns it. Each user has a separate one."""
    folder = Path(tempfile.gettempdir(), name)
    folder.mkdir(exist_ok=True)
    return folder


@contextlib.contextmanager
def _at_offset(descriptor: int, offset: int) -> Iterator[None]:
    """Moves an open file's position to `offset`, and keeps other threads from moving it."""
    with _seek_locks.setdefault(descriptor, threading.Lock()):
        os.lseek(descriptor, offset, os.SEEK_SET)
        yield


def pread(descriptor: int, count: int, offset: int) -> bytes:
    with _at_offset(descriptor, offset):
        return os.read(descriptor, count)


def pwrite(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    with _at_offset(descriptor, offset):
        return os.write(descriptor, data)


def pread_into(descriptor: int, buffers: list[Any], offset: int) -> int:
    with open(descriptor, "rb", buffering=0, closefd=False) as file, _at_offset(descriptor, offset):
        return sum(map(file.readinto, buffers))


def change_time(path: str, status: os.stat_result) -> int:
    """Asks Windows when the file last changed, since Python's `st_ctime` is when it was created.

    FAT keeps no such time, so there it is the later of the file's creation and its last write.
    """
    opened = _kernel32.CreateFileW(
        os.fspath(path), _FILE_READ_ATTRIBUTES, _FILE_SHARE_ALL, None, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS, None
    )
    if opened == _NO_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    handle = wintypes.HANDLE(opened)
    info = (ctypes.c_int64 * 5)()
    try:
        if not _kernel32.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, info, ctypes.sizeof(info)):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        _kernel32.CloseHandle(handle)
    created, _, written, changed, _ = info
    ticks = changed or max(created, written)
    return (ticks - _TICKS_BEFORE_1970) * 100


def replace(draft: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Renames `draft` to `path`, with retries. Windows refuses while a reader or a virus scanner has either open."""
    if not os.path.isdir(path):  # A folder is never replaced, however long one waits.
        for delay in _REPLACE_DELAYS:
            with contextlib.suppress(PermissionError):
                return os.replace(draft, path)
            time.sleep(delay)
    os.replace(draft, path)


def lock(descriptor: int) -> bool:
    return filelock.lock_descriptor(descriptor, blocking=False)


def unlock(descriptor: int) -> None:
    filelock.unlock_descriptor(descriptor)


def after_fork(in_child: Callable[[], object]) -> None:
    """Does nothing, since Windows has no fork."""


def usable_cpus() -> set[int]:
    count = os.cpu_count() or 1
    if count > _CPUS_IN_A_GROUP:  # A process's affinity covers only one group, though its threads may run in all.
        return set(range(count))
    return set(psutil.Process().cpu_affinity())


def is_closed_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL) and error.filename is None


def socket_pair(seconds: int) -> tuple[socket.socket, socket.socket]:
    """Returns the ends of a TCP connection on the loopback interface, which is told not to hold back short messages."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours.settimeout(seconds)
    theirs.settimeout(None)
    return ours, theirs


def receive_into(end: socket.socket, buffers: list[memoryview]) -> int:
    first_with_room = next(filter(len, buffers))
    return end.recv_into(first_with_room)
