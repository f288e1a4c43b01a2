"""What one pass over a shard finds, and the file that keeps it."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import json
import zipfile
from dataclasses import field
from typing import Any, Callable, Dict, Iterable, List, Mapping, NamedTuple, Union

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
# In a tar, `offset` is in bytes. In Parquet, it is the row within row group `group`.
PLACE = np.dtype([("group", "<i4"), ("length", "<u4"), ("offset", "<i8"), ("checksum", "<u8")])
_NO_PICTURE = 0, 0, True
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile)

# A column: a cell for each row, or a dict of the rows that have a value. Each sample of a tar may have fields of its
# own, and a list for each of those would grow with the square of the samples.
Cells = Union[List[Any], Dict[int, Any]]


class Found(NamedTuple):
    """One slot's files in a shard, with a row for each sample."""

    names: list[str]
    places: np.ndarray  # PLACE
    headers: list[Any]  # as `header_reader` gives them


def header_reader(request: Request, slot: str) -> Callable[[bytes | None], Any]:
    """Returns what gives a file's header, or what is wrong with it as text. No file has the header ()."""
    is_array = entry_of(slot) in request.arrays
    measure: Any = request.measure_array if is_array else request.measure
    arguments = [slot] if is_array else []

    def header(data: bytes | None) -> Any:
        try:
            return () if data is None else measure(data, *arguments)
        except DamagedContent as damage:
            return str(damage)

    return header


@dataclasses.dataclass
class Part:
    """A shard's samples, before any caption is chosen and any filter applies. Names are relative to the shard."""

    names: dict[str, list[str]]  # slot -> each sample's file, or ""
    headers: dict[str, list[Any]]  # slot -> each file's size or array header, apart from a first picture's
    places: np.ndarray  # PLACE, (samples, slots)
    facts: np.ndarray  # upright height and width, lost orientation, reshaped, and the original's height and width
    metadata: dict[str, bytes]  # column -> JSON of the rows that have a value, and of those values
    skipped: list[Skipped]
    spelled: list[str] = field(default_factory=list)  # the columns that are text files in a tar
    classes: dict[str, list[str]] = field(default_factory=dict)
    file_columns: dict[str, str] = field(default_factory=dict)  # slot -> its column, in Parquet
    unread: list[str] = field(default_factory=list)  # Parquet's bulky columns, which stay in the shard
    lost: dict[str, str] = field(default_factory=dict)  # a skipped sample's name -> JSON of its columns

    def __len__(self) -> int:
        return len(self.facts)

    @property
    def first_slot(self) -> str:
        return next(iter(self.names))

    def cells(self, column: str) -> list[Any]:
        return _as_list(self.stored_cells(column), len(self))

    def stored_cells(self, column: str) -> Cells:
        rows, values = json.loads(self.metadata.get(column, b"[[], []]"))
        return list(values) if len(values) == len(self) else dict(zip(rows, values))

    def columns(self, label: str) -> Columns:
        readers: Any = {name: functools.partial(self.cells, name) for name in self.metadata}
        names = next(iter(self.names.values()), [])
        return Columns(
            label,
            len(self),
            readers,
            lambda row: f"{label}/{names[row]}",
            classes=self.classes,
            first_row=self._first_row,
        )

    def _first_row(self, column: str) -> int:
        cells = self.stored_cells(column)
        return 0 if isinstance(cells, list) else min(cells, default=len(self))

    def to_bytes(self) -> bytes:
        """Returns an .npz file, whose checksums show any damage. A column is parsed only when it is asked for."""
        words = {name: value for name, value in vars(self).items() if name not in ("places", "facts")}
        words.update(version=INDEX_VERSION, metadata={name: len(data) for name, data in self.metadata.items()})
        out = io.BytesIO()
        np.savez(
            out,
            words=np.frombuffer(json.dumps(words).encode(), np.uint8),
            metadata=np.frombuffer(b"".join(self.metadata.values()), np.uint8),
            places=self.places,
            facts=self.facts,
        )
        return out.getvalue()


def make_part(
    request: Request,
    files: Mapping[str, Found],
    values: Mapping[str, Cells],
    skipped: dict[int, Skipped],
) -> Part:
    """Takes each slot's `files` and each column's `values`. Rows are left out if `skipped` or unreadable."""
    for names, _, headers in files.values():
        for row in (row for row, header in enumerate(headers) if type(header) is str):
            skipped.setdefault(row, Skipped(names[row], Reason(UNREADABLE_HEADER, headers[row])))
    first = next(iter(files))
    rows = np.delete(np.arange(len(files[first].names)), list(skipped))
    lost = {skipped[row].path: record for row, record in records_at(values, skipped).items() if skipped[row].path}
    values = _columns_at(values, rows) if skipped else values
    headers_by_slot = {
        slot: at(found.headers, rows) if slot in request.arrays else [header[:2] for header in at(found.headers, rows)]
        for slot, found in files.items()
        if slot != first or slot in request.arrays
    }
    is_picture = request.first not in request.arrays
    return Part(
        {slot: at(found.names, rows) for slot, found in files.items()},
        headers_by_slot,
        np.stack([found.places[rows] for found in files.values()], axis=1),
        _facts(at(files[first].headers, rows) if is_picture else [(1, 1, True)] * len(rows), values),
        {name: _packed(cells, len(rows)) for name, cells in values.items()},
        list(skipped.values()),
        lost=lost,
    )


def empty_part(request: Request, reason: str) -> Part:
    """Returns the part of a shard that has no samples."""
    part = make_part(request, {request.first: Found([], np.zeros(0, PLACE), [])}, {}, {})
    part.skipped.append(Skipped("", reason))
    return part


def records_at(values: Mapping[str, Cells], rows: Iterable[int]) -> dict[int, str]:
    """Returns each of these rows of some columns as JSON."""
    records: dict[int, dict[str, Any]] = {row: {} for row in rows}
    for name, cells in values.items():
        for row in records if isinstance(cells, list) else filter(records.__contains__, cells):
            if cells[row] is not None:
                records[row][name] = cells[row]
    return {row: json.dumps(record, default=float) for row, record in records.items()}


def at(cells: list[Any], rows: np.ndarray) -> list[Any]:
    """Returns the cells in some rows, which rise."""
    return cells if len(rows) == len(cells) else list(map(cells.__getitem__, rows.tolist()))


def _columns_at(values: Mapping[str, Cells], rows: np.ndarray) -> dict[str, Cells]:
    """Returns the columns with only these rows, numbered anew."""
    new_rows = dict(zip(rows.tolist(), itertools.count()))
    kept: dict[str, Cells] = {}
    for name, cells in values.items():
        if isinstance(cells, list):
            kept[name] = at(cells, rows)
        else:
            kept[name] = {new_rows[row]: cell for row, cell in cells.items() if row in new_rows}
    return kept


def _as_list(cells: Cells, count: int) -> list[Any]:
    return cells if isinstance(cells, list) else list(map(cells.get, range(count)))


def _packed(cells: Cells, count: int) -> bytes:
    """Returns JSON of the rows that have a value, and of those values. If all rows have one, none is listed."""
    if isinstance(cells, dict):
        rows = sorted(cells)
    elif None in cells:
        rows = [row for row, cell in enumerate(cells) if cell is not None]
    else:
        return json.dumps([[], cells], default=float).encode()
    values = [cells[row] for row in rows]
    return json.dumps([rows if len(rows) < count else [], values], default=float).encode()


def _facts(headers: list[Any], values: Mapping[str, Cells]) -> np.ndarray:
    """Returns `Part.facts`, from the first pictures' headers and what img2dataset has recorded of them."""
    headers = [header or _NO_PICTURE for header in headers]
    measured = np.fromiter(itertools.chain.from_iterable(headers), "<u4").reshape(-1, 3)
    facts = np.pad(measured[:, :2], ((0, 0), (0, 4)))
    recorded = {name: _as_list(values[name], len(headers)) for name in RECORDED if name in values}
    for row, record in enumerate(zip(*recorded.values()) if recorded.keys() - {"width", "height"} else ()):
        lost, reshaped, *original = record_facts(dict(zip(recorded, record)))
        if lost == 1 or measured[row, 2]:  # A picture's own orientation counts first.
            lost = 0
        order = -1 if lost >= FIRST_TRANSPOSING_EXIF else 1
        facts[row] = (*facts[row, :2][::order], lost, reshaped, *original[::order])
    return facts


def part_digest(data: bytes) -> tuple[int, ...]:
    """Returns what tells two parts' files apart. It leaves out the times that the archive holds."""
    return tuple(member.CRC for member in zipfile.ZipFile(io.BytesIO(data)).infolist())


def load_part(path: str, upgrade: Callable[[dict[str, Any]], Part | None]) -> Part | None:
    """Returns None if the file is missing or damaged. `upgrade` gets the content of one of an older version."""

    def load() -> Part | None:
        try:
            with open(path, "rb") as file, np.load(file) as stored:
                words = {**json.loads(stored["words"].tobytes()), "places": stored["places"], "facts": stored["facts"]}
                if "metadata" in stored:
                    data = io.BytesIO(stored["metadata"].tobytes())
                    words["metadata"] = {name: data.read(length) for name, length in words["metadata"].items()}
            words["skipped"] = skipped_from_json(words["skipped"])
            if words["version"] != INDEX_VERSION:
                return upgrade(words)
            del words["version"]
            return Part(**words)
        except _DAMAGE:
            return None

    return watched(path, despite_parser_race, load)
