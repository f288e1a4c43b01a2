"""What img2dataset records beside each picture, in its folders and in its shards."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

import numpy as np

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.account import BROKEN_RECORD, MISSING_SHARD, Reason
from loaders.sources.listing import Listing, stem_of
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json
from loaders.storage.headers import read_headers

RECORDED = ("exif", "width", "height", "original_width", "original_height")
_STATS = re.compile(r"(?:.*/)?[0-9]{5,}_stats\.json")
_RECORD = re.compile(r"(?:.*/)?([0-9]{5,})/\1[0-9]+\.json")
# As the exifread package words them.
_ORIENTATIONS = {
    "Mirrored horizontal": 2,
    "Rotated 180": 3,
    "Mirrored vertical": 4,
    "Mirrored horizontal then rotated 90 CCW": 5,
    "Rotated 90 CW": 6,
    "Mirrored horizontal then rotated 90 CW": 7,
    "Rotated 90 CCW": 8,
}
FIRST_TRANSPOSING_EXIF = 5
_RESHAPED = 1.1
_READERS = 8


def is_img2dataset(listing: Listing) -> bool:
    return any(_STATS.fullmatch(path) or _RECORD.fullmatch(path) for path in listing.others("json"))


def add_records(table: SampleTable, listing: Listing) -> None:
    """Gives a folder's table its pictures' lost orientations and original sizes. Each record is read only once."""
    present = set(listing.others("json"))
    paths = {row: path for row, name in enumerate(table.names) if (path := f"{stem_of(name)}.json") in present}
    found = read_headers(table.root, list(paths.values()), "img2dataset sizes", _read_record, _READERS)
    facts = np.zeros((len(table), 4), np.uint32)
    for (row, path), own in zip(paths.items(), found):
        if isinstance(own, DamagedContent):
            table.lose([row], Reason(BROKEN_RECORD, own))  # Its picture may lie sideways.
        else:
            facts[row] = own
            table.account.metadata.add(path)
    turns = table.reader.turns = facts[:, 0] * (facts[:, 0] > 1)
    table.reader.originals = np.where(turns[:, None] >= FIRST_TRANSPOSING_EXIF, facts[:, :1:-1], facts[:, 2:])
    table.account.notes += notes_on(int(np.count_nonzero(turns)), int(facts[:, 1].sum()))
    stats = list(filter(_STATS.fullmatch, sorted(present)))
    table.account.metadata.update(stats)
    counts = {path[: -len("_stats.json")]: _counts(table.locate(path)) for path in stats}
    if failures := sum(failed for _, failed in counts.values()):
        table.account.notes.append(f"{failures:,} downloads failed, according to the stats files")
    absent = {folder: saved for folder, (saved, _) in counts.items() if saved and folder not in listing.counts}
    if not counts.keys().isdisjoint(listing.counts):  # Otherwise the pictures were moved.
        table.account.skip(absent, MISSING_SHARD)
        table.account.weights.update(absent)


def notes_on(turned: int, reshaped: int) -> list[str]:
    counts = {
        "images lost their EXIF orientation when saved, and are turned upright from their records": turned,
        "images were saved in another shape than their originals; img2dataset's default pads with white bars, "
        "which a model will learn (see its resize_mode)": reshaped,
    }
    return [f"{count:,} {note}" for note, count in counts.items() if count]


def has_failed(status: Any) -> bool:
    """Whether a record's "status" says that its picture was never saved."""
    return isinstance(status, str) and status.startswith("fail")


def _read_record(path: str) -> list[int]:
    try:
        return record_facts(read_json(path))
    except DatasetError as error:
        raise DamagedContent(str(error)) from error


def record_facts(record: Any) -> list[int]:
    """Returns the EXIF orientation, 1 if the aspect ratio has changed, and the original's sides or zeros."""
    orientation, reshaped, original = 1, False, [0, 0]
    if not isinstance(record, dict) or not ("exif" in record or "original_width" in record):
        return [1, 0, 0, 0]
    sides = [record.get("original_height"), record.get("original_width")]
    if all(isinstance(side, (int, float)) and 1 <= side < 2**31 for side in sides):
        original = list(map(int, sides))  # type: ignore[arg-type]
    with contextlib.suppress(TypeError, ValueError, KeyError, RecursionError):
        orientation = _ORIENTATIONS[json.loads(record["exif"])["Image Orientation"]]
    with contextlib.suppress(TypeError, KeyError, ArithmeticError):
        change = record["width"] / record["height"] * record["original_height"] / record["original_width"]
        reshaped = max(change, 1 / change) > _RESHAPED
    return [orientation, int(reshaped), *original]


def _counts(path: str) -> tuple[int, int]:
    """Returns how many of a shard's pictures were saved, and how many failed."""
    with contextlib.suppress(TypeError, ValueError, KeyError, OverflowError):
        stats = read_json(path)
        return max(0, int(stats["successes"])), int(stats["count"] - stats["successes"])
    return 0, 0
