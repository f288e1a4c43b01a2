"""Opens Parquet, and tells damage from a storage failure."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from loaders.errors import DamagedContent, DatasetError
from loaders.extras import import_extra
from loaders.storage.streams import RangeStream


def import_pyarrow(user: str) -> Any:
    """Returns pyarrow, with its Parquet module. `user` is what needs it, for the message if it is missing."""
    return import_extra("pyarrow.parquet", "parquet", user, DatasetError)


@contextlib.contextmanager
def open_parquet(stream: RangeStream, label: str, footer: Any = None, merge_reads: bool = False) -> Iterator[Any]:
    """Opens a `ParquetFile`. Within the block, pyarrow's errors become `DamagedContent`, unless storage failed.

    `footer` is the file's metadata, if that has been read before.
    """
    pyarrow = import_pyarrow(label)
    try:
        yield pyarrow.parquet.ParquetFile(stream, metadata=footer, pre_buffer=merge_reads)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if stream.failure is not None:  # Whatever pyarrow made of it, this is no damage.
            raise stream.failure from None
        on_one_line = " ".join(str(error).split())
        raise DamagedContent(f"it cannot be read as Parquet: {on_one_line}") from error
