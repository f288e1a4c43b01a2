"""A table of file names and captions -> an index, in the table's order."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, Callable, Mapping

from loaders.errors import DatasetError
from loaders.sources.index import Index, PathColumn, Skipped, summarize
from loaders.sources.listing import warn_of_skipped
from loaders.sources.pairing import NO_CAPTION
from loaders.sources.table import Table
from loaders.storage.files import with_retries

MISSING_FILE = "listed, but there is no such file"


def open_manifest(
    table: Table,
    columns: Mapping[str, str],
    text: str | None,
    root: str,
    keep_uncaptioned: bool = False,
    keep_blank: bool = False,
) -> Index:
    """`columns` maps batch entries to columns of paths. With `keep_blank`, "" is a caption, though [] is none."""
    files = {name: path_column(table, column) for name, column in columns.items()}
    cells = table.column(text) if text else [None] * len(table)
    texts = [_variants(cell, table, record) for record, cell in enumerate(cells)]
    exists = existence_test(root)
    unusable = {}
    for record, (variants, *paths) in enumerate(zip(texts, *files.values())):
        missing = next((path for path in paths if not path or not exists(path)), None)
        if missing is not None:
            unusable[record] = Skipped(missing or table.where(record), MISSING_FILE if missing else "names no file")
        elif not (keep_uncaptioned or any(variants) or (keep_blank and variants)):
            unusable[record] = Skipped(paths[0], NO_CAPTION)
    skipped = tuple(unusable.values())
    if len(unusable) == len(table):
        raise DatasetError(f"{table.path} has no usable record: {summarize(skipped)}. Paths start from {root}")
    warn_of_skipped(table.path, len(table) - len(unusable), skipped)
    return Index(
        root,
        {name: PathColumn(paths) for name, paths in files.items()},
        PathColumn([""] * len(table)),
        skipped,
        PathColumn(json.dumps([variant for variant in variants if variant]) for variants in texts),
        unusable,
    )


def path_column(table: Table, column: str) -> list[str]:
    """With forward slashes; "" where a record has none."""
    paths = []
    for record, cell in enumerate(table.column(column)):
        if cell is not None and not (isinstance(cell, str) and _can_be_a_path(cell)):
            raise DatasetError(f"{table.where(record)}: {column!r} must be a file's path, not {cell!r:.80}")
        path = (cell or "").replace("\\", "/")
        paths.append(path[2:] if path.startswith("./") else path)
    return paths


def existence_test(root: str) -> Callable[[str], bool]:
    """Lists each folder once, which on network storage is far quicker than asking for every file."""

    @functools.lru_cache(maxsize=None)
    def files_in(folder: str) -> frozenset[str]:
        def scan() -> frozenset[str]:
            try:
                return frozenset(
                    entry.name for entry in os.scandir(folder) if not entry.is_symlink() and entry.is_file()
                )
            except (FileNotFoundError, NotADirectoryError):
                return frozenset()

        return with_retries(scan, folder)

    def exists(path: str) -> bool:
        full_path = os.path.join(root, path)
        folder, name = os.path.split(full_path)
        return name in files_in(folder) or os.path.isfile(full_path)

    return exists


def _can_be_a_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _variants(cell: Any, table: Table, record: int) -> list[str]:
    variants = [] if cell is None else cell if isinstance(cell, list) else [cell]
    if not all(isinstance(variant, str) for variant in variants):
        raise DatasetError(f"{table.where(record)}: a caption must be a string or a list of strings, not {cell!r:.80}")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [variant.encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip() for variant in variants]
