"""Delivers a command's result."""

from __future__ import annotations

import contextlib
import itertools
import sys
from pathlib import Path
from typing import ContextManager, Iterator, Sequence

from loaders.errors import StorageError
from loaders.sources.table import SampleTable
from loaders.storage.privacy import OWNER, readers_of
from loaders.storage.writing import write_whole


def only_the_report_on_stdout() -> ContextManager[object]:
    """Sends other output to stderr while the report is made. Ray and users' functions would spoil --json."""
    return contextlib.redirect_stdout(sys.stderr)


def write_result(path: Path, text: str, tables: Sequence[SampleTable]) -> None:
    """Writes a file that tells of these datasets' content, and so is no more readable than they are.

    Who may read shards, records or a joined table is not looked into, so what tells of those is for its owner alone.
    """
    readers = OWNER
    if all(table.reader.is_loose and "join" not in table.settings for table in tables):
        readers = readers_of(path for table in tables for path in _files_of(table))
    try:
        write_whole(path, text.encode(), readers)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _files_of(table: SampleTable) -> Iterator[str]:
    names = itertools.chain(table.account.metadata, table.caption_files, *table.files.values())
    return map(table.locate, filter(None, names))
