"""Writes a file that reveals what a dataset holds."""

from __future__ import annotations

import os
from typing import Sequence

from loaders.errors import StorageError
from loaders.sources.privacy import readers_of_tables
from loaders.sources.table import SampleTable
from loaders.storage.writing import write_whole


def write_as_private_as(tables: Sequence[SampleTable], path: str | os.PathLike[str], text: str) -> None:
    """Writes a text file that is no more readable by others than these datasets are."""
    try:
        write_whole(path, text.encode(), readers_of_tables(tables))
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
