"""Each shard's piece of the dataset's index: from its part, or from a larger index that is filtered."""

from __future__ import annotations

import posixpath
from collections import Counter
from typing import Any, Iterator, Sequence

import numpy as np

from loaders.sources import account
from loaders.sources.account import Reason, Skipped
from loaders.sources.caption_cells import Texts, caption_column, no_caption_column, texts_of
from loaders.sources.img2dataset import notes_on
from loaders.sources.request import Request
from loaders.sources.shards.parquet import read_column
from loaders.sources.shards.part import PLACE, Part, at, records_at
from loaders.sources.shards.scanning import Scan
from loaders.sources.shards.stored import Stored, StoredStrings
from loaders.sources.shards.tars import tar_captions
from loaders.sources.splits import mentions_a_split
from loaders.sources.table import SLOT_MARK, entry_of


def pieces_of_parts(scans: Sequence[Scan], request: Request, facts: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each shard's captioned samples, and fills in the `facts` about the whole dataset."""
    met = {slot for scan in scans if request.unaligned for slot in scan.part().names}
    slots = []
    for entry in (*request.places, *request.patterns):  # One shard's lists may be longer than another's.
        count = sum(slot != entry and entry_of(slot) == entry for slot in met)
        slots += [f"{entry}{SLOT_MARK}{number}" for number in range(count)] or [entry]
    facts.update(slots=slots, skipped=[], held=[], columns=[], metadata={}, classes={}, spelled={}, names_splits=False)
    headers: dict[tuple[int, ...], int] = {}
    totals = np.zeros(2, np.int64)
    for scan in scans:
        part, shard = scan.part(), scan.shard.name
        found = _captions(part, scan, request)
        firsts = part.names[part.first_slot]
        lost: dict[int, str] = {row: Reason(account.BROKEN_RECORD, fault.damage) for row, fault in found.faults.items()}
        if not (request.keep_uncaptioned or all(found.texts)):
            lost = {**{row: account.NO_CAPTION for row, text in enumerate(found.texts) if not text}, **lost}
        skipped = [*part.skipped, *(Skipped(firsts[row], reason) for row, reason in lost.items())]
        rows = np.delete(np.arange(len(part)), list(lost))
        folders = set(map(posixpath.dirname, filter(None, _picture_paths(part, scan))))
        facts["names_splits"] |= any(map(mentions_a_split, folders))
        facts["skipped"] += _listed(shard, skipped)
        facts["held"].append(len(rows) + sum(bool(file.path) and file.kind in account.OF_SAMPLES for file in skipped))
        facts["columns"].append([part.file_columns.get(slot, "") for slot in slots])
        facts["metadata"].update(
            dict.fromkeys([*part.metadata, *part.unread], False), **dict.fromkeys(part.unread, True)
        )
        facts["spelled"].update(dict.fromkeys(part.spelled))
        facts["classes"] = {**part.classes, **facts["classes"]}
        totals += np.count_nonzero(part.facts[rows, 2:4], axis=0)

        piece: dict[str, Any] = {"places": np.zeros((len(rows), len(slots)), PLACE), "row": rows}
        piece.update(turn=part.facts[rows, 2], original=part.facts[rows, 4:], texts=at(found.texts, rows))
        values = {name: part.stored_cells(name) for name in part.metadata} if lost else {}
        records = {**part.lost, **{firsts[row]: record for row, record in records_at(values, lost).items()}}
        piece.update(lost_names=[f"{shard}/{name}" for name in records], lost_records=list(records.values()))
        for number, slot in enumerate(slots):
            names = part.names.get(slot, [""] * len(part))
            distinct, own = _distinct_headers(part, slot)
            numbers = np.array([headers.setdefault(header, len(headers)) for header in distinct], int)
            piece[f"names{number}"] = [name and f"{shard}/{name}" for name in at(names, rows)]
            piece[f"header{number}"] = numbers[own[rows]]
            if slot in part.names:
                piece["places"][:, number] = part.places[rows, list(part.names).index(slot)]
        yield piece
    facts.update(headers=list(headers), notes=notes_on(*totals.tolist()), is_turned=bool(totals[0]), dropped=0)


def _picture_paths(part: Part, scan: Scan) -> list[Any]:
    """Returns the paths that a shard gives its pictures. An earlier release's part of Parquet lacks them."""
    if not part.file_columns:
        return part.names[part.first_slot]
    column = f"{part.file_columns[part.first_slot]}.path"
    return read_column(scan.shard, column) if column in part.unread else part.cells(column)


def _distinct_headers(part: Part, slot: str) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """Returns a slot's different headers, and each row's number among them."""
    if slot == part.first_slot and slot not in part.headers:
        sizes, numbers = np.unique(part.facts[:, 0].astype(np.int64) << 32 | part.facts[:, 1], return_inverse=True)
        return [divmod(size, 1 << 32) for size in sizes.tolist()], numbers
    distinct: dict[tuple[int, ...], int] = {}
    own = [distinct.setdefault(tuple(header), len(distinct)) for header in part.headers.get(slot, [()] * len(part))]
    return list(distinct), np.array(own, int)


def _captions(part: Part, scan: Scan, request: Request) -> Texts:
    if len(part) and not scan.shard.is_parquet and request.reads_text:
        return tar_captions(part, scan.shard.label, request)
    if len(part) and request.reads_text:
        columns = part.columns(scan.shard.label)
        columns.embedded = [f"{name}.path" for name in part.file_columns.values()]
        if column := caption_column(columns, request.text):
            return texts_of(column)
        if not request.keep_uncaptioned:
            raise no_caption_column(columns, request)
    return Texts([""] * len(part), {})


def _listed(shard: str, skipped: Sequence[Skipped]) -> list[Skipped]:
    """Names what a shard leaves out. Millions of samples can be left out on purpose, so those are only counted."""
    counts = Counter(file for file in skipped if not file.path)
    counted = [Skipped(shard, Reason(file.kind, file.detail or f"{count:,}")) for file, count in counts.items()]
    return counted + [Skipped(f"{shard}/{name}", reason) for name, reason in skipped if name]


def pieces_of_rows(
    whole: Stored,
    shards: Sequence[str],
    passes: np.ndarray,
    texts: Sequence[str] | None,
    needs_text: bool,
    facts: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    """Yields each shard's rows that pass, with other `texts` if there are any, and adds the rest to the `facts`."""
    edges = whole.array("shard").searchsorted(np.arange(len(shards) + 1)).tolist()
    stored = {name: StoredStrings(whole, name) for name in whole.maps if f"{name}.starts" in whole.maps}
    lost = {name: list(stored.pop(name)) for name in ("lost_names", "lost_records")}
    arrays = [
        name for name in whole.maps if name.rstrip("0123456789") in ("places", "row", "turn", "original", "header")
    ]
    for shard, start, stop in zip(shards, edges, edges[1:]):
        rows = start + np.flatnonzero(passes[start:stop])
        skipped = [Skipped("", account.FILTERED)] * (stop - start - len(rows))
        facts["dropped"] += len(skipped)
        own = stored["texts"].take(rows) if texts is None else [texts[row] for row in rows.tolist()]
        has_text = np.array([bool(text) or not needs_text for text in own], bool)
        uncaptioned = stored["names0"].take(rows[~has_text])
        skipped += [Skipped(name[len(shard) + 1 :], account.NO_CAPTION) for name in uncaptioned]
        facts["skipped"] += _listed(shard, skipped)
        piece: dict[str, Any] = {name: column.take(rows[has_text]) for name, column in stored.items()}
        piece.update({name: whole.array(name).reshape(len(passes), -1)[rows[has_text]] for name in arrays})
        yield {**piece, **lost, "texts": at(own, np.flatnonzero(has_text))}
        lost = {}  # They all go with the first piece.
