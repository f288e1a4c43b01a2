"""Makes a sample table from columns of file names and captions. Every layout that has a table goes through here.

A layout picks each entry's column, and then calls `listed_paths`, `table_of_files` and `add_captions`.
"""

from __future__ import annotations

import os
from typing import Any, Container, Iterable, Mapping, Sequence

from loaders.errors import DatasetError, Unclear
from loaders.sources import account
from loaders.sources.account import Reason, Skipped
from loaders.sources.caption_cells import (
    as_list,
    caption_column,
    give_caption_files,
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

# Groups of usual names for the column of images. The first group that a table has decides.
_IMAGE_COLUMNS = (FIRST_FILE_COLUMNS, RARER_FILE_COLUMNS, ("image_id",), ("images", "file_names", "image_paths"))


def image_column(columns: Columns) -> str:
    """Returns the column that has a usual name for images."""
    _join_folders_to_names(columns)
    for names in map(columns.named, _IMAGE_COLUMNS):
        if len(names) == 1:
            return names[0]
        if names:
            raise Unclear(f"{columns.path}: any of the columns {names} could name the images", *image_choices(names))
    message = f"{columns.name_row(0)}: none of the columns {columns.names} has a usual name for images"
    if columns.named(("url", "image_url")):
        raise DatasetError(f"{message}; it lists URLs: download them first, as img2dataset does")
    fields = [name for name in text_fields(columns) if not reads_as_words(columns[name])]
    if not fields:
        message += "; name one with images="
    raise Unclear(message, *image_choices(fields))


def _join_folders_to_names(columns: Columns) -> None:
    """Makes one column of "filepath" and "filename" if the first holds only folders, as in Karpathy's splits."""
    folder_column = columns.name_of("filepath")
    name_column = columns.name_of("filename")
    if not (folder_column and name_column):
        return
    folders = columns[folder_column].cells
    if all(isinstance(folder, str) and "." not in folder.rpartition("/")[2] for folder in folders):
        columns.put(name_column, [f"{folder}/{name}" for folder, name in zip(folders, columns[name_column].cells)])
        del columns.readers[folder_column]


def image_choices(names: Iterable[str]) -> list[dict[str, str]]:
    """Returns a refusal's choices that take the images from each of these columns."""
    return [{"images": name} for name in names]


def listed_paths(chosen: Mapping[str, Column], request: Request) -> dict[str, list[str]]:
    """Returns each slot's paths, with forward slashes, from the column that was chosen for each entry.

    An entry that holds lists gets a slot for each position in them.
    """
    slots = {}
    for entry, column in chosen.items():
        may_hold_lists = entry in request.unaligned
        cells = column.texts() if may_hold_lists or column.is_spelled else column.cells.tolist()
        if list not in set(map(type, cells)):
            slots[entry] = _paths(cells, column)
        elif may_hold_lists:
            for position, cells_there in enumerate(_by_position(cells, column)):
                slots[f"{entry}{SLOT_MARK}{position}"] = _paths(cells_there, column)
        else:
            slots[entry] = _paths(list(map(lone_file, cells)), column)
    return slots


def _by_position(cells: list[Any], column: Column) -> list[list[Any]]:
    """Returns all the cells' first files, all their second files and so on, with None where a cell has too few."""
    lists = [list(filter(None, as_list(cell))) for cell in cells]
    longest = max(lists, key=len)
    if len(longest) > MOST_SLOTS:
        raise DatasetError(f"{column.where(lists.index(longest))} lists more than the limit of {MOST_SLOTS} pictures")
    positions = range(max(1, len(longest)))
    return [[files[position] if position < len(files) else None for files in lists] for position in positions]


def lone_file(cell: Any) -> Any:
    """Returns the file in a list of one, None for an empty list, and any other cell as it is."""
    if isinstance(cell, list) and len(cell) < 2:
        return cell[0] if cell else None
    return cell


def first_slot(slots: Mapping[str, list[str]]) -> list[str]:
    """Returns each row's first file."""
    return next(iter(slots.values()))


def rows_of_slots(slots: Mapping[str, list[str]], rows: Sequence[int]) -> dict[str, list[str]]:
    """Returns each slot's paths in these rows."""
    return {slot: [paths[row] for row in rows] for slot, paths in slots.items()}


def _paths(cells: list[Any], column: Column) -> list[str]:
    """Returns each cell as a path with forward slashes and no leading "./", or as "" if it is empty."""
    if set(map(type, cells)) == {str}:  # Most columns need no change, which shows in all their cells at once.
        joined = "\n" + "\n".join(cells)
        if can_hold(joined) and not any(odd in joined for odd in ("\\", "://", "\n./")):
            return cells
    return [_path(cell, column, row) for row, cell in enumerate(cells)]


def _path(cell: Any, column: Column, row: int) -> str:
    if cell is None:
        return ""
    path = str(cell) if isinstance(cell, os.PathLike) or type(cell) is int else cell
    if not (isinstance(path, str) and can_hold(path)):
        advice = "; image_size=None or Picture(aligned=False) takes a list" if isinstance(cell, list) else ""
        raise DatasetError(f"{column.name_row(row)}: {column.name!r} must be one file's path, not {cell!r:.80}{advice}")
    path = path.replace("\\", "/")
    if is_url(path):
        raise DatasetError(
            f"{column.name_row(row)}: {column.name!r} holds URLs; download them first, as img2dataset does"
        )
    return path[2:] if path.startswith("./") else path


def table_of_files(columns: Columns, slots: Mapping[str, list[str]], root: str, request: Request) -> SampleTable:
    """Returns a table with a row for each record, and its files as the disk spells them."""
    files = {}
    present = {""}
    notes = []
    for slot, paths in slots.items():
        on_disk = resolved(paths, root, columns.path, request.extensions(entry_of(slot)), may_move=not request.root)
        files[slot] = list(map(on_disk.get, paths, paths))  # A file that is absent keeps its listed path.
        present.update(on_disk.values())
        if respelled := [path for path, spelling in on_disk.items() if spelling != path]:
            first = min(respelled)
            notes.append(f"{len(respelled):,} names were matched to files, such as {first!r} to {on_disk[first]!r}")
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
    """Returns a table with a row for each record. One that names no file, or one that is not `present`, is lost."""
    table = SampleTable(reader, {slot: Strings(names) for slot, names in files.items()}, columns=columns)
    table.caption_files = Strings([""] * len(table))
    table.encoding = request.encoding
    for slot, names in files.items():
        if present is None and all(names):
            continue
        is_required = _is_required(slot, request)
        for row, name in enumerate(names):
            if not name and is_required:
                reason = Reason(account.BROKEN_RECORD, "it names no file")
                table.unusable.setdefault(row, Skipped(columns.name_row(row), reason))
            elif present and name not in present:
                table.unusable.setdefault(row, Skipped(name, account.MISSING_FILE))
    if table.unusable and (status := columns.find("status")):
        for row, file in table.unusable.items():
            if has_failed(status.cells[row]):
                table.unusable[row] = Skipped(file.path, account.FAILED_DOWNLOADS)
    return table


def _is_required(slot: str, request: Request) -> bool:
    """Whether every record must name a file in a slot. A list needs at most its first."""
    entry = entry_of(slot)
    if entry in request.optional:
        return False
    return slot == entry or (slot == f"{entry}{SLOT_MARK}0" and not request.keeps_sizes)


def add_captions(table: SampleTable, request: Request, listing: Listing | None = None) -> None:
    """Gives a table the captions in its columns, or else those in the files beside its pictures.

    It also hands the folder's `listing` to the table's account.
    """
    columns = table.columns
    assert columns is not None
    table.account.listing = listing
    if not request.reads_text:
        return
    if column := caption_column(columns, request.text):
        if request.text is None:
            table.account.notes.append(f"captions come from the column {column.name!r}")
        give_captions(table, texts_of(column), request.keep_uncaptioned)
    elif table.reader.is_loose and any(paths := find_caption_files(table, listing).paths):
        table.account.notes.append("no column has a usual name for captions, so they come from caption files")
        give_caption_files(table, paths, request.keep_uncaptioned)
    elif not request.keep_uncaptioned:
        raise no_caption_column(columns, request)
