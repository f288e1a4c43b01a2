"""Records of file names and captions -> an index. Every layout that has a table goes through here."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from typing import Any, Callable, Mapping, Sequence

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.captions import MAX_CAPTION_BYTES
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.layouts.request import Request
from loaders.sources.listing import Listing
from loaders.sources.reasons import (
    BROKEN_RECORD,
    MISSING_FILE,
    NO_CAPTION,
    UNCAPTIONED_HINT,
    UNLISTED,
    UNUSED_CAPTION,
    summarize,
)
from loaders.sources.tables.table import Table
from loaders.storage.paths import files_among
from loaders.storage.urls import is_url

USUAL_FILE_COLUMNS = (
    "image",
    "file_name",
    "image_file",
    "image_path",
    "path",
    "file",
    "filename",
    "filepath",
    "file_path",
)
USUAL_TEXT_COLUMNS = ("caption", "captions", "text", "prompt", "instruction")
_RARER_TEXT_COLUMNS = ("description", "title", "alt")


def text_column(table: Table, request: Request, last_resort: Sequence[str] = ()) -> str | None:
    if request.text:
        return table.name(request.text)
    text = table.usual_column(USUAL_TEXT_COLUMNS, "text=") or table.usual_column(_RARER_TEXT_COLUMNS, "text=")
    if text is None and not request.keep_uncaptioned:
        if len(last_resort) == 1:
            return last_resort[0]
        raise DatasetError(
            f"{table.path}: none of the columns {list(table.columns)} has a usual name for captions; "
            f"choose one with text={UNCAPTIONED_HINT}"
        )
    return text


def column_notes(inferred: Mapping[str, str], text: str | None, request: Request) -> list[str]:
    chosen = {**inferred, **({"caption": text} if text and not request.text else {})}
    return [f"columns: {', '.join(f'{entry} from {column!r}' for entry, column in chosen.items())}"] * bool(chosen)


def index_records(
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
    present = set(files_among(root, dict.fromkeys(itertools.chain(*files.values()))))
    texts, unusable = [], {}
    for record, (cell, paths) in enumerate(zip(cells, zip(*files.values()))):
        caption = cell.strip() if type(cell) is str and cell.isascii() else ""
        if 0 < len(caption) <= MAX_CAPTION_BYTES and present.issuperset(paths):  # The usual record needs no more.
            texts.append(f"[{json.encoder.encode_basestring_ascii(caption)}]")
            continue
        variants = _variants(cell, table, record)
        missing = next((path for path in paths if not path or path not in present), None)
        if missing:
            unusable[record] = Skipped(missing, MISSING_FILE)
        elif missing is not None:
            unusable[record] = Skipped(table.where(record), f"{BROKEN_RECORD}: it names no file")
        elif sum(len(variant.encode()) for variant in variants) > MAX_CAPTION_BYTES:
            unusable[record] = Skipped(paths[0], f"{BROKEN_RECORD}: its caption is over {MAX_CAPTION_BYTES:,} bytes")
        elif not (keep_uncaptioned or any(variants) or (keep_blank and variants)):
            unusable[record] = Skipped(paths[0], NO_CAPTION)
        texts.append("[]" if record in unusable else json.dumps([variant for variant in variants if variant]))
    skipped = tuple(unusable.values())
    if len(unusable) == len(table):
        raise DatasetError(
            f"{table.path} has no usable record: {summarize(skipped) or 'it has none at all'}. Paths start from {root}"
        )
    paths_by_entry = {name: PathColumn(paths) for name, paths in files.items()}
    captions = PathColumn([""] * len(table))
    return Index(root, paths_by_entry, captions, skipped, PathColumn(texts), unusable, records=table)


def with_rest_of_folder(index: Index, listing: Listing, excuse: Callable[[str], str | None] = lambda _: None) -> Index:
    """Accounts for the files that the records leave out. `excuse` may give a better reason for one."""
    listed = {os.path.normpath(path) for column in index.files.values() for path in column}
    listed |= {os.path.relpath(path, listing.root) for path in listed if os.path.isabs(path)}
    rest = [Skipped(path, UNLISTED) for path in listing.samples if path not in listed]
    rest += [Skipped(path, UNUSED_CAPTION) for path in listing.captions]
    rest += [file for file in listing.leftovers(index.metadata) if file.path not in listed]
    rest = [Skipped(path, excuse(path) or reason) for path, reason in rest]
    return dataclasses.replace(index, skipped=(*index.skipped, *sorted(rest)))


def path_column(table: Table, column: str) -> list[str]:
    """With forward slashes; "" where a record has none."""
    paths, cells = [], table.column(column)
    if set(map(type, cells)) == {str}:  # Most columns need no change, which shows in all their cells at once.
        joined = "\n".join(cells)
        if _can_be_a_path(joined) and not any(part in f"\n{joined}" for part in ("\\", "://", "\n./")):
            return list(cells)
    for record, cell in enumerate(cells):
        cell = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
        if cell is not None and not (isinstance(cell, str) and _can_be_a_path(cell)):
            raise DatasetError(f"{table.where(record)}: {column!r} must be one file's path, not {cell!r:.80}")
        path = (cell or "").replace("\\", "/")
        if "://" in path and is_url(path):
            raise DatasetError(
                f"{table.where(record)}: {column!r} holds URLs; download them first, as img2dataset does"
            )
        paths.append(path[2:] if path.startswith("./") else path)
    return paths


def _can_be_a_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _variants(cell: Any, table: Table, record: int) -> list[str]:
    try:
        return _stripped(cell)
    except DamagedContent as damage:
        raise DatasetError(f"{table.where(record)}: {damage}") from None


def caption_variants(cell: Any) -> list[str]:
    """Those that are not blank."""
    variants = list(filter(None, _stripped(cell)))
    if sum(map(len, variants)) > MAX_CAPTION_BYTES:
        raise DamagedContent(f"its caption is over {MAX_CAPTION_BYTES:,} bytes")
    return variants


def _stripped(cell: Any) -> list[str]:
    variants = [] if cell is None else cell if isinstance(cell, (list, tuple)) else [cell]
    if not all(isinstance(variant, str) for variant in variants):
        raise DamagedContent(f"a caption must be a string or a list of strings, not {cell!r:.80}")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [
        (text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")).strip()
        for text in variants
    ]
