"""The layouts with no table, whose files belong together by name: sidecar, img2dataset, kohya and everydream."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from loaders.errors import Unclear
from loaders.sources import account, img2dataset
from loaders.sources.account import Caution, Reason, Skipped
from loaders.sources.caption_cells import USUAL_TEXT_COLUMNS, Texts, first_texts, give_captions, usual_names
from loaders.sources.layouts import everydream, kohya
from loaders.sources.layouts.caption_files import CaptionFiles, find_caption_files, hold_boxes
from loaders.sources.layouts.naming import Naming, apply_naming, caption_by_names, control_files
from loaders.sources.layouts.paired_refusal import no_pairs
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.layouts.unlisted import compacted, drop_masks, picture_table
from loaders.sources.listing import Listing, bare_name, folder_of, may_be_derived
from loaders.sources.request import Request
from loaders.sources.select.beside import Beside
from loaders.sources.select.identity import hashes_of, repeated
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable

PAIRED_LAYOUTS = ("sidecar", "img2dataset", "kohya", "everydream")
_MOST_DERIVED = 20  # pictures for each sample
_MAY_HOLD_SAMPLES = re.compile(r"(?i)(?:^|/)(?:sample|original)[^/]*/")


class _JsonCaptions(NamedTuple):
    """The captions in the JSON files beside the pictures."""

    texts: list[str]  # each row's, or ""
    unsure: int = 0  # how many there are, if they come from a field such as "title"


def read_paired(listing: Listing, request: Request, layout: str | None) -> Reading:
    """Pairs a folder's pictures with their captions. Without a `layout`, it tells which of these four it is."""
    table = picture_table(listing, sorted(listing.pictures), request.first)
    table.encoding = request.encoding
    reads_text = request.reads_text and request.text is None  # Otherwise `select` makes the captions.

    files = _caption_files(table, listing, reads_text)
    table.caption_files = Strings(files.paths)
    texts, unsure = _json_captions(table, listing) if reads_text else _JsonCaptions([""] * len(table))
    captioned = sum(map(any, zip(files.paths, texts)))

    doubt = None if layout else kohya.doubt(listing, captioned, len(files.from_afar))
    if doubt:
        table.account.notes.append(doubt)
    table.layout = layout or _detect_layout(listing, request, captioned, doubts_kohya=bool(doubt))

    naming = _naming(table, listing, is_asked_for=layout is not None)
    if naming:
        apply_naming(table, naming, files)
        if reads_text:
            caption_by_names(table, naming, texts)
    elif reads_text:
        _account_for_distant_files(table, files)
    drop_masks(table, request)
    if reads_text:
        give_captions(table, Texts(texts, {}), request.keep_uncaptioned)
    _set_aside_derived(table)

    refusal = None
    if table.count:
        sureness = _sureness(len(table), captioned, unsure, has_names=naming is not None)
    else:
        sureness = Sureness.BARE_PICTURES
        refusal = no_pairs(table, listing, may_be_kohya=bool(doubt))
    if naming and naming.objection:
        refusal = naming.objection
    return Reading(_finished(table, listing), sureness, {"layout": table.layout}, refusal)


def _caption_files(table: SampleTable, listing: Listing, reads_text: bool) -> CaptionFiles:
    """Returns the pictures' caption files. If it is unclear which they are, it stops only if it `reads_text`."""
    try:
        files = find_caption_files(table, listing)
    except Unclear:
        if reads_text:
            raise
    else:
        if not hold_boxes(listing, files.paths):
            return files
        table.account.notes.append("the .txt files hold boxes for object detection, not captions")
    return CaptionFiles([""] * len(table))


def _json_captions(table: SampleTable, listing: Listing) -> _JsonCaptions:
    """Reads the JSON files of the pictures that have no caption file, and loses the rows whose file is broken."""
    texts = [""] * len(table)
    rows = np.flatnonzero(table.caption_files.are_blank())
    if not len(rows):
        return _JsonCaptions(texts)
    subset = picture_table(listing, table.names.take(rows))
    subset.encoding = table.encoding
    beside = Beside(subset)
    in_json = first_texts(beside.records, usual_names(beside.records))
    damages = {index: fault.damage for index, fault in in_json.faults.items()}
    for index, cause in {**beside.unreadable, **damages}.items():
        table.lose([rows[index]], Reason(account.BROKEN_RECORD, cause))
    for row, text in zip(rows.tolist(), in_json.texts):
        texts[row] = text

    count = sum(map(bool, texts))
    if count:
        table.account.metadata.update(subset.account.metadata)
        table.account.notes.append(f"{count:,} captions come from JSON files")
    has_usual_field = beside.records.named(USUAL_TEXT_COLUMNS)
    return _JsonCaptions(texts, unsure=0 if has_usual_field else count)


def _detect_layout(listing: Listing, request: Request, captioned: int, doubts_kohya: bool) -> str:
    """Returns which of the paired layouts a folder is in. `captioned` counts its pictures that have a caption."""
    if img2dataset.is_img2dataset(listing):
        return "img2dataset"
    if kohya.has_counted_folders(listing) and not doubts_kohya:
        return "kohya"
    wants_captions = not (request.keep_uncaptioned or request.text)
    lacks_captions = wants_captions and captioned < listing.count_of_samples() / 2
    if control_files(listing) or (lacks_captions and everydream.are_named_by_phrases(listing)):
        return "everydream"
    return "sidecar"


def _naming(table: SampleTable, listing: Listing, is_asked_for: bool) -> Naming | None:
    """Returns what the names of folders and files say in a table's layout, or None if they say nothing there."""
    if table.layout == "kohya":
        return kohya.naming(listing, table.account)
    if table.layout == "everydream":
        return everydream.naming(listing, table.account, is_asked_for)
    return None


def _sureness(pictures: int, captioned: int, unsure: int, has_names: bool) -> Sureness:
    """Judges a reading by how many of its pictures are `captioned`, and how many of those captions are `unsure`."""
    if captioned - unsure >= pictures / 2:
        return Sureness.USUAL
    if has_names:
        return Sureness.NAMES
    if captioned >= pictures / 2:
        return Sureness.STRAY_COLUMN
    return Sureness.FEW_FILES if captioned else Sureness.BARE_PICTURES


def _account_for_distant_files(table: SampleTable, files: CaptionFiles) -> None:
    """Notes the caption files that lie in other folders, and loses the rows for which several such files fit."""
    table.lose(files.ambiguous, account.AMBIGUOUS_CAPTION)
    if files.from_afar:
        row = files.from_afar[0]
        example = f"{files.paths[row]!r} for {table.names[row]!r}"
        table.account.notes.append(f"{len(files.from_afar):,} captions come from other folders, such as {example}")


def _set_aside_derived(table: SampleTable) -> None:
    """Marks the pictures in a folder such as masks/ as no samples, if none of them has a caption while others have."""
    uncaptioned = {row: file.path for row, file in table.unusable.items() if file.kind in account.UNCAPTIONED}
    uncaptioned_folders = set(map(folder_of, uncaptioned.values()))
    folders = set(filter(may_be_derived, uncaptioned_folders))
    if not folders:
        return
    samples = table.usable_names()
    folders.difference_update(map(folder_of, samples))
    derived = {row: path for row, path in uncaptioned.items() if folder_of(path) in folders}
    # Folders of these names may also hold the dataset itself, so they must not outnumber the captioned part.
    names = set(map(bare_name, samples))
    doubtful = [path for path in derived.values() if _MAY_HOLD_SAMPLES.search(path) and bare_name(path) not in names]
    if len(derived) <= _MOST_DERIVED * len(samples) and len(doubtful) <= len(samples):
        for row, path in derived.items():
            table.unusable[row] = Skipped(path, account.OTHER_MEMBERS)


def _finished(table: SampleTable, listing: Listing) -> SampleTable:
    """Returns the table of the usable rows, with what its layout adds to those."""
    table = compacted(table)
    if table.has_captions:
        _note_shared_captions(table)
    if table.layout == "img2dataset":
        table.lines = "all"  # A web page's caption may hold line breaks.
        img2dataset.add_records(table, listing)
    elif table.layout == "kohya":
        kohya.mark_regularisation(table)
    return table


def _note_shared_captions(table: SampleTable) -> None:
    """Adds a caution if one caption file serves several pictures, as a.txt does a.jpg and a.png."""
    # Hashes show quickly, and in little memory, that no file is shared.
    if not len(repeated(hashes_of(filter(None, table.caption_files)))):
        return
    shared = [path for path, count in Counter(filter(None, table.caption_files)).items() if count > 1]
    names = [name for name, path in zip(table.names, table.caption_files) if path == shared[0]]
    advice = f"if those differ, give each its own, as in {names[0] + '.txt'!r}"
    note = f"{len(shared):,} caption files serve several images, such as {shared[0]!r} for {names}; {advice}"
    table.account.notes.append(Caution(note))
