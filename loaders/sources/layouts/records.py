"""Makes a sample table from records in memory.

If they only name files, it is the table that a manifest would give. If they hold the pictures or arrays themselves,
those are their *contents*, and a `RecordReader` gets them from the records during the run.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any, Collection, List, Mapping, NamedTuple, Sequence, Union

import numpy as np
import xxhash

from loaders import system
from loaders.errors import DamagedContent, DatasetError, SettingError, Unclear
from loaders.parallel.spread import with_progress_bar
from loaders.sources.caption_cells import as_list
from loaders.sources.columns import USUAL_PICTURE_COLUMNS, Column, Columns, picture_columns, typed
from loaders.sources.layouts import listed
from loaders.sources.listing import within
from loaders.sources.pairing import filled_in
from loaders.sources.request import Request
from loaders.sources.select.identity import clash_of_pictures, hashes_of, repeated
from loaders.sources.strings import Strings
from loaders.sources.table import SLOT_MARK, Reader, SampleTable
from loaders.sources.tables.record_cells import Content, digest_of
from loaders.sources.tables.records import Embedded, Records, open_records
from loaders.storage.files import MAX_IMAGE_BYTES, read_file
from loaders.storage.paths import full_path

_RECORDS_TRIED = 16

# A column of files. Arrow tells the lengths of all its contents at once. In a list, a cell is a path, a `Content`,
# a list of those, or None.
_FileCells = Union[Embedded, List[Any]]


class RecordReader(Reader):
    """Gets samples' pictures from their records. `columns` names each entry's column."""

    is_loose = False
    names_last = False

    def __init__(self, records: Records, columns: Mapping[str, str], base: str) -> None:
        super().__init__(records.name)
        self.records = records
        self.runs_user_code = records.runs_user_code
        self._columns = columns
        self._base = base  # where relative paths start

    def locate(self, name: str) -> str:
        return f"{self.root}, {name!r}"

    def read(self, table: SampleTable, row: int, slot: str) -> Any:
        entry, _, position = slot.partition(SLOT_MARK)
        cell = self.records.cell(row, self._columns[entry])
        if not position:
            cell = listed.lone_file(cell)
        elif isinstance(cell, list) and int(position) < len(cell):
            cell = cell[int(position)]
        if cell is None or isinstance(cell, list):
            raise DamagedContent("its record has changed since the start")
        if isinstance(cell, str):
            return read_file(os.path.join(self._base, cell), MAX_IMAGE_BYTES)
        return cell

    def read_start(self, row: int, slot: str, count: int) -> bytes | None:
        return self.records.start_of(row, self._columns[slot], count) if slot in self._columns else None

    def content_digests(self, table: SampleTable, rows: np.ndarray) -> Sequence[int]:
        slot = next(iter(table.files))

        def digest(row: int) -> int:
            return digest_of(self.read(table, row, slot))

        digests = list(with_progress_bar(digest, rows.tolist(), 2, "hashing pictures", per_task=256))
        if "key" not in table.settings:
            second_reading = list(map(digest, rows[:_RECORDS_TRIED].tolist()))
            if second_reading != digests[:_RECORDS_TRIED]:
                raise DatasetError(f"the pictures of {self.root} differ at each reading, so a split needs Source(key=)")
        return digests


def records_table(dataset: Any, request: Request, name: str | None = None) -> SampleTable:
    """Returns the samples of anything with `len` and indexing that gives mappings. `name` is for messages."""
    records = open_records(dataset, name)
    columns = records.columns()
    chosen = _chosen_columns(columns, request)
    cells: dict[str, _FileCells] = {}
    for column in dict.fromkeys(chosen.values()):
        cells[column] = records.embedded(column) or records.files(columns, column)
    lengths = np.concatenate(list(map(_content_lengths, cells.values())))

    has_contents = len(lengths) > 0
    if has_contents:
        table = _table_of_contents(records, columns, chosen, cells, request)
    else:
        table = _table_of_paths(columns, _slots(columns, chosen, cells, request), request)
    table.layout = "records"
    listed.add_captions(table, request)
    if has_contents:
        _add_digests(table, lengths, request)

    records.kept = columns.loaded
    for row in range(0, columns.count, 1 + columns.count // _RECORDS_TRIED):
        records.check(row, list(cells))
    return table


def _chosen_columns(columns: Columns, request: Request) -> dict[str, str]:
    """Returns the name of each entry's column."""
    # `name_of` spares reading a column. Indexing finds a nested one, or raises.
    named = {entry: columns.name_of(place) or columns[place].name for entry, place in request.places.items() if place}
    return {entry: named.get(entry) or _image_column(columns, named.values()) for entry in request.places}


def _image_column(columns: Columns, taken: Collection[str]) -> str:
    """Returns the column named "image", else the likeliest that holds files, else one that is named for paths."""
    spare = [name for name in columns.embedded if name not in taken]
    names = columns.named(["image"]) or picture_columns(spare) or columns.named(USUAL_PICTURE_COLUMNS)
    if not names:
        return listed.image_column(columns)
    if len(names) > 1:
        raise Unclear(f"{columns.path}: any of the columns {names} could be the image", *listed.image_choices(names))
    return names[0]


def _content_lengths(cells: _FileCells) -> np.ndarray:
    """Returns the length of each picture or array that a column holds itself."""
    if isinstance(cells, Embedded):
        return cells.lengths.astype("<i8")
    return np.array([file.length for cell in cells for file in as_list(cell) if isinstance(file, Content)], "<i8")


def _add_digests(table: SampleTable, lengths: np.ndarray, request: Request) -> None:
    """Lets saved state tell records apart that have no file names, by their contents' lengths and their captions."""
    digest = xxhash.xxh3_64_hexdigest(lengths.tobytes() + _texts_digest(table))
    table.settings["records"] = digest
    if table.is_numbered or table.ids is not None:
        # Its names are its rows' numbers, which stand for the same samples only while these digests stay the same.
        pictures_digest = xxhash.xxh3_64_hexdigest(lengths.tobytes())
        table.settings["contents"] = {"pictures": pictures_digest, _captions_label(request): digest}


def _captions_label(request: Request) -> str:
    """Names the captions that the layout reads, so that saved state compares only like with like."""
    if not request.reads_text:
        return "no captions"
    return f"captions in {request.text}" if request.text else "captions"


def _texts_digest(table: SampleTable) -> bytes:
    """Hashes each row's captions as a JSON list and a zero byte, which is how saved state knows them.

    It encodes a block of rows as one JSON string, and then turns the separators in that into the lists' punctuation.
    """
    texts = table.texts
    if table.unusable:
        texts = Strings("" if row in table.unusable else text for row, text in enumerate(texts))
    digest = hashlib.sha256()
    for block in texts.blocks():
        lists = "[" + json.dumps(block.decode()).replace("\\u0000", '"]\0["')
        lists = lists[: -len('[""')]  # No row follows the last one.
        lists = lists.replace('[""]\0', "[]\0")  # the rows that have no caption
        lists = lists.replace("\\u001f", '", "')  # `BETWEEN_CAPTIONS`
        digest.update(lists.encode())
    return digest.digest()


def _slots(
    columns: Columns, chosen: Mapping[str, str], names: Mapping[str, Any], request: Request
) -> dict[str, list[str]]:
    """Returns each slot's names. It takes each entry's column, and the `names` of the files in each of those."""
    by_entry = {entry: Column(column, typed(names[column]), columns.name_row) for entry, column in chosen.items()}
    return listed.listed_paths(by_entry, request)


def _table_of_paths(columns: Columns, slots: Mapping[str, list[str]], request: Request) -> SampleTable:
    """Returns the table of records that only name files.

    Without a root, an absolute path is its record's key. Its name would not do, since that starts from a folder that
    other records decide.
    """
    are_absolute = [request.root is None and os.path.isabs(path) for path in listed.first_slot(slots)]
    root = request.root or full_path(".")
    if any(are_absolute):
        root = _common_folder(slots) or root
    slots = {slot: within(root, paths) for slot, paths in slots.items()}
    table = listed.table_of_files(columns, slots, root.rstrip("/") or "/.", request)
    if any(are_absolute):
        rows = zip(table.names, are_absolute)
        table.paths = Strings(table.locate(name) if is_absolute else name for name, is_absolute in rows)
        table.ids = table.paths
    return table


def _common_folder(slots: Mapping[str, list[str]]) -> str | None:
    """Returns the deepest folder that holds all the files, or None unless all their paths are absolute."""
    paths = {path for paths in slots.values() for path in paths if path}
    if all(map(os.path.isabs, paths)):
        folders = set(map(os.path.dirname, paths))
        with contextlib.suppress(ValueError):  # They are on several drives.
            return system.slashed(os.path.commonpath(list(folders)))
    return None


def _table_of_contents(
    records: Records, columns: Columns, chosen: Mapping[str, str], cells: Mapping[str, _FileCells], request: Request
) -> SampleTable:
    """Returns the table of records that hold their files' contents.

    A record's name is its first file's path if all have different ones, and otherwise its number.
    """
    if request.patterns:
        raise SettingError(f"{records.name} holds its pictures inside it, so a pattern finds none; name a column")
    first_column = chosen[request.first]
    numbers = records.numbers()
    firsts = _first_files(cells[first_column], numbers, request)
    have_paths = all(firsts.paths)
    are_named = have_paths and len(set(firsts.paths)) == len(set(numbers))
    names = firsts.paths if are_named else list(map(str, numbers))

    labels = {}
    for column, files in cells.items():
        row_labels = names if column == first_column else [f"{name} {column}" for name in names]
        labels[column] = row_labels if isinstance(files, Embedded) else list(map(_labelled, files, row_labels))
    reader = RecordReader(records, chosen, request.root or full_path("."))
    table = listed.table_of_names(columns, _slots(columns, chosen, labels, request), reader, request)

    table.paths = Strings(filled_in(firsts.paths, firsts.opened_from))
    reader.may_name_splits = not table.paths.are_blank().all()
    if not are_named:
        if have_paths and _paths_tell_pictures(firsts, table):
            table.ids = table.paths  # Rows of one picture share its path as their key.
        else:
            table.is_numbered = True
    return table


class _FirstFiles(NamedTuple):
    """What is known of each record's first file."""

    paths: list[str]  # as the record gives it, or ""
    opened_from: list[str]  # the file that a PIL image was opened from, or ""
    lengths: np.ndarray


def _first_files(cells: _FileCells, numbers: Sequence[int], request: Request) -> _FirstFiles:
    """Describes the first file in each of a column's cells. `numbers` are the records' own."""
    if isinstance(cells, Embedded):
        return _FirstFiles(_as_names(cells.paths), [""] * len(cells.paths), cells.lengths)
    files = [listed.lone_file(cell[:1]) if isinstance(cell, list) else cell for cell in cells]
    paths = _as_names([getattr(file, "path", file) for file in files])
    if request.keeps_sizes and any(paths):
        # `select` gives a row that has no picture its key, so it must not cost the others their names.
        paths = [path if file else f"record {number}" for path, file, number in zip(paths, files, numbers)]
    opened_from = [getattr(file, "filename", "") for file in files]
    lengths = np.array([getattr(file, "length", 0) for file in files])
    return _FirstFiles(paths, opened_from, lengths)


def _as_names(paths: list[Any]) -> list[str]:
    """Returns the paths that records give, with "" for any that is no text.

    A URL loses a slash, since it would otherwise be refused.
    """
    return [path.replace("://", ":/") if type(path) is str else "" for path in paths]


def _paths_tell_pictures(firsts: _FirstFiles, table: SampleTable) -> bool:
    """Whether rows that share a path hold one picture.

    Their lengths tell that, except in a format where all have one length. So a few are compared too.
    """
    paths = firsts.paths
    if len(set(zip(paths, firsts.lengths.tolist()))) > len(set(paths)):
        return False
    sharing_rows = repeated(hashes_of(paths)).tolist()
    tried = sorted(sharing_rows, key=paths.__getitem__)[:_RECORDS_TRIED]
    return not clash_of_pictures(table, np.array(tried, int), [paths[row] for row in tried])


def _labelled(cell: Any, label: str) -> Any:
    """Returns a cell with the label in the place of each of its files. Anything else in it stays, to be judged."""
    if isinstance(cell, list):
        return [label if file else file for file in cell]
    is_file = cell and isinstance(cell, (str, Content))
    return label if is_file else cell
