"""Delivers a command's result."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import ContextManager

from loaders.errors import StorageError
from loaders.storage.writing import write_whole


def only_the_report_on_stdout() -> ContextManager[object]:
    """While it is being made. Ray and users' functions print there too, which would spoil --json."""
    return contextlib.redirect_stdout(sys.stderr)


def write_result(path: Path, text: str) -> None:
    try:
        write_whole(path, text.encode())
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
