"""What one pass over a shard finds, and the file that keeps it."""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from typing import Any, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.errors import DamagedContent
from loaders.parallel.threads import watched
from loaders.sources.index import Skipped
from loaders.sources.layouts.img2dataset import record_facts
from loaders.sources.layouts.request import Request
from loaders.sources.reasons import UNREADABLE_HEADER
from loaders.storage.files import MAX_IMAGE_BYTES

INDEX_VERSION = 1
# In a tar, `offset` is in bytes. In Parquet, it is the row within row group `group`.
PLACE = np.dtype([("group", "<i4"), ("length", "<u4"), ("offset", "<i8"), ("checksum", "<u8")])
_LONGEST_VALUE = 100
_FIRST_TRANSPOSING_EXIF = 5


class Picture(NamedTuple):
    """One image's place, and its header or what is wrong with that."""

    name: str
    place: tuple[int, int, int, int]
    header: tuple[int, int, bool] | str


def inspect_picture(request: Request, name: str, group: int, offset: int, data: bytes) -> Picture:
    place = group, min(len(data), MAX_IMAGE_BYTES), offset, xxhash.xxh3_64_intdigest(data)
    assert request.measure is not None
    try:
        return Picture(name, place, request.measure(data))
    except DamagedContent as damage:
        return Picture(name, place, str(damage))


@dataclasses.dataclass
class Part:
    """Columns with an item for each sample. Names are relative to the shard."""

    ids: list[str] = dataclasses.field(default_factory=list)  # what the dataset itself calls the sample
    names: list[list[str]] = dataclasses.field(default_factory=list)  # of each of its pictures
    texts: list[list[str]] = dataclasses.field(default_factory=list)
    metadata: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    entries: list[str] = dataclasses.field(default_factory=list)  # the pictures' names in a batch
    columns: list[str] = dataclasses.field(default_factory=list)  # and in a Parquet file
    places: Any = dataclasses.field(default_factory=list)  # PLACE, (samples, pictures)
    facts: Any = dataclasses.field(default_factory=list)  # upright height and width, lost orientation, reshaped

    def add(self, sample_id: str, pictures: Sequence[Picture], texts: list[str], record: dict[str, Any]) -> None:
        for picture in pictures:
            if isinstance(picture.header, str):
                self.skipped.append(Skipped(picture.name, f"{UNREADABLE_HEADER}: {picture.header}"))
                return
        assert not isinstance(pictures[0].header, str)
        height, width, is_turned = pictures[0].header
        lost, reshaped = record_facts(record) if "exif" in record or "original_width" in record else (1, 0)
        lost = lost if lost > 1 and not is_turned else 0
        transposed = lost >= _FIRST_TRANSPOSING_EXIF
        for column, value in record.items():
            if isinstance(value, (int, float)) or (isinstance(value, str) and len(value) <= _LONGEST_VALUE):
                cells = self.metadata.setdefault(column, [])
                cells += [None] * (len(self.ids) - len(cells))
                cells.append(value)
        self.ids.append(sample_id)
        self.names.append([picture.name for picture in pictures])
        self.texts.append(texts)
        self.places.append([picture.place for picture in pictures])
        self.facts.append((width, height, lost, reshaped) if transposed else (height, width, lost, reshaped))

    def to_bytes(self) -> bytes:
        """An .npz file, whose checksums show any damage."""
        words = {name: value for name, value in vars(self).items() if name not in ("places", "facts")}
        out = io.BytesIO()
        np.savez(
            out,
            words=np.frombuffer(json.dumps({"version": INDEX_VERSION, **words}).encode(), np.uint8),
            places=np.array(self.places, PLACE).reshape(len(self.ids), len(self.entries)),
            facts=np.array(self.facts, "<u4").reshape(-1, 4),
        )
        return out.getvalue()


def load_part(path: str) -> Part | None:
    """None if it is missing or damaged."""
    return watched(path, _load, path)


def _load(path: str) -> Part | None:
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            words = json.loads(stored["words"].tobytes())
            del words["version"]  # it is in the file's name too
            return Part(**words, places=stored["places"], facts=stored["facts"])
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return None
