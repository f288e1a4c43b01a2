"""Reads files and columns from a Parquet shard."""

from __future__ import annotations

import contextlib
import functools
import io
from typing import TYPE_CHECKING, Any, ContextManager, Sequence

import numpy as np

from loaders.errors import DamagedContent, StorageError
from loaders.sources.table import entry_of
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.parquet_file import open_parquet
from loaders.storage.shard_file import ShardFile

if TYPE_CHECKING:
    from pyarrow import Scalar
    from pyarrow.parquet import FileMetaData, ParquetFile

ROWS_AT_ONCE = 256  # Read as a whole, nested columns of over 2 GiB would overflow Arrow's offsets.
TRIES = 3  # for a read whose bytes are wrong, since a reply can be garbled on its way


def open_shard(
    shard: ShardFile, footer: FileMetaData | None = None, merge_reads: bool = False
) -> ContextManager[ParquetFile]:
    return open_parquet(shard.open(), shard.label, footer, merge_reads)


class RowGroup:
    """The files in one row group of a shard, which it reads at once.

    `columns` has each slot's column. That is named "refs#2" for an item of a list, and "" if the shard has none.
    """

    def __init__(self, shard: ShardFile, columns: Sequence[str], group: int) -> None:
        self._slots = list(map(_column_and_item, columns))
        names = list(dict.fromkeys(name for name, _ in self._slots if name))
        for _ in range(TRIES):
            try:
                with open_shard(shard, _footer(shard)) as file:
                    leaves = [_leaf_with_bytes(file, name) for name in names]
                    self._batches = list(file.iter_batches(ROWS_AT_ONCE, [group], leaves, use_threads=False))
                return
            except (DamagedContent, LookupError) as damage:
                problem = str(damage)
        raise StorageError(f"{shard.label} has changed since it was indexed: {problem}")

    def file(self, row: int, slot: int) -> bytes:
        """Returns a row's file in a slot, or b"" if it has none."""
        name, item = self._slots[slot]
        if not name:
            return b""
        for batch in self._batches:
            if row < batch.num_rows:
                with contextlib.suppress(DamagedContent, LookupError):
                    return files_in(batch.column(name)[row])[item] or b""
                break
            row -= batch.num_rows
        return b""


def _column_and_item(slot_column: str) -> tuple[str, int]:
    """Splits "refs#2" into "refs" and 2. A column that holds no lists has only the item 0."""
    name = entry_of(slot_column)
    return name, int(slot_column[len(name) + 1 :] or 0)


def _leaf_with_bytes(file: ParquetFile, name: str) -> str:
    """Returns what must be read of a column to get its files. Of `{bytes, path}`, that is not the path."""
    is_struct = arrow_cells.is_struct(file.schema_arrow.field(name).type)
    return f"{name}.bytes" if is_struct else name


@functools.lru_cache(maxsize=1024)
def _footer(shard: ShardFile) -> FileMetaData:
    with open_shard(shard) as file:
        return file.metadata


def read_column(shard: ShardFile, name: str) -> list[Any]:
    """Reads a column that the index lacks: a bulky one, or an embedded file's path."""
    try:
        with open_shard(shard) as file:
            if name in file.schema_arrow.names:
                batches = file.iter_batches(columns=[name], use_threads=False)
                return [cell for batch in batches for cell in arrow_cells.cells_of(batch.column(name))]
            nested = file.read([name], use_threads=False).flatten()
            if name in nested.column_names:
                return nested[name].to_pylist()
            return [None] * file.metadata.num_rows
    except DamagedContent as damage:
        raise StorageError(f"{shard.label} has changed since it was indexed: {damage}") from damage


def files_in(cell: Scalar) -> list[bytes | None]:
    """Returns the files in a cell, with None for a path alone. An array becomes the .npy file that would hold it."""
    content = arrow_cells.content_of(cell)
    if isinstance(content, np.ndarray):
        out = io.BytesIO()
        np.save(out, content)
        return [out.getvalue()]
    items = content if isinstance(content, list) else [content]
    return [item if isinstance(item, bytes) else None for item in items if item is not None]
