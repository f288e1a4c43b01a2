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
from typing import Any, Callable

import filelock
import platformdirs
import psutil

ROOTS = ("/", *(f"{drive}:/" for drive in string.ascii_letters))
IGNORES_CASE = True
NAME_ENCODING = "utf-8", "loaders.names"
BINARY = os.O_BINARY
FORKS_SAFELY = False

_REPLACE_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0)
_READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _ALSO_FOLDERS, _BASIC_INFO = 0x80, 7, 3, 0x02000000, 0
_NO_HANDLE = wintypes.HANDLE(-1).value
_TICKS_BEFORE_1970 = 116_444_736_000_000_000  # A tick is 100 ns, and they are counted from 1601.

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = wintypes.HANDLE
_seeking: dict[int, threading.Lock] = {}  # by descriptor


def _odd_name(error: UnicodeError) -> Any:
    """A name on disk may hold half a character, and one in a tar from elsewhere bytes that are not UTF-8."""
    handlers = [codecs.lookup_error(name) for name in ("surrogatepass", "surrogateescape")]
    first, second = handlers if isinstance(error, UnicodeDecodeError) else reversed(handlers)
    with contextlib.suppress(UnicodeError):
        return first(error)
    return second(error)


codecs.register_error(NAME_ENCODING[1], _odd_name)


def slashed(path: str) -> str:
    return path.replace("\\", "/")


def user_cache(name: str) -> Path:
    return platformdirs.user_cache_path(name, appauthor=False)


def private_folder(name: str) -> Path | None:
    """Each user has a temporary folder of their own."""
    folder = Path(tempfile.gettempdir(), name)
    folder.mkdir(exist_ok=True)
    return folder


def _at(offset: int, call: Callable[[int, Any], Any], descriptor: int, argument: Any) -> Any:
    with _seeking.setdefault(descriptor, threading.Lock()):
        os.lseek(descriptor, offset, os.SEEK_SET)
        return call(descriptor, argument)


def pread(descriptor: int, count: int, offset: int) -> bytes:
    return bytes(_at(offset, os.read, descriptor, count))


def pwrite(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    return int(_at(offset, os.write, descriptor, data))


def pread_into(descriptor: int, buffers: list[Any], offset: int) -> int:
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        return int(_at(offset, lambda _, each: sum(map(file.readinto, each)), descriptor, buffers))


def change_time(path: str, status: os.stat_result) -> int:
    """Python's `st_ctime` is when the file was created. FAT keeps no better, so there it is the later of its times."""
    opened = _kernel32.CreateFileW(
        os.fspath(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _ALSO_FOLDERS, None
    )
    if opened == _NO_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    handle, info = wintypes.HANDLE(opened), (ctypes.c_int64 * 5)()
    try:
        if not _kernel32.GetFileInformationByHandleEx(handle, _BASIC_INFO, info, ctypes.sizeof(info)):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        _kernel32.CloseHandle(handle)
    created, _, written, changed, _ = info
    return int((changed or max(created, written)) - _TICKS_BEFORE_1970) * 100


def replace(draft: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """It is refused for as long as a reader or a virus scanner has either open."""
    for delay in _REPLACE_DELAYS * (not os.path.isdir(path)):
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(delay)
    os.replace(draft, path)


def lock(descriptor: int) -> bool:
    return filelock.lock_descriptor(descriptor, blocking=False)


def unlock(descriptor: int) -> None:
    filelock.unlock_descriptor(descriptor)


def after_fork(in_child: Callable[[], object]) -> None:
    """Nothing forks here."""


def usable_cpus() -> set[int]:
    """A process's affinity covers only one group of 64, though its threads may run in all."""
    count = os.cpu_count() or 1
    return set(psutil.Process().cpu_affinity() if count <= 64 else range(count))


def is_closed_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL) and error.filename is None


def socket_pair(seconds: int) -> tuple[socket.socket, socket.socket]:
    """They are the ends of a TCP connection on the loopback interface, which would hold back short messages."""
    ours, theirs = socket.socketpair()
    for end, timeout in ((ours, seconds), (theirs, None)):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.settimeout(timeout)
    return ours, theirs


def receive_into(end: socket.socket, buffers: list[memoryview]) -> int:
    return end.recv_into(next(filter(len, buffers)))
