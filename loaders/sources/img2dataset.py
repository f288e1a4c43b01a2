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

RECORDED = ("exif", "width", "height", "original_width", "original_height")  # what `record_facts` reads
_STATS = re.compile(r"((?:.*/)?[0-9]{5,})_stats\.json")  # The group is the folder that it is about.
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
FIRST_TRANSPOSING_EXIF = 5  # From this orientation on, height and width change places.
_MOST_ASPECT_CHANGE = 1.1  # Beyond this factor, a picture was saved in another shape.
_READERS = 8


def is_img2dataset(listing: Listing) -> bool:
    """Whether a folder holds JSON files that are named as img2dataset names its own."""
    return any(_STATS.fullmatch(path) or _RECORD.fullmatch(path) for path in listing.others("json"))


def add_records(table: SampleTable, listing: Listing) -> None:
    """Gives a folder's table what img2dataset has recorded about its pictures, and about its downloads."""
    json_files = set(listing.others("json"))
    _add_orientations_and_sizes(table, json_files)
    _add_stats(table, listing, json_files)


def _add_orientations_and_sizes(table: SampleTable, json_files: set[str]) -> None:
    """Gives a table its pictures' lost orientations and original sizes. What a record holds is remembered."""
    paths = {row: path for row, name in enumerate(table.names) if (path := f"{stem_of(name)}.json") in json_files}
    results = read_headers(table.root, list(paths.values()), "img2dataset sizes", _read_record, _READERS)
    facts = np.zeros((len(table), 4), np.uint32)  # as `record_facts` gives them
    for (row, path), result in zip(paths.items(), results):
        if isinstance(result, DamagedContent):
            table.lose([row], Reason(BROKEN_RECORD, result))  # Its picture may lie sideways.
        else:
            facts[row] = result
            table.account.metadata.add(path)

    orientations = facts[:, 0]
    are_reshaped = facts[:, 1]
    sizes = facts[:, 2:]
    exif_values = np.where(orientations > 1, orientations, 0)
    table.reader.exif_values = exif_values
    table.reader.originals = np.where(exif_values[:, None] >= FIRST_TRANSPOSING_EXIF, sizes[:, ::-1], sizes)
    table.account.notes += notes_on(int(np.count_nonzero(exif_values)), int(are_reshaped.sum()))


def _add_stats(table: SampleTable, listing: Listing, json_files: set[str]) -> None:
    """Notes the downloads that failed, and counts the pictures of each folder that has gone missing as lost."""
    saved_by_folder = {}
    failures = 0
    for stats in filter(None, map(_STATS.fullmatch, sorted(json_files))):
        path, folder = stats.group(0, 1)
        table.account.metadata.add(path)
        saved, failed = _read_stats(table.locate(path))
        saved_by_folder[folder] = saved
        failures += failed
    if failures:
        table.account.notes.append(f"{failures:,} downloads failed, according to the stats files")

    were_moved = saved_by_folder.keys().isdisjoint(listing.counts)
    if not were_moved:
        absent = {folder: saved for folder, saved in saved_by_folder.items() if saved and folder not in listing.counts}
        table.account.skip(absent, MISSING_SHARD)
        table.account.weights.update(absent)


def notes_on(turned: int, reshaped: int) -> list[str]:
    """Returns the notes on how many pictures are turned upright, and how many were saved in another shape."""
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
    """Returns the EXIF orientation, 1 if the aspect ratio has changed, and the original's height and width or zeros."""
    if not isinstance(record, dict) or not ("exif" in record or "original_width" in record):
        return [1, 0, 0, 0]
    orientation = 1
    with contextlib.suppress(TypeError, ValueError, KeyError, RecursionError):
        orientation = _ORIENTATIONS[json.loads(record["exif"])["Image Orientation"]]
    is_reshaped = False
    with contextlib.suppress(TypeError, KeyError, ArithmeticError):
        change = record["width"] / record["height"] * record["original_height"] / record["original_width"]
        is_reshaped = max(change, 1 / change) > _MOST_ASPECT_CHANGE
    sides: list[Any] = [record.get("original_height"), record.get("original_width")]
    if not all(isinstance(side, (int, float)) and 1 <= side < 2**31 for side in sides):
        sides = [0, 0]
    return [orientation, int(is_reshaped), *map(int, sides)]


def _read_stats(path: str) -> tuple[int, int]:
    """Returns how many of a shard's pictures were saved, and how many failed."""
    with contextlib.suppress(TypeError, ValueError, KeyError, OverflowError):
        stats = read_json(path)
        return max(0, int(stats["successes"])), int(stats["count"] - stats["successes"])
    return 0, 0
