"""Lets one thread at a time run a stretch of Python that makes many quick system calls.

Each such call gives up the GIL. Two threads that keep handing it over are half as fast as one.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

from loaders.parallel.forks import ForkSafeLock

_PATIENCE_SECONDS = 0.004  # on slow storage the calls are not quick, and waiting would only serialise them

_turn = ForkSafeLock()
_mine = threading.local()


@contextlib.contextmanager
def turn(wanted: bool = True) -> Iterator[None]:
    _mine.held = wanted and _turn.lock.acquire(timeout=_PATIENCE_SECONDS)
    try:
        yield
    finally:
        end_turn()


def end_turn() -> None:
    """For work that needs no GIL. It does nothing in a thread that has no turn."""
    if getattr(_mine, "held", False):
        _mine.held = False
        _turn.lock.release()
