"""What one pass over a shard finds, and the file that keeps it."""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from typing import Any, Mapping, NamedTuple

import numpy as np
import xxhash

from loaders.errors import DamagedContent
from loaders.extras import is_installed_since
from loaders.parallel.threads import watched
from loaders.sources.index import SLOT_MARK, Skipped
from loaders.sources.layouts.img2dataset import FIRST_TRANSPOSING_EXIF, record_facts
from loaders.sources.reasons import UNREADABLE_HEADER
from loaders.sources.request import Request
from loaders.storage.files import MAX_IMAGE_BYTES

INDEX_VERSION = 2
# In a tar, `offset` is in bytes. In Parquet, it is the row within row group `group`.
PLACE = np.dtype([("group", "<i4"), ("length", "<u4"), ("offset", "<i8"), ("checksum", "<u8")])
_FACTS = 6


class File(NamedTuple):
    """One picture's or array's place, and its header or what is wrong with that."""

    name: str
    place: tuple[int, int, int, int]
    header: tuple[int, ...] | str


_NO_FILE = File("", (0, 0, 0, 0), ())


def inspect_file(request: Request, entry: str, name: str, group: int, offset: int, data: bytes) -> File:
    place = group, min(len(data), MAX_IMAGE_BYTES), offset, xxhash.xxh3_64_intdigest(data)
    assert request.measure and request.measure_array
    try:
        is_array = entry.partition(SLOT_MARK)[0] in request.arrays
        return File(name, place, tuple(request.measure_array(data, entry) if is_array else request.measure(data)))
    except DamagedContent as damage:
        return File(name, place, str(damage))


@dataclasses.dataclass
class Part:
    """Columns with an item for each sample. Names are relative to the shard."""

    ids: list[str] = dataclasses.field(default_factory=list)  # what the dataset itself calls the sample
    names: list[list[str]] = dataclasses.field(default_factory=list)  # of its file in each slot, or ""
    texts: list[list[str]] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    entries: list[str] = dataclasses.field(default_factory=list)  # the files' slots, as in `Index.files`
    columns: list[str] = dataclasses.field(default_factory=list)  # and their names in a Parquet file
    headers: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # by slot, apart from the first picture's
    classes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    spelled: list[str] = dataclasses.field(default_factory=list)  # metadata that is a text file's content
    unread: list[str] = dataclasses.field(default_factory=list)  # Parquet's bulky columns, which stay in the shard
    legacy: list[str] = dataclasses.field(default_factory=list)  # the captions that are not Unicode
    places: Any = None  # PLACE, (samples, slots)
    facts: Any = None  # upright height and width, lost orientation, reshaped, and the original's height and width
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # column -> JSON of its rows and values

    def cells(self, column: str) -> list[Any]:
        rows, values = json.loads(self.metadata[column]) if column in self.metadata else ((), ())
        if len(rows) == len(self.ids):
            return list(values)
        return list(map(dict(zip(rows, values)).get, range(len(self.ids))))


class PartMaker:
    def __init__(self, request: Request) -> None:
        self.part, self._request = Part(), request
        self.slots: set[str] = set()
        self._files: list[Mapping[str, File]] = []
        self._facts: list[tuple[int, ...]] = []
        self._metadata: dict[str, tuple[list[int], list[Any]]] = {}  # Most fields may be one sample's alone.

    def add(self, sample_id: str, files: Mapping[str, File], texts: list[str], record: Mapping[str, Any]) -> None:
        """`files` are by slot."""
        for file in files.values():
            if isinstance(file.header, str):
                self.part.skipped.append(Skipped(file.name, f"{UNREADABLE_HEADER}: {file.header}"))
                return
        for column, value in record.items():
            if value is not None:
                rows, values = self._metadata.setdefault(column, ([], []))
                rows.append(len(self._files))
                values.append(value)
        first, header = next((slot, file.header) for slot, file in files.items())
        height, width, is_turned = (1, 1, True) if first in self._request.arrays else map(int, header)
        lost, reshaped, *original = record_facts(record)
        lost = lost if lost > 1 and not is_turned else 0
        order = -1 if lost >= FIRST_TRANSPOSING_EXIF else 1
        self._facts.append((*(height, width)[::order], lost, reshaped, *original[::order]))
        self.part.ids.append(sample_id)
        self.part.texts.append(texts)
        self._files.append(files)
        self.slots.update(files)

    def to_bytes(self) -> bytes:
        """An .npz file, whose checksums show any damage."""
        part, request = self.part, self._request
        part.entries = ordered_slots(request, self.slots)
        rows = [[files.get(slot, _NO_FILE) for slot in part.entries] for files in self._files]
        part.names = [[file.name for file in files] for files in rows]
        for place, slot in enumerate(part.entries):
            if place or slot in request.arrays:
                length = None if slot in request.arrays else 2
                part.headers[slot] = [files[place].header[:length] for files in rows]
        # A column is parsed only when it is asked for.
        columns = {name: json.dumps(cells, default=float).encode() for name, cells in self._metadata.items()}
        words = {name: value for name, value in vars(part).items() if name not in ("places", "facts", "metadata")}
        words.update(version=INDEX_VERSION, metadata={name: len(data) for name, data in columns.items()})
        out = io.BytesIO()
        np.savez(
            out,
            words=np.frombuffer(json.dumps(words).encode(), np.uint8),
            metadata=np.frombuffer(b"".join(columns.values()), np.uint8),
            places=np.array([[file.place for file in files] for files in rows], PLACE).reshape(
                len(rows), len(part.entries)
            ),
            facts=np.array(self._facts, "<u4").reshape(-1, _FACTS),
        )
        return out.getvalue()


def ordered_slots(request: Request, met: Any) -> list[str]:
    """Every entry's slots, in the request's order. One that held a list anywhere has a slot for each place in it."""
    slots = []
    for entry in (*request.places, *request.patterns):
        count = sum(slot.startswith(entry + SLOT_MARK) for slot in met) if entry in request.unaligned else 0
        slots += [f"{entry}{SLOT_MARK}{number}" for number in range(count)] or [entry]
    return slots


def part_digest(data: bytes) -> tuple[int, ...]:
    """It leaves out the times that the archive holds."""
    return tuple(member.CRC for member in zipfile.ZipFile(io.BytesIO(data)).infolist())


def load_part(path: str) -> Part | None:
    """None if it is missing or damaged, or was made without a decoder that is here now."""
    part = watched(path, _load, path)
    return None if part is None or any(is_installed_since(reason) for _, reason in part.skipped) else part


def _load(path: str) -> Part | None:
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            words, facts = json.loads(stored["words"].tobytes()), stored["facts"]
            if words.pop("version") == 1:  # It kept every column whole, and no original sizes.
                columns = words["metadata"].items()
                words["metadata"] = {name: json.dumps([list(range(len(cells))), cells]) for name, cells in columns}
                facts = np.pad(facts, ((0, 0), (0, _FACTS - facts.shape[1])))
            else:
                data = io.BytesIO(stored["metadata"].tobytes())
                words["metadata"] = {name: data.read(length) for name, length in words["metadata"].items()}
            return Part(**words, places=stored["places"], facts=facts)
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return None
