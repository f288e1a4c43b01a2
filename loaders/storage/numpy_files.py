"""Reads NumPy's files safely on several threads."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, TypeVar

T = TypeVar("T")

_TRIES = 10


def despite_parser_race(read: Callable[..., T], *arguments: Any) -> T:
    """Returns `read(*arguments)`, which reads a .npy or .npz file from its start, and may be called again.

    NumPy reads an array's header with Python's own parser. In Python 3.11, that can raise a SystemError when another
    thread uses it too. It says nothing of the file, and a lock would not hold back the user's threads.
    """
    for _ in range(_TRIES - 1):
        with contextlib.suppress(SystemError):
            return read(*arguments)
    return read(*arguments)
