"""A part: what one pass over a shard finds, and the file that keeps it."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import json
import zipfile
from dataclasses import field
from typing import Any, Callable, Dict, Iterable, List, Mapping, NamedTuple, Sequence, Union

import numpy as np

from loaders.errors import DamagedContent
from loaders.parallel.threads import watched
from loaders.sources.account import UNREADABLE_HEADER, Reason, Skipped, skipped_from_json
from loaders.sources.columns import Columns
from loaders.sources.img2dataset import FIRST_TRANSPOSING_EXIF, RECORDED, record_facts
from loaders.sources.request import Request
from loaders.sources.table import entry_of
from loaders.storage.numpy_files import despite_parser_race

INDEX_VERSION = 3
# Where a file lies in its shard. In a tar, `offset` is in bytes. In Parquet, it is the row within row group `group`.
# A file that a sample lacks has zeros. On disk, a column of these is named "places".
EXTENT = np.dtype([("group", "<i4"), ("length", "<u4"), ("offset", "<i8"), ("checksum", "<u8")])

# The columns of `Part.geometry`.
HEIGHT = 0  # when upright
WIDTH = 1
TURN = 2  # the EXIF orientation that the picture lost when it was saved, or 0
RESHAPED = 3  # 1 if it was saved in another shape than its original
ORIGINAL_SIZE = slice(4, 6)

_HEADER_OF_NO_PICTURE = 0, 0, True
_HEADER_OF_ARRAY = 1, 1, True
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile)

# A file's size or array header, or text that says what is wrong with it. A file that a sample lacks has ().
Header = Union[Sequence[int], str]
# A column: a cell for each row, or a dict of the rows that have a value. Each sample of a tar may have fields of its
# own, and a list for each of those would grow with the square of the samples.
Cells = Union[List[Any], Dict[int, Any]]


class SlotFiles(NamedTuple):
    """One slot's files in a shard, with a row for each sample."""

    names: list[str]
    extents: np.ndarray
    headers: list[Header]


def header_reader(request: Request, entry: str, label: str) -> Callable[[bytes | None], Header]:
    """Returns the function that gives the header of one of an entry's files. `label` names those in an error."""
    measure: Any = request.measure
    arguments = []
    if entry_of(entry) in request.arrays:
        measure = request.measure_array
        arguments = [entry, label]

    def header_of(data: bytes | None) -> Header:
        try:
            return () if data is None else measure(data, *arguments)
        except DamagedContent as damage:
            return str(damage)

    return header_of


@dataclasses.dataclass
class Part:
    """A shard's samples, before any caption is chosen and any filter applies. Names are relative to the shard.

    Apart from those of the two arrays, the fields' names are stored.
    """

    names: dict[str, list[str]]  # slot -> each sample's file, or ""
    headers: dict[str, list[Any]]  # slot -> each file's size or array header, apart from a first picture's
    extents: np.ndarray  # (samples, slots)
    geometry: np.ndarray  # (samples, 6), of the first pictures
    metadata: dict[str, bytes]  # column -> JSON of the rows that have a value, and of those values
    skipped: list[Skipped]
    spelled: list[str] = field(default_factory=list)  # the columns that are text files in a tar
    classes: dict[str, list[str]] = field(default_factory=dict)  # column -> the names of its classes
    file_columns: dict[str, str] = field(default_factory=dict)  # slot -> its column, in Parquet
    unread: list[str] = field(default_factory=list)  # Parquet's bulky columns, which stay in the shard
    lost: dict[str, str] = field(default_factory=dict)  # a skipped sample's name -> JSON of its columns

    def __len__(self) -> int:
        return len(self.geometry)

    @property
    def first_slot(self) -> str:
        return next(iter(self.names))

    @property
    def first_names(self) -> list[str]:
        """Each sample's first file. In Parquet, that is named by its row in the shard."""
        return self.names[self.first_slot]

    def cells(self, column: str) -> list[Any]:
        """Returns a column, with None where a sample has no value."""
        return _as_list(self.stored_cells(column), len(self))

    def stored_cells(self, column: str) -> Cells:
        """Returns a column, as a dict if some samples have no value."""
        rows, values = json.loads(self.metadata.get(column, b"[[], []]"))
        return values if len(values) == len(self) else dict(zip(rows, values))

    def columns(self, label: str) -> Columns:
        """Returns all columns. `label` names the shard in messages."""
        names = self.first_names
        return Columns(
            label,
            len(self),
            {name: functools.partial(self.cells, name) for name in self.metadata},
            lambda row: f"{label}/{names[row]}",
            classes=self.classes,
            first_row=self._first_row_with_value,
        )

    def _first_row_with_value(self, column: str) -> int:
        cells = self.stored_cells(column)
        return 0 if isinstance(cells, list) else min(cells, default=len(self))


# Making a part


def make_part(
    request: Request,
    files: Mapping[str, SlotFiles],
    columns: Mapping[str, Cells],
    skipped: dict[int, Skipped],
) -> Part:
    """Returns the part with these files and columns, without the rows that are `skipped` or have an unreadable file."""
    for names, _, headers in files.values():
        for row, header in enumerate(headers):
            if type(header) is str:
                skipped.setdefault(row, Skipped(names[row], Reason(UNREADABLE_HEADER, header)))
    first_slot = next(iter(files))
    rows = np.delete(np.arange(len(files[first_slot].names)), list(skipped))
    lost = {skipped[row].path: record for row, record in records_at(columns, skipped).items() if skipped[row].path}
    if skipped:
        columns = _columns_at(columns, rows)

    headers_by_slot = {}
    for slot, slot_files in files.items():
        if slot in request.arrays:
            headers_by_slot[slot] = cells_at(slot_files.headers, rows)
        elif slot != first_slot:  # The first picture's size is in the geometry.
            headers_by_slot[slot] = [header[:2] for header in cells_at(slot_files.headers, rows)]
    if request.first in request.arrays:
        first_headers = [_HEADER_OF_ARRAY] * len(rows)
    else:
        first_headers = [header or _HEADER_OF_NO_PICTURE for header in cells_at(files[first_slot].headers, rows)]
    return Part(
        names={slot: cells_at(slot_files.names, rows) for slot, slot_files in files.items()},
        headers=headers_by_slot,
        extents=np.stack([slot_files.extents[rows] for slot_files in files.values()], axis=1),
        geometry=_geometry(first_headers, columns),
        metadata={name: _column_json(cells, len(rows)) for name, cells in columns.items()},
        skipped=list(skipped.values()),
        lost=lost,
    )


def empty_part(request: Request, reason: str) -> Part:
    """Returns the part of a shard that has no samples."""
    part = make_part(request, {request.first: SlotFiles([], np.zeros(0, EXTENT), [])}, {}, {})
    part.skipped.append(Skipped("", reason))
    return part


def records_at(columns: Mapping[str, Cells], rows: Iterable[int]) -> dict[int, str]:
    """Returns each of these rows of some columns as JSON."""
    records: dict[int, dict[str, Any]] = {row: {} for row in rows}
    for name, cells in columns.items():
        # A dict is walked by its own rows, or many short columns would take quadratic time.
        rows_with_cell = records if isinstance(cells, list) else filter(records.__contains__, cells)
        for row in rows_with_cell:
            if cells[row] is not None:
                records[row][name] = cells[row]
    return {row: json.dumps(record, default=float) for row, record in records.items()}


def cells_at(cells: list[Any], rows: np.ndarray) -> list[Any]:
    """Returns the cells in some rows, which must rise."""
    if len(rows) == len(cells):
        return cells
    return list(map(cells.__getitem__, rows.tolist()))


def _columns_at(columns: Mapping[str, Cells], rows: np.ndarray) -> dict[str, Cells]:
    """Returns the columns with only these rows, numbered anew."""
    new_rows = dict(zip(rows.tolist(), itertools.count()))
    kept: dict[str, Cells] = {}
    for name, cells in columns.items():
        if isinstance(cells, list):
            kept[name] = cells_at(cells, rows)
        else:
            kept[name] = {new_rows[row]: cell for row, cell in cells.items() if row in new_rows}
    return kept


def _as_list(cells: Cells, count: int) -> list[Any]:
    return cells if isinstance(cells, list) else list(map(cells.get, range(count)))


def _column_json(cells: Cells, count: int) -> bytes:
    """Returns JSON of the rows that have a value, and of those values. If all `count` rows have one, none is listed."""
    if isinstance(cells, list) and None in cells:
        cells = {row: cell for row, cell in enumerate(cells) if cell is not None}
    rows = []
    if isinstance(cells, dict):
        rows = sorted(cells)
        cells = [cells[row] for row in rows]
    return json.dumps([rows if len(rows) < count else [], cells], default=float).encode()


def _geometry(headers: Sequence[Sequence[int]], columns: Mapping[str, Cells]) -> np.ndarray:
    """Returns `Part.geometry`, from the first pictures' headers and what img2dataset has recorded of them."""
    measured = np.fromiter(itertools.chain.from_iterable(headers), "<u4").reshape(-1, 3)
    geometry = np.pad(measured[:, :2], ((0, 0), (0, 4)))
    recorded = {name: _as_list(columns[name], len(headers)) for name in RECORDED if name in columns}
    if recorded.keys() <= {"width", "height"}:  # These alone tell nothing.
        return geometry
    for row, cells in enumerate(zip(*recorded.values())):
        turn, is_reshaped, *original_size = record_facts(dict(zip(recorded, cells)))
        *size, has_orientation = headers[row]
        if turn == 1 or has_orientation:  # A picture's own orientation counts first.
            turn = 0
        if turn >= FIRST_TRANSPOSING_EXIF:
            size.reverse()
            original_size.reverse()
        geometry[row] = (*size, turn, is_reshaped, *original_size)
    return geometry


# Its file is an .npz, whose checksums show any damage


def part_bytes(part: Part) -> bytes:
    """Returns the content of a part's file. Columns are kept apart, so that each is parsed only when it is needed."""
    fields = {**vars(part), "version": INDEX_VERSION}
    extents = fields.pop("extents")
    geometry = fields.pop("geometry")
    fields["metadata"] = {name: len(data) for name, data in part.metadata.items()}
    out = io.BytesIO()
    np.savez(
        out,
        words=np.frombuffer(json.dumps(fields).encode(), np.uint8),
        metadata=np.frombuffer(b"".join(part.metadata.values()), np.uint8),
        places=extents,
        facts=geometry,
    )
    return out.getvalue()


def part_digest(data: bytes) -> tuple[int, ...]:
    """Returns what tells two parts' files apart. It leaves out the times that the archive holds."""
    return tuple(member.CRC for member in zipfile.ZipFile(io.BytesIO(data)).infolist())


def load_part(path: str, upgrade: Callable[[dict[str, Any]], Part | None]) -> Part | None:
    """Returns the part in a file, or None if that is missing or damaged. `upgrade` gets an older version's fields."""

    def load() -> Part | None:
        try:
            fields = _read_fields(path)
            if fields["version"] != INDEX_VERSION:
                return upgrade(fields)
            del fields["version"]
            return Part(**fields)
        except _DAMAGE:
            return None

    return watched(path, despite_parser_race, load)


def _read_fields(path: str) -> dict[str, Any]:
    with open(path, "rb") as file, np.load(file) as arrays:
        fields = json.loads(arrays["words"].tobytes())
        fields["skipped"] = skipped_from_json(fields["skipped"])
        fields["extents"] = arrays["places"]
        fields["geometry"] = arrays["facts"]
        if "metadata" in arrays:
            columns = io.BytesIO(arrays["metadata"].tobytes())
            fields["metadata"] = {name: columns.read(length) for name, length in fields["metadata"].items()}
    return fields
