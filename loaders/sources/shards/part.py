"""What one pass over a shard finds, and the file that keeps it."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import zipfile
from dataclasses import field
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.errors import DamagedContent
from loaders.parallel.threads import watched
from loaders.sources.account import UNREADABLE_HEADER, Skipped
from loaders.sources.columns import Columns
from loaders.sources.img2dataset import FIRST_TRANSPOSING_EXIF, RECORDED, record_facts
from loaders.sources.request import Request
from loaders.sources.table import entry_of
from loaders.storage.files import MAX_IMAGE_BYTES

INDEX_VERSION = 3
# In a tar, `offset` is in bytes. In Parquet, it is the row within row group `group`.
PLACE = np.dtype([("group", "<i4"), ("length", "<u4"), ("offset", "<i8"), ("checksum", "<u8")])
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile)


class File(NamedTuple):
    """One picture's or array's place, and its header or what is wrong with that."""

    name: str
    place: tuple[int, int, int, int]
    header: Any


NO_FILE = File("", (0, 0, 0, 0), ())


def inspect_file(request: Request, slot: str, name: str, group: int, offset: int, data: bytes) -> File:
    place = group, min(len(data), MAX_IMAGE_BYTES), offset, xxhash.xxh3_64_intdigest(data)
    assert request.measure and request.measure_array
    try:
        is_array = request.arrays and entry_of(slot) in request.arrays
        return File(name, place, request.measure_array(data, slot) if is_array else request.measure(data))
    except DamagedContent as damage:
        return File(name, place, str(damage))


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

    def __len__(self) -> int:
        return len(self.facts)

    def cells(self, column: str) -> list[Any]:
        rows, values = json.loads(self.metadata.get(column, b"[[], []]"))
        return list(values if len(values) == len(self) else map(dict(zip(rows, values)).get, range(len(self))))

    def columns(self, label: str) -> Columns:
        readers: Any = {name: functools.partial(self.cells, name) for name in self.metadata}
        names = next(iter(self.names.values()), [])
        return Columns(label, len(self), readers, lambda row: f"{label}/{names[row]}", classes=self.classes)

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
    files: Mapping[str, Sequence[File]],
    values: Mapping[str, Mapping[int, Any]],
    skipped: dict[int, Skipped],
) -> Part:
    """Takes each slot's `files` and each column's `values` by row. Rows are left out if `skipped` or unreadable."""
    for column in files.values():
        for row, file in enumerate(column):
            if isinstance(file.header, str):
                skipped.setdefault(row, Skipped(file.name, f"{UNREADABLE_HEADER}: {file.header}"))
    count = len(next(iter(files.values()), ()))
    rows = [row for row in range(count) if row not in skipped]
    files = {slot: [column[row] for row in rows] for slot, column in files.items()}
    numbers = dict(zip(rows, range(count)))

    def packed(cells: Mapping[int, Any]) -> bytes:
        kept = {numbers[row]: cell for row, cell in cells.items() if row in numbers} if skipped else cells
        return json.dumps([[] if len(kept) == len(rows) else list(kept), list(kept.values())], default=float).encode()

    facts = np.zeros((len(rows), 6), "<u4")
    facts[:, :3] = 1
    if request.first not in request.arrays and rows:
        facts[:, :3] = [file.header for file in files[request.first]]
    is_turned = facts[:, 2].astype(bool)
    facts[:, 2] = 0
    recorded = {name: values[name] for name in RECORDED if name in values}
    for number, row in enumerate(rows if recorded.keys() - {"width", "height"} else ()):
        lost, reshaped, *original = record_facts({name: cells.get(row) for name, cells in recorded.items()})
        lost = 0 if lost == 1 or is_turned[number] else lost
        order = -1 if lost >= FIRST_TRANSPOSING_EXIF else 1
        facts[number] = (*facts[number, :2][::order], lost, reshaped, *original[::order])
    return Part(
        {slot: [file.name for file in column] for slot, column in files.items()},
        {
            slot: [file.header[: None if slot in request.arrays else 2] for file in column]
            for slot, column in files.items()
            if slot != request.first or slot in request.arrays
        },
        np.array([[file.place for file in column] for column in files.values()], PLACE)
        .reshape(len(files), len(rows))
        .T,
        facts,
        {name: packed(cells) for name, cells in values.items()},
        list(skipped.values()),
    )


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
            if words["version"] != INDEX_VERSION:
                return upgrade(words)
            del words["version"]
            return Part(**words)
        except _DAMAGE:
            return None

    return watched(path, load)
