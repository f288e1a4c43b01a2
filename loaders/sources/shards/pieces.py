"""Turns each shard's part into its piece of the whole dataset's index. This is where captions are chosen."""

from __future__ import annotations

import posixpath
from collections import Counter
from typing import Iterator, Sequence

import numpy as np

from loaders.sources import account
from loaders.sources.account import Reason, Skipped
from loaders.sources.caption_cells import Texts, caption_column, no_caption_column, texts_of
from loaders.sources.img2dataset import notes_on
from loaders.sources.request import Request
from loaders.sources.shards.parquet_reading import read_column
from loaders.sources.shards.part import (
    EXTENT,
    HEIGHT,
    ORIGINAL_SIZE,
    RESHAPED,
    TURN,
    WIDTH,
    Part,
    cells_at,
    records_at,
)
from loaders.sources.shards.scanning import Scan
from loaders.sources.shards.stored import Piece, Summary
from loaders.sources.shards.tars import tar_captions
from loaders.sources.splits import mentions_a_split
from loaders.sources.table import SLOT_MARK, entry_of
from loaders.storage.shard_file import ShardFile


def pieces_of_parts(scans: Sequence[Scan], request: Request, summary: Summary) -> Iterator[Piece]:
    """Yields each shard's samples that have a caption or need none, and fills in the summary as it goes."""
    slots = _slots(scans, request)
    summary.update(
        Summary(slots=slots, skipped=[], held=[], columns=[], metadata={}, classes={}, spelled={}, names_splits=False)
    )
    header_indices: dict[tuple[int, ...], int] = {}
    turned_count = 0
    reshaped_count = 0
    for scan in scans:
        part = scan.part()
        captions = _captions(part, scan.shard, request)
        unusable = _unusable_rows(captions, request)
        _add_to_summary(summary, scan.shard, part, unusable)

        rows = np.delete(np.arange(len(part)), list(unusable))
        turns = part.geometry[rows, TURN]
        turned_count += int(np.count_nonzero(turns))
        reshaped_count += int(np.count_nonzero(part.geometry[rows, RESHAPED]))
        lost = _lost_records(part, unusable)
        prefix = f"{scan.shard.name}/"
        piece: Piece = {
            "places": _extents(part, rows, slots),
            "row": rows,
            "turn": turns,
            "original": part.geometry[rows, ORIGINAL_SIZE],
            "texts": cells_at(captions.texts, rows),
            "lost_names": [prefix + name for name in lost],
            "lost_records": list(lost.values()),
        }
        for index, slot in enumerate(slots):
            names = cells_at(part.names.get(slot, [""] * len(part)), rows)
            piece[f"names{index}"] = [prefix + name if name else "" for name in names]
            piece[f"header{index}"] = _index_headers(part, slot, header_indices)[rows]
        yield piece
    summary["headers"] = list(header_indices)
    summary["notes"] = notes_on(turned_count, reshaped_count)
    summary["is_turned"] = bool(turned_count)
    summary["dropped"] = 0


def skipped_in_dataset(shard_name: str, skipped: Sequence[Skipped]) -> list[Skipped]:
    """Returns what a shard leaves out, with names that start with the shard's.

    Millions of samples can be left out on purpose, so those come without a name, and are only counted.
    """
    counts = Counter(file for file in skipped if not file.path)
    counted = [Skipped(shard_name, Reason(file.kind, file.detail or f"{count:,}")) for file, count in counts.items()]
    named = [Skipped(f"{shard_name}/{name}", reason) for name, reason in skipped if name]
    return counted + named


def _slots(scans: Sequence[Scan], request: Request) -> list[str]:
    """Returns the dataset's slots. An entry that is a list has as many as its longest list in any shard."""
    present: set[str] = set()
    if request.unaligned:
        for scan in scans:
            present.update(scan.part().names)
    list_lengths = Counter(entry_of(slot) for slot in present if slot != entry_of(slot))
    slots = []
    for entry in (*request.places, *request.patterns):
        slots += [f"{entry}{SLOT_MARK}{index}" for index in range(list_lengths[entry])] or [entry]
    return slots


def _captions(part: Part, shard: ShardFile, request: Request) -> Texts:
    """Returns the captions of a part's samples."""
    if len(part) and request.reads_text:
        if not shard.is_parquet:
            return tar_captions(part, shard.label, request)
        columns = part.columns(shard.label)
        columns.embedded = [f"{name}.path" for name in part.file_columns.values()]
        if column := caption_column(columns, request.text):
            return texts_of(column)
        if not request.keep_uncaptioned:
            raise no_caption_column(columns, request)
    return Texts([""] * len(part), {})


def _unusable_rows(captions: Texts, request: Request) -> dict[int, str]:
    """Returns the reason for each row whose caption is faulty, or is needed and absent."""
    reasons: dict[int, str] = {}
    if not request.keep_uncaptioned and not all(captions.texts):
        reasons = {row: account.NO_CAPTION for row, text in enumerate(captions.texts) if not text}
    for row, fault in captions.faults.items():
        reasons[row] = Reason(account.BROKEN_RECORD, fault.damage)
    return reasons


def _add_to_summary(summary: Summary, shard: ShardFile, part: Part, unusable: dict[int, str]) -> None:
    """Adds what a part says of its shard and its columns."""
    names = part.first_names
    skipped = part.skipped + [Skipped(names[row], reason) for row, reason in unusable.items()]
    skipped_samples = [file for file in skipped if file.path and file.kind in account.OF_SAMPLES]
    summary["skipped"] += skipped_in_dataset(shard.name, skipped)
    summary["held"].append(len(part) - len(unusable) + len(skipped_samples))

    folders = set(map(posixpath.dirname, filter(None, _picture_paths(part, shard))))
    summary["names_splits"] |= any(map(mentions_a_split, folders))
    summary["columns"].append([part.file_columns.get(slot, "") for slot in summary["slots"]])
    summary["metadata"].update(dict.fromkeys(part.metadata, False))
    summary["metadata"].update(dict.fromkeys(part.unread, True))
    summary["spelled"].update(dict.fromkeys(part.spelled))
    summary["classes"] = {**part.classes, **summary["classes"]}  # The first shard's stand.


def _picture_paths(part: Part, shard: ShardFile) -> Sequence[str | None]:
    """Returns the paths that a shard gives its pictures. An earlier release's part of Parquet lacks them."""
    if not part.file_columns:
        return part.first_names
    column = f"{part.file_columns[part.first_slot]}.path"
    return read_column(shard, column) if column in part.unread else part.cells(column)


def _lost_records(part: Part, unusable: dict[int, str]) -> dict[str, str]:
    """Returns the name of each skipped sample, with JSON of its columns."""
    records = dict(part.lost)
    if unusable:
        columns = {name: part.stored_cells(name) for name in part.metadata}
        for row, record in records_at(columns, unusable).items():
            records[part.first_names[row]] = record
    return records


def _extents(part: Part, rows: np.ndarray, slots: list[str]) -> np.ndarray:
    """Returns some rows' extents in each of the dataset's slots, with zeros in those that the part lacks."""
    extents = np.zeros((len(rows), len(slots)), EXTENT)
    part_slots = list(part.names)
    for index, slot in enumerate(slots):
        if slot in part_slots:
            extents[:, index] = part.extents[rows, part_slots.index(slot)]
    return extents


def _index_headers(part: Part, slot: str, indices: dict[tuple[int, ...], int]) -> np.ndarray:
    """Returns the index of each row's header in a slot. A header that `indices` lacks is added there."""

    def index_of(header: Sequence[int]) -> int:
        return indices.setdefault(tuple(header), len(indices))

    if slot == part.first_slot and slot not in part.headers:
        # With both sides in one number, NumPy finds the few distinct sizes quickly.
        packed_sizes = part.geometry[:, HEIGHT].astype(np.int64) << 32 | part.geometry[:, WIDTH]
        distinct, index_in_distinct = np.unique(packed_sizes, return_inverse=True)
        return np.array([index_of(divmod(size, 1 << 32)) for size in distinct.tolist()], int)[index_in_distinct]
    headers = part.headers.get(slot, [()] * len(part))
    return np.array(list(map(index_of, headers)), int)
