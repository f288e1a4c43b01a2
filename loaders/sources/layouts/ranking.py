"""Takes the best of a folder's readings, or stops if that would be a guess."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from loaders.errors import DamagedContent, NoCaptions, Unclear
from loaders.sources.caption_reading import captions_of
from loaders.sources.captions import Captions
from loaders.sources.layouts.coco import other_coco_files
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, folder_of
from loaders.sources.request import Request
from loaders.sources.select.lookup import Lookup
from loaders.sources.splits import held_out_folders
from loaders.sources.table import SampleTable

_CAPTIONS_COMPARED = 20
_MAY_BE_STRAY = (Sureness.NONE, Sureness.BARE_PICTURES, Sureness.STRAY_TABLE, Sureness.STRAY_COLUMN)


class _Rank(NamedTuple):
    """How good a reading is. Earlier fields weigh more."""

    is_candidate: bool  # It loads, or its captions are so sure that its refusal must not be passed over.
    named_columns: int
    sureness: Sureness


def best_table(readings: Sequence[Reading], listing: Listing, request: Request, has_archives: bool) -> SampleTable:
    """Returns the best reading's table. It stops if that one will not do, or if another has as good a claim."""
    readings = [reading for reading in readings if reading.table is not None or reading.refusal]
    ranks = [_rank(reading, readings, request) for reading in readings]
    best_rank = max(ranks)
    if not best_rank.is_candidate:
        raise _joint_refusal(readings, listing, has_archives)

    peers = [reading for reading, rank in zip(readings, ranks) if rank == best_rank]
    best = peers[0]
    if len(peers) > 1:
        best = max(peers, key=lambda reading: (reading.is_declared, len(_pictures(reading))))
    if best.refusal:
        raise best.refusal
    assert best.table is not None

    for other, rank in zip(readings, ranks):
        if other is best or other.refusal or rank.named_columns < best_rank.named_columns:
            continue
        if _covers_more(other, best, listing, request) or (rank == best_rank and _contradicts(other, best, request)):
            raise Unclear(
                f"{listing.root} can be read in two ways, which give other samples or captions: "
                f"{best.name} and {other.name}",
                _narrowest_choice(best, listing),
                _narrowest_choice(other, listing),
            )
    return best.table


def _rank(reading: Reading, readings: Sequence[Reading], request: Request) -> _Rank:
    """Returns the rank of one of a folder's `readings`."""
    sureness = reading.sureness
    if reading.is_declared and sureness == Sureness.NONE:  # The dataset's own metadata has no usual caption column.
        if reading.table:
            # It takes the same caption files as the readings that have no columns, so it is as sure as they are.
            of_caption_files = [other.sureness for other in readings if other.table and not other.table.columns]
            sureness = max(of_caption_files, default=Sureness.NONE)
        elif not isinstance(reading.refusal, NoCaptions):
            sureness = Sureness.USUAL  # It is broken, which the user must hear of.
    is_candidate = reading.refusal is None or sureness > Sureness.NAMES
    named_columns = count_named_columns(reading, request) if len(readings) > 1 else 0
    return _Rank(is_candidate, named_columns, sureness)


def count_named_columns(reading: Reading, request: Request) -> int:
    """Counts the columns that the user asks for, and that this reading has. One that tells the splits counts too."""
    table = reading.table
    if table is None:
        return 0
    lookup = Lookup(table)
    text = request.text if table.has_captions else None
    count = sum(1 for name in request.columns if lookup.stored(name) or name == text)
    if table.columns and not request.held_out and table.columns.name_of("split"):
        count += 1
    return count


def _pictures(reading: Reading) -> set[str]:
    """Returns the pictures of a reading's usable samples."""
    table = reading.table
    return set(table.usable_names()) if table else set()


def _rows_by_picture(table: SampleTable) -> dict[str, int]:
    rows = table.usable()
    return dict(zip(table.names.take(rows), rows.tolist()))


def _narrowest_choice(reading: Reading, listing: Listing) -> Mapping[str, Any]:
    """Returns the arguments of `Source` that load a reading.

    Caption files that cover too little of a folder to be loaded from there may fill one of its subfolders.
    """
    tops = {path.partition("/")[0] for path in _pictures(reading)}
    if reading.sureness == Sureness.FEW_FILES and len(tops) == 1 and tops <= listing.folders:
        return {"path": listing.locate(tops.pop())}
    return reading.choice


def _covers_more(other: Reading, best: Reading, listing: Listing, request: Request) -> bool:
    """Whether taking the best reading would drop many pictures to which another one gives captions."""
    keeps_any_picture = request.keep_uncaptioned and not (other.table and other.table.columns)
    best_holds_some_out = best.is_declared and listing.held_out
    if other.sureness in _MAY_BE_STRAY or keeps_any_picture or best_holds_some_out:
        return False
    held_out = held_out_folders(listing.counts)

    def training_pictures(reading: Reading) -> set[str]:
        return {path for path in _pictures(reading) if folder_of(path) not in held_out}

    taken = training_pictures(best)
    offered = training_pictures(other)
    dropped = len(offered - taken)
    if taken <= offered:  # The best may well be a choice among them.
        return dropped > len(taken)
    return dropped > len(taken) / 2


def _contradicts(peer: Reading, best: Reading, request: Request) -> bool:
    """Whether a reading has as many pictures as the best one but captions them otherwise, or has only others."""
    assert best.table is not None and peer.table is not None
    best_rows = _rows_by_picture(best.table)
    peer_rows = _rows_by_picture(peer.table)
    shared = sorted(best_rows.keys() & peer_rows.keys())
    if not shared:
        both_are_tables = best.table.columns and peer.table.columns
        return bool(peer_rows and both_are_tables and peer.sureness > Sureness.NONE)
    if not request.reads_text or len(peer_rows) < len(best_rows):
        return False
    step = 1 + len(shared) // _CAPTIONS_COMPARED
    return any(
        _differ(_captions(best.table, best_rows[path]), _captions(peer.table, peer_rows[path]))
        for path in shared[::step]
    )


def _captions(table: SampleTable, row: int) -> list[str]:
    """Returns a row's captions with single spaces between their words, or none if they are damaged."""
    try:
        return [" ".join(caption.split()) for caption in captions_of(table, row, Captions(missing="empty"))]
    except DamagedContent:
        return []


def _differ(one: list[str], other: list[str]) -> bool:
    """Whether two readings' captions of a picture differ in more than their number or their line breaks."""
    one_includes_other = set(one) <= set(other) or set(other) <= set(one)
    return not one_includes_other and " ".join(one) != " ".join(other)


def _joint_refusal(readings: Sequence[Reading], listing: Listing, has_archives: bool) -> Unclear:
    """Returns one error that says what each layout lacks, and offers all that would load the folder."""
    choices: list[Mapping[str, Any]] = [{"path": path} for path in other_coco_files(listing)]
    if has_archives:
        choices.append({"layout": "shards"})
    refusals = [reading.refusal for reading in readings if reading.refusal]
    for refusal in refusals:
        if isinstance(refusal, Unclear):
            choices += refusal.choices
    message = ". Also, ".join(refusal.args[0] for refusal in refusals)

    lacking_captions = [refusal for refusal in refusals if isinstance(refusal, NoCaptions)]
    if not lacking_captions:
        return Unclear(message, *choices)
    error = NoCaptions(message, *choices)
    error.may_have_some = any(refusal.may_have_some for refusal in lacking_captions)
    return error
