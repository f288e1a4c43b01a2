"""Takes the best of a folder's readings, or stops if that would be a guess."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from loaders.errors import DamagedContent, DatasetError, NoCaptions, Unclear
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


def best_table(readings: Sequence[Reading], listing: Listing, request: Request, has_archives: bool) -> SampleTable:
    """Returns the best reading's table. It stops if that one will not do, or if another has as good a claim."""
    readings = [reading for reading in readings if reading.table is not None or reading.refusal]
    ranks = _ranks(readings, request)
    if not max(ranks).counts:
        choices = [{"path": path} for path in other_coco_files(listing)]
        raise _all_refusals(readings, [*choices, {"layout": "shards"}] if has_archives else choices)
    peers = [reading for reading, rank in zip(readings, ranks) if rank == max(ranks)]
    best = max(peers, key=lambda reading: (reading.is_declared, _covered(reading) if peers[1:] else 0))
    if best.refusal:
        raise best.refusal
    assert best.table is not None
    for other, rank in zip(readings, ranks):
        if other is best or other.refusal or rank.named_columns < max(ranks).named_columns:
            continue
        if _covers_others(other, best, listing, request) or (rank == max(ranks) and _contradicts(other, best, request)):
            raise Unclear(
                f"{listing.root} can be read in two ways, which give other samples or captions: "
                f"{name_of(best)} and {name_of(other)}",
                _narrowest_choice(best, listing),
                _narrowest_choice(other, listing),
            )
    return best.table


def _narrowest_choice(reading: Reading, listing: Listing) -> Mapping[str, Any]:
    """Caption files that cover too little of a folder to be loaded from there may fill one of its subfolders."""
    tops = {path.partition("/")[0] for path in _pictures(reading)}
    if reading.sureness == Sureness.FEW_FILES and len(tops) == 1 and tops <= listing.folders:
        return {"path": f"{listing.root}/{tops.pop()}"}
    return reading.choice


def name_of(reading: Reading) -> str:
    return str(reading.choice.get("path") or f"the {reading.choice['layout']} layout")


class _Rank(NamedTuple):
    """How good a reading is. Earlier fields weigh more."""

    counts: bool  # It loads, or its captions are so sure that its refusal must not be passed over.
    named_columns: int
    sureness: Sureness


def _ranks(readings: Sequence[Reading], request: Request) -> list[_Rank]:
    without_table = [each.sureness for each in readings if each.table and not each.table.columns]
    ranks = []
    for reading in readings:
        sureness = reading.sureness
        if reading.is_declared and not sureness:  # The dataset's own metadata, with no usual column of captions.
            if reading.table:
                sureness = max(without_table, default=Sureness.NONE)  # It takes those readings' caption files.
            elif not isinstance(reading.refusal, NoCaptions):
                sureness = Sureness.USUAL  # It is broken, which the user must hear of.
        counts = reading.refusal is None or sureness > Sureness.NAMES
        named = named_columns(reading, request) if len(readings) > 1 else 0
        ranks.append(_Rank(counts, named, sureness))
    return ranks


def named_columns(reading: Reading, request: Request) -> int:
    """Counts the columns that the user asks for, and that this reading has. One that tells the splits counts too."""
    if reading.table is None:
        return 0
    lookup = Lookup(reading.table)
    has_splits = bool(lookup.own and not request.held_out and lookup.own.name_of("split"))
    has_text = request.text is not None and reading.table.has_captions
    return has_splits + sum(
        bool(lookup.stored(name)) or (has_text and name == request.text) for name in request.columns
    )


def _covered(reading: Reading) -> int:
    """Counts the pictures that a reading gives captions."""
    return len(_pictures(reading))


def _pictures(reading: Reading) -> set[str]:
    return set(reading.table.names.take(reading.table.usable())) if reading.table else set()


def _covers_others(other: Reading, best: Reading, listing: Listing, request: Request) -> bool:
    """Whether taking the best reading would drop many pictures that another one gives captions."""
    keeps_any_picture = request.keep_uncaptioned and not (other.table and other.table.columns)
    if other.sureness in _MAY_BE_STRAY or keeps_any_picture or (best.is_declared and listing.held_out):
        return False
    held_out = held_out_folders(listing.counts)
    taken, theirs = ({name for name in _pictures(each) if folder_of(name) not in held_out} for each in (best, other))
    dropped = len(theirs - taken)
    if taken <= theirs:  # The best may well be a choice among them.
        return dropped > len(taken)
    return 2 * dropped > len(taken)


def _contradicts(peer: Reading, best: Reading, request: Request) -> bool:
    """Whether a reading covers as many pictures as the best one but captions them otherwise, or covers others."""
    tables: Any = best.table, peer.table
    rows = [dict(zip(table.names.take(table.usable()), table.usable().tolist())) for table in tables]
    shared = sorted(rows[0].keys() & rows[1].keys())
    if not shared:
        return bool(rows[1] and tables[0].columns and tables[1].columns and peer.sureness)
    if not request.reads_text or len(rows[1]) < len(rows[0]):
        return False
    tried = shared[:: 1 + len(shared) // _CAPTIONS_COMPARED]
    return any(_differ(*(_captions(table, own[name]) for table, own in zip(tables, rows))) for name in tried)


def _captions(table: SampleTable, row: int) -> list[str]:
    try:
        return [" ".join(caption.split()) for caption in captions_of(table, row, Captions(missing="empty"))]
    except DamagedContent:
        return []


def _differ(one: list[str], other: list[str]) -> bool:
    """Whether two readings' captions of a picture differ in more than their number or their line breaks."""
    return not ({*one} <= {*other} or {*other} <= {*one} or " ".join(one) == " ".join(other))


def _all_refusals(readings: Sequence[Reading], other_choices: list[Any]) -> DatasetError:
    """Joins what each layout lacks, and all that would load the folder, into one error."""
    refusals: Any = [reading.refusal for reading in readings]
    message = ". Also, ".join(refusal.args[0] for refusal in refusals)
    choices = [*other_choices, *(choice for refusal in refusals for choice in getattr(refusal, "choices", ()))]
    lacking = [refusal for refusal in refusals if isinstance(refusal, NoCaptions)]
    if not lacking:
        return Unclear(message, *choices)
    error = NoCaptions(message, *choices)
    error.may_have_some = any(refusal.may_have_some for refusal in lacking)
    return error
