"""Columns of file names and captions -> a sample table. Every layout that has a table goes through here."""

from __future__ import annotations

import os
from typing import Any, Container, Mapping, Sequence

from loaders.errors import DatasetError, Unclear
from loaders.sources import account
from loaders.sources.account import Reason, Skipped
from loaders.sources.caption_cells import (
    Texts,
    caption_column,
    give_captions,
    no_caption_column,
    reads_as_words,
    text_fields,
    texts_of,
)
from loaders.sources.columns import FIRST_FILE_COLUMNS, RARER_FILE_COLUMNS, Column, Columns
from loaders.sources.img2dataset import has_failed
from loaders.sources.layouts.caption_files import find_caption_files
from loaders.sources.layouts.paths import resolved
from loaders.sources.listing import Listing
from loaders.sources.request import Request
from loaders.sources.strings import Strings, can_hold
from loaders.sources.table import MOST_SLOTS, SLOT_MARK, Reader, SampleTable, entry_of
from loaders.storage.urls import is_url

_COLUMNS_OF_LISTS = ("images", "file_names", "image_paths")


def image_column(columns: Columns) -> str:
    """Returns the column that has a usual name for images."""
    folders, names = columns.name_of("filepath"), columns.name_of("filename")
    if (
        folders
        and names
        and all(isinstance(each, str) and "." not in each.rpartition("/")[2] for each in columns[folders].cells)
    ):
        columns.put(names, list(map("{}/{}".format, columns[folders].cells, columns[names].cells)))  # as Karpathy's
        del columns.readers[folders]
    found = columns.named(FIRST_FILE_COLUMNS) or columns.named(RARER_FILE_COLUMNS) or columns.named(["image_id"])
    found = found or columns.named(_COLUMNS_OF_LISTS)
    if len(found) == 1:
        return found[0]
    if found:
        raise Unclear(f"{columns.path}: any of the columns {found} could name the images", *image_choices(found))
    message = f"{columns.place(0)}: none of the columns {columns.names} has a usual name for images"
    if columns.named(("url", "image_url")):
        raise DatasetError(f"{message}; it lists URLs: download them first, as img2dataset does")
    fields = [name for name in text_fields(columns) if not reads_as_words(columns[name])]
    raise Unclear(message if fields else f"{message}; name one with images=", *image_choices(fields))


def image_choices(names: Sequence[str]) -> list[dict[str, str]]:
    return [{"images": name} for name in names]


def chosen_columns(columns: Columns, request: Request) -> dict[str, Column]:
    """Returns each entry's column."""
    return {entry: columns[place or image_column(columns)] for entry, place in request.places.items()}


def listed_paths(chosen: Mapping[str, Column], request: Request) -> dict[str, list[str]]:
    """Returns each slot's paths, with forward slashes. An entry that holds lists gets a slot for each place in them."""
    slots = {}
    for entry, column in chosen.items():
        cells = column.texts() if entry in request.unaligned or column.is_spelled else column.cells.tolist()
        if list not in set(map(type, cells)):
            slots[entry] = _paths(cells, column)
            continue
        if entry not in request.unaligned:
            slots[entry] = _paths(list(map(lone_file, cells)), column)
            continue
        lists = [list(filter(None, cell if isinstance(cell, list) else [cell])) for cell in cells]
        longest = max(lists, key=len)
        if len(longest) > MOST_SLOTS:
            raise DatasetError(
                f"{column.where(lists.index(longest))} lists more than the limit of {MOST_SLOTS} pictures"
            )
        for number in range(max(1, len(longest))):
            cells = [own[number] if number < len(own) else None for own in lists]
            slots[f"{entry}{SLOT_MARK}{number}"] = _paths(cells, column)
    return slots


def lone_file(cell: Any) -> Any:
    """Returns the file in a list of one, None for an empty list, and any other cell as it is."""
    return next(iter(cell), None) if isinstance(cell, list) and len(cell) < 2 else cell


def _paths(cells: list[Any], column: Column) -> list[str]:
    if set(map(type, cells)) == {str}:  # Most columns need no change, which shows in all their cells at once.
        joined = "\n" + "\n".join(cells)
        if can_hold(joined) and not any(odd in joined for odd in ("\\", "://", "\n./")):
            return cells
    paths = []
    for row, cell in enumerate(cells):
        path = str(cell) if isinstance(cell, os.PathLike) or type(cell) is int else cell
        if path is not None and not (isinstance(path, str) and can_hold(path)):
            advice = "; image_size=None or Picture(aligned=False) takes a list" if isinstance(cell, list) else ""
            raise DatasetError(
                f"{column.place(row)}: {column.name!r} must be one file's path, not {cell!r:.80}{advice}"
            )
        path = (path or "").replace("\\", "/")
        if is_url(path):
            raise DatasetError(
                f"{column.place(row)}: {column.name!r} holds URLs; download them first, as img2dataset does"
            )
        paths.append(path[2:] if path.startswith("./") else path)
    return paths


def table_of_files(columns: Columns, slots: Mapping[str, list[str]], root: str, request: Request) -> SampleTable:
    """Returns a row for each record, with its files as the disk spells them."""
    files, present, notes = {}, {""}, []
    for slot, paths in slots.items():
        found = resolved(paths, root, columns.path, request.extensions(entry_of(slot)), may_move=not request.root)
        files[slot] = list(map(found.get, paths, paths))
        present.update(found.values())
        if respelled := [path for path in found if found[path] != path]:
            first = min(respelled)
            notes.append(f"{len(respelled):,} names were matched to files, such as {first!r} to {found[first]!r}")
    table = table_of_names(columns, files, Reader(root), request, present)
    table.account.notes += notes
    return table


def table_of_names(
    columns: Columns,
    files: Mapping[str, list[str]],
    reader: Reader,
    request: Request,
    present: Container[str] | None = None,
) -> SampleTable:
    """Returns a row for each record. One that names no file, or one that is not `present`, is lost."""
    table = SampleTable(reader, {slot: Strings(names) for slot, names in files.items()}, columns=columns)
    table.caption_files = Strings([""] * len(table))
    table.encoding = request.encoding
    for slot, names in files.items():
        entry = entry_of(slot)
        may_be_short = slot != entry and (request.keeps_sizes or slot != f"{entry}{SLOT_MARK}0")
        may_lack = entry in request.optional or may_be_short
        for row, name in enumerate(names if present or not all(names) else ()):
            if not (name or may_lack):
                table.unusable.setdefault(
                    row, Skipped(columns.place(row), Reason(account.BROKEN_RECORD, "it names no file"))
                )
            elif present and name not in present:
                table.unusable.setdefault(row, Skipped(name, account.MISSING_FILE))
    if table.unusable and (status := columns.find("status")):
        failed = (row for row in table.unusable if has_failed(status.cells[row]))
        table.unusable.update({row: Skipped(table.unusable[row].path, account.FAILED_DOWNLOADS) for row in failed})
    return table


def add_captions(table: SampleTable, request: Request, listing: Listing | None = None) -> None:
    """Gives a table the captions in its columns, or else those in the files beside its pictures."""
    columns: Columns = table.columns
    table.account.listing = listing
    if not request.reads_text:
        return
    if column := caption_column(columns, request.text):
        if request.text is None:
            table.account.notes.append(f"captions come from the column {column.name!r}")
        give_captions(table, texts_of(column), request.keep_uncaptioned)
    elif table.reader.is_loose and any(files := find_caption_files(table, listing).paths):
        table.account.notes.append("no column has a usual name for captions, so they come from caption files")
        table.caption_files = Strings(files)
        give_captions(table, Texts([""] * len(table), {}), request.keep_uncaptioned)
    elif not request.keep_uncaptioned:
        raise no_caption_column(columns, request)
