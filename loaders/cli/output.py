"""Delivers a command's result."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import ContextManager, Sequence

from loaders.errors import StorageError
from loaders.sources.privacy import readers_of_tables
from loaders.sources.table import SampleTable
from loaders.storage.writing import write_whole


def only_the_report_on_stdout() -> ContextManager[object]:
    """Sends other output to stderr while the report is made. Ray and users' functions would spoil --json."""
    return contextlib.redirect_stdout(sys.stderr)


def write_result(path: Path, text: str, tables: Sequence[SampleTable]) -> None:
    """Writes a file that tells of these datasets' content, and so is no more readable than they are."""
    try:
        write_whole(path, text.encode(), readers_of_tables(tables))
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
