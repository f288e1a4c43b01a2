"""img2dataset's `files` output: numbered folders of images, captions and JSON records."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from typing import Any, Callable, Sequence

import numpy as np

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.index import Index
from loaders.sources.layouts.sidecar import open_sidecar
from loaders.sources.listing import Listing
from loaders.sources.pairing import without_extension
from loaders.sources.request import Request
from loaders.sources.tables.json_text import read_json
from loaders.storage.headers import read_headers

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
TURNED_NOTE = "images lost their EXIF orientation when saved, and are turned upright from their records"
RESHAPED_NOTE = (
    "images were saved in another shape than their originals; img2dataset's default pads with white bars, "
    "which a model will learn (see its resize_mode)"
)
FIRST_TRANSPOSING_EXIF = 5
_RESHAPED = 1.1
_READERS = 8


def is_img2dataset(listing: Listing, request: Request) -> bool:
    return bool(listing.samples) and any(_STATS.fullmatch(path) or _RECORD.fullmatch(path) for path in listing.others)


def open_img2dataset(listing: Listing, request: Request) -> Index:
    index, present = open_sidecar(listing, request), set(listing.others)
    records = {row: path for row, key in enumerate(index.keys) if (path := f"{without_extension(key)}.json") in present}
    reader: Callable[[str], Sequence[int]] = _read_record
    facts = dict(
        zip(records, read_headers(listing.root, list(records.values()), "img2dataset sizes", reader, _READERS))
    )
    readable = {row: fact for row, fact in facts.items() if not isinstance(fact, DamagedContent)}
    orientations = {row: orientation for row, (orientation, *_) in readable.items() if orientation > 1}
    reshaped = sum(flag for _, flag, *_ in readable.values())
    originals = np.zeros((len(index), 2), np.uint32)
    for row, (orientation, _, *size) in readable.items():
        originals[row] = size[::-1] if orientation >= FIRST_TRANSPOSING_EXIF else size
    stats = sorted(filter(_STATS.fullmatch, listing.others))
    counted = {
        TURNED_NOTE: len(orientations),
        RESHAPED_NOTE: reshaped,
        "JSON records are unreadable, so their images may lie sideways": len(facts) - len(readable),
        "downloads failed, according to the stats files": sum(_failures(f"{listing.root}/{path}") for path in stats),
    }
    metadata = {*stats, *index.metadata, *(records[row] for row in readable)}
    return dataclasses.replace(
        index,
        skipped=tuple(file for file in index.skipped if file.path not in metadata),
        notes=(*index.notes, *(f"{count:,} {remark}" for remark, count in counted.items() if count)),
        metadata=tuple(sorted(metadata)),
        orientations=orientations,
        originals=originals if originals.any() else None,
        lines="all",  # a web page's one caption may hold line breaks
    )


def _read_record(path: str) -> list[int]:
    return record_facts(_read_object(path))


def record_facts(record: Any) -> list[int]:
    """The EXIF orientation, 1 if the aspect ratio was changed, and the original's height and width or else zeros."""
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


def _failures(path: str) -> int:
    with contextlib.suppress(DamagedContent, TypeError, ValueError, KeyError, OverflowError):
        stats = _read_object(path)
        return int(stats["count"] - stats["successes"])
    return 0


def _read_object(path: str) -> Any:
    try:
        return read_json(path)
    except DatasetError as error:
        raise DamagedContent(str(error)) from error
