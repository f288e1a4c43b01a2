"""Records of file names and captions -> an index. Every layout that has a table goes through here."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
import json
import os
import posixpath
import re
from typing import Any, Callable, Mapping, Sequence

from loaders import system
from loaders.errors import DamagedContent, DatasetError
from loaders.sources.caption_choice import caption_cells, stripped_variants, text_column
from loaders.sources.captions import MAX_CAPTION_BYTES
from loaders.sources.index import MOST_SLOTS, SLOT_MARK, Index, PathColumn, Skipped
from loaders.sources.listing import Listing
from loaders.sources.names import Finder, one_spelling, relocated, spelled_otherwise
from loaders.sources.pairing import CAPTION_EXTENSIONS, caption_beside, preferred_captions, without_extension
from loaders.sources.reasons import (
    BROKEN_RECORD,
    MISSING_FILE,
    NO_CAPTION,
    UNLISTED,
    UNUSED_CAPTION,
    summarize,
)
from loaders.sources.request import Request
from loaders.sources.tables.table import Table, plain_name
from loaders.storage.paths import files_among, normal_path, relative_path
from loaders.storage.urls import is_url

_FIRST_FILE_COLUMNS = (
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
_RARER_FILE_COLUMNS = ("image_name", "image_filename", "img", "img_path", "img_name", "image_id")
USUAL_FILE_COLUMNS = (*_FIRST_FILE_COLUMNS, *_RARER_FILE_COLUMNS[:-1])
_SPELLED_LIST = re.compile(r"""(?s)\[\s*["'].*["']\s*\]""")


def file_column(table: Table) -> str | None:
    """Karpathy's files keep the folder in "filepath" and the name in "filename", which are joined here."""
    folders, names = (table.columns.get(table.find(name) or "") for name in ("filepath", "filename"))
    if folders and names and all(isinstance(each, str) and "." not in each.rpartition("/")[2] for each in folders):
        table.columns[table.name("filename")] = [f"{folder}/{name}" for folder, name in zip(folders, names)]
        del table.columns[table.name("filepath")]
    tiers = (_FIRST_FILE_COLUMNS, _RARER_FILE_COLUMNS[:-1], _RARER_FILE_COLUMNS[-1:])
    return next(filter(None, (table.usual_column(tier, "images=") for tier in tiers)), None)


def column_notes(inferred: Mapping[str, str], text: str | None, request: Request) -> list[str]:
    chosen = {**inferred, **({"caption": text} if text and not request.text else {})}
    return [f"columns: {', '.join(f'{entry} from {column!r}' for entry, column in chosen.items())}"] * bool(chosen)


def spread_lists(table: Table, columns: Mapping[str, str], request: Request) -> dict[str, str]:
    """Gives an entry that holds lists of files a column of its own for each place in those lists."""
    slots = {}
    for name, column in columns.items():
        cells = table.columns[column] if name in request.unaligned else ()
        if not any(isinstance(cell, (list, tuple)) for cell in cells):
            slots[name] = column
            continue
        lists = [list(filter(None, cell if isinstance(cell, (list, tuple)) else [cell])) for cell in cells]
        longest = max(range(len(lists)), key=lambda record: len(lists[record]))
        if len(lists[longest]) > MOST_SLOTS:
            raise DatasetError(f"{table.where(longest)}: {column!r} lists more than the limit of {MOST_SLOTS} pictures")
        for number in range(max(1, len(lists[longest]))):
            slot = slots[f"{name}{SLOT_MARK}{number}"] = f"{column}{SLOT_MARK}{number}"
            table.columns[slot] = [paths[number] if number < len(paths) else None for paths in lists]
    return slots


def index_table(
    table: Table, columns: Mapping[str, str], root: str, request: Request, last_resort: Sequence[str] = ()
) -> tuple[Index, str | None]:
    """Also returns the captions' column. Caption files beside the images beat a column that would only be a guess."""
    if (
        request.rules > 1
        and request.reads_text
        and not text_column(table, lenient := dataclasses.replace(request, keep_uncaptioned=True))
    ):
        with contextlib.suppress(DatasetError):
            if index := _with_caption_files(index_records(table, columns, None, root, lenient), request):
                return index, None
    text = text_column(table, request, last_resort)
    return index_records(table, columns, text, root, request), text


def _with_caption_files(index: Index, request: Request) -> Index | None:
    keys = list(index.keys)
    tried = (
        f"{stem}.{ending}" for key in keys for stem in (key, without_extension(key)) for ending in CAPTION_EXTENSIONS
    )
    preferred = preferred_captions(files_among(index.root, dict.fromkeys(tried), exact_names=True))
    captions = [caption_beside(key, preferred) or "" for key in keys]
    rows = () if request.keep_uncaptioned else index.usable().tolist()
    lacking = {row: Skipped(keys[row], NO_CAPTION) for row in rows if not captions[row]}
    changes: dict[str, Any] = {
        "unusable": {**index.unusable, **lacking},
        "skipped": (*index.skipped, *lacking.values()),
    }
    notes = (*index.notes, "no column has a usual name for captions, so they come from the files beside the images")
    return dataclasses.replace(index, captions=PathColumn(captions), notes=notes, **changes) if preferred else None


def _found_files(
    table: Table, files: dict[str, list[str]], root: str, request: Request
) -> tuple[dict[str, list[str]], set[str], list[str]]:
    """The paths as the disk spells them, those that are there, and notes on what had to be inferred."""
    listed = dict.fromkeys(filter(None, itertools.chain(*files.values())))
    present = set(files_among(root, listed))
    notes: list[str] = []
    if request.rules == 1:
        return files, present, notes
    if system.IGNORES_CASE:
        present -= spelled_otherwise(present, root)
    if len(present) < len(listed):
        files = dict(files)
        for name, paths in files.items():
            finder, missing = (
                Finder(request.extensions(name.partition(SLOT_MARK)[0])),
                set(paths).difference(present, [""]),
            )
            found = {path: finder.find(root, path) for path in missing}
            is_elsewhere = missing and not request.root and present.isdisjoint(paths) and not any(found.values())
            if is_elsewhere and (place := relocated(paths, root, table.path, finder)):
                moved = {
                    path: posixpath.normpath(posixpath.join(place[0], *path.strip("/").split("/")[place[1] :]))
                    for path in missing
                }
                found = {path: finder.find(root, new) for path, new in moved.items()}
            if respelled := {path: new for path, new in found.items() if new}:
                old = min(respelled)
                notes.append(f"{len(respelled):,} names were matched to files, such as {old!r} to {respelled[old]!r}")
                files[name] = [respelled.get(path, path) for path in paths]
                present.update(respelled.values())
    joined = "\n".join(["", *present])
    absolute = sum(joined.count(f"\n{start}") for start in system.ROOTS)
    if any(odd in joined for odd in ("//", "/./", "../")) or 0 < absolute < len(present):
        same = one_spelling(present, root)
        files = {name: [same.get(path, path) for path in paths] for name, paths in files.items()} if same else files
    return files, present, notes


def _listed_captions(cell: Any) -> Any:
    """pandas writes a list into a CSV cell as Python spells it."""
    if cell and cell[0] == "[" and len(cell) < 1 << 16 and _SPELLED_LIST.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                if all(isinstance(each, str) for each in parse(cell)):
                    return parse(cell)
    return cell


def index_records(
    table: Table,
    columns: Mapping[str, str],
    text: str | None,
    root: str,
    request: Request = Request(),
    keep_blank: bool = False,
    are_files: bool = True,
) -> Index:
    """`columns` maps batch entries to columns of paths. With `keep_blank`, "" is a caption, though [] is none."""
    files = {name: path_column(table, column) for name, column in columns.items()}
    cells = caption_cells(table, text) if text else [None] * len(table)
    if table.holds_only_text and request.rules > 1:
        cells = list(map(_listed_captions, cells))
    if are_files:
        files, present, notes = _found_files(table, files, root, request)
    else:
        present, notes = set(filter(None, itertools.chain(*files.values()))), []
    needed, keep_uncaptioned = [not request.may_lack(name) for name in files], request.keep_uncaptioned
    texts, unusable = [], {}
    for record, (cell, paths) in enumerate(zip(cells, zip(*files.values()))):
        caption = cell.strip() if type(cell) is str and cell.isascii() else ""
        if 0 < len(caption) <= MAX_CAPTION_BYTES and present.issuperset(paths):  # The usual record needs no more.
            texts.append(f"[{json.encoder.encode_basestring_ascii(caption)}]")
            continue
        variants = _variants(cell, table, record)
        missing = next((path for path, need in zip(paths, needed) if (path or need) and path not in present), None)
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
    return Index(
        root, paths_by_entry, captions, skipped, PathColumn(texts), unusable, notes=tuple(notes), records=table
    )


def with_rest_of_folder(index: Index, listing: Listing, excuse: Callable[[str], str | None] = lambda _: None) -> Index:
    """Accounts for the files that the records leave out. `excuse` may give a better reason for one."""
    listed = {normal_path(path) for column in index.files.values() for path in column}
    listed |= {relative_path(path, listing.root) for path in listed if path.startswith(system.ROOTS)}
    rest = [Skipped(path, UNLISTED) for path in listing.samples if path not in listed]
    rest += [Skipped(path, UNUSED_CAPTION) for path in set(listing.captions).difference(index.captions, index.metadata)]
    rest += [file for file in listing.leftovers(index.metadata) if file.path not in listed]
    rest = [Skipped(path, excuse(path) or reason) for path, reason in rest]
    return dataclasses.replace(index, skipped=(*index.skipped, *sorted(rest)))


def path_column(table: Table, column: str) -> list[str]:
    """With forward slashes; "" where a record has none."""
    paths, cells, is_id = [], table.column(column), plain_name(column) == "image_id"
    if set(map(type, cells)) == {str}:  # Most columns need no change, which shows in all their cells at once.
        joined = "\n".join(cells)
        if _can_be_a_path(joined) and not any(part in f"\n{joined}" for part in ("\\", "://", "\n./")):
            return list(cells)
    for record, cell in enumerate(cells):
        cell = os.fspath(cell) if isinstance(cell, os.PathLike) else str(cell) if is_id and type(cell) is int else cell
        if cell is not None and not (isinstance(cell, str) and _can_be_a_path(cell)):
            several = "; Picture(aligned=False) takes a list" * isinstance(cell, (list, tuple))
            raise DatasetError(f"{table.where(record)}: {column!r} must be one file's path, not {cell!r:.80}{several}")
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
        return stripped_variants(cell)
    except DamagedContent as damage:
        raise DatasetError(f"{table.where(record)}: {damage}") from None
