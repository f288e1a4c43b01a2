"""Locks between threads, processes and hosts. The system lets go of one whose holder is killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Iterator


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[bool]:
    """Says whether it got the lock, which with `wait` it always does."""
    with open_for_writing(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            held = False
        try:
            yield held
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


@contextlib.contextmanager
def open_for_writing(path: str) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:  # its folder is new, or was deleted while in use
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
