"""The layouts with no table, whose files belong together by name: sidecar, img2dataset, kohya and everydream."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from typing import Any

import numpy as np

from loaders.errors import DamagedContent, DatasetError, NoCaptions, Unclear
from loaders.sources import account, img2dataset
from loaders.sources.account import Caution, Reason, Skipped, summarize
from loaders.sources.caption_cells import (
    USUAL_TEXT_COLUMNS,
    Texts,
    first_texts,
    give_captions,
    text_choices,
    text_fields,
    usual_names,
)
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.columns import Columns
from loaders.sources.layouts import named
from loaders.sources.layouts.caption_files import CaptionFiles, find_caption_files, hold_boxes
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import (
    CAPTION_EXTENSIONS,
    Listing,
    bare_name,
    folder_of,
    masks_among,
    may_be_derived,
    stem_of,
)
from loaders.sources.pairing import Files
from loaders.sources.request import Request
from loaders.sources.select.beside import Beside
from loaders.sources.select.identity import hashes_of, repeated
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable
from loaders.storage.files import decode_text

PAIRED_LAYOUTS = ("sidecar", "img2dataset", "kohya", "everydream")
IS_REG = "is_reg"
_MOST_DERIVED = 20  # pictures for each sample
_MAY_HOLD_SAMPLES = re.compile(r"(?i)(?:^|/)(?:sample|original)[^/]*/")
_WORTH_NAMING = (account.ARCHIVE, account.VIDEO, account.NOT_COUNTED, account.AMBIGUOUS_CAPTION, *account.LOST)
_REGULARISATION = re.compile(r"(?i)(?:^|/)reg(?:ulari[sz]ation)?(?:[-_ ]?(?:images?|imgs?|data))?/")


def picture_table(listing: Listing, names: list[str], entry: str) -> SampleTable:
    """Returns a row for each of these pictures, with nothing else yet."""
    table = SampleTable(Reader(listing.root), {entry: Strings(names)})
    table.account.listing = listing
    return table


def read_paired(listing: Listing, request: Request, layout: str | None) -> Reading:
    """Pairs a folder's pictures with their captions. Without a `layout`, it tells which of these four it is."""
    table = picture_table(listing, sorted(listing.pictures), request.first)
    table.encoding = request.encoding
    notes = table.account.notes
    reads_text = request.reads_text and request.text is None  # Otherwise `select` makes the captions.
    try:
        found = find_caption_files(table, listing)
    except Unclear:
        if reads_text:
            raise
        found = CaptionFiles([""] * len(table))
    if hold_boxes(listing.root, found.paths):
        notes.append("the .txt files hold boxes for object detection, not captions")
        found = CaptionFiles([""] * len(table))
    texts, of_rarer_fields = _from_json(table, found.paths) if reads_text else ([""] * len(table), 0)
    captioned = sum(map(any, zip(found.paths, texts)))

    doubt = "" if layout else named.doubt_about_kohya(listing, captioned, len(found.from_afar))
    notes += filter(None, [doubt])
    table.layout = layout or _layout_of(listing, request, doubt is None, captioned)
    table.lines = "all" if table.layout == "img2dataset" else "random"  # A web page's caption may hold line breaks.
    table.caption_files = Strings(found.paths)
    objection = None
    if table.layout == "kohya":
        texts = _with_names(table, named.kohya(listing, table.account), found, texts, request)
    elif table.layout == "everydream":
        naming = named.everydream(listing, table.account, bool(layout))
        texts = _with_names(table, naming, found, texts, request)
        objection = naming.objection
    elif reads_text:
        table.lose(found.ambiguous, account.AMBIGUOUS_CAPTION)
        if found.from_afar:
            row = found.from_afar[0]
            example = f"{found.paths[row]!r} for {table.names[row]!r}"
            notes.append(f"{len(found.from_afar):,} captions come from other folders, such as {example}")
    drop_masks(table, request)
    if reads_text:
        give_captions(table, Texts(texts, {}), request.keep_uncaptioned)
    _set_aside_derived(table)
    refusal = None if table.count else _refusal(table, listing, doubt)

    table = compacted(table)
    _note_shared_captions(table)
    if table.layout == "img2dataset":
        img2dataset.add_records(table, listing)
    elif table.layout == "kohya":
        _mark_regularisation(table)
    sureness = Sureness.FEW_FILES if captioned else Sureness.BARE_PICTURES
    if 2 * (captioned - of_rarer_fields) >= len(listing.pictures) > 0:
        sureness = Sureness.USUAL
    elif table.repeats is not None:
        sureness = Sureness.NAMES
    elif 2 * captioned >= len(listing.pictures) > 0:
        sureness = Sureness.STRAY_COLUMN
    return Reading(
        table, Sureness.BARE_PICTURES if refusal else sureness, {"layout": table.layout}, objection or refusal
    )


def _layout_of(listing: Listing, request: Request, is_kohya: bool, captioned: int) -> str:
    if img2dataset.is_img2dataset(listing):
        return "img2dataset"
    if is_kohya:
        return "kohya"
    needs_names = 2 * captioned < listing.count_of_samples() and not (request.keep_uncaptioned or request.text)
    if named.controls_of(listing) or (needs_names and named.are_named_by_phrases(listing)):
        return "everydream"
    return "sidecar"


def _from_json(table: SampleTable, caption_files: list[str]) -> tuple[list[str], int]:
    """Returns the captions in the JSON files beside the pictures that have no caption file.

    It also returns how many those are, if they come from a field such as "title", and otherwise 0.
    """
    texts = [""] * len(table)
    lacking = [row for row, path in enumerate(caption_files) if not path]
    if not lacking:
        return texts, 0
    some = picture_table(table.account.listing, table.names.take(np.array(lacking)), "")
    some.encoding = table.encoding
    beside = Beside(some)
    found = first_texts(beside.records, usual_names(beside.records))
    for place, cause in {**beside.unreadable, **{row: fault.damage for row, fault in found.faults.items()}}.items():
        table.lose([lacking[place]], Reason(account.BROKEN_RECORD, cause))
    for row, text in zip(lacking, found.texts):
        texts[row] = text
    if count := sum(map(bool, texts)):
        table.account.metadata.update(some.account.metadata)
        table.account.notes.append(f"{count:,} captions come from JSON files")
    return texts, 0 if beside.records.named(USUAL_TEXT_COLUMNS) else count


def _set_aside_derived(table: SampleTable) -> None:
    """Pictures in a folder such as masks/ are no samples if none of them has a caption, while others have."""
    lacking = {row: file.path for row, file in table.unusable.items() if file.kind in account.UNCAPTIONED}
    folders = set(filter(may_be_derived, set(map(folder_of, lacking.values()))))
    if not folders:
        return
    folders.difference_update(map(folder_of, table.names.take(table.usable())))
    derived = {row: path for row, path in lacking.items() if folder_of(path) in folders}
    # Folders of these names may also hold the dataset itself, so they must not outnumber the captioned part.
    names = set(map(bare_name, table.names.take(table.usable())))
    doubtful = [path for path in derived.values() if _MAY_HOLD_SAMPLES.search(path) and bare_name(path) not in names]
    if len(derived) <= _MOST_DERIVED * table.count and len(doubtful) <= table.count:
        table.unusable.update((row, Skipped(path, account.OTHER_MEMBERS)) for row, path in derived.items())


def _with_names(
    table: SampleTable, naming: named.Naming, found: CaptionFiles, texts: list[str], request: Request
) -> list[str]:
    """Applies what names say: each picture's repeats, and a caption for one that has no other."""
    names = list(table.names)
    paths = list(found.paths)
    if len(found.from_afar) < sum(map(bool, paths)):  # These tools look only beside a picture.
        for row in found.from_afar:
            paths[row] = ""
    table.caption_files = Strings(paths)
    table.lines = naming.lines
    table.repeats = np.array([naming.repeats.get(folder_of(name), -1) for name in names], np.float64)
    table.lose(np.flatnonzero(table.repeats == 0), account.NO_REPEATS)
    table.lose(np.flatnonzero(table.repeats < 0), account.NOT_COUNTED)
    unnamed = [row for row in table.usable().tolist() if not (paths[row] or texts[row])]
    if request.reads_text and request.text is None and unnamed:
        _refuse_if_passed_over(table, len(unnamed))
        for row in unnamed:
            encoding = None if names[row].isprintable() else table.encoding  # A name's odd bytes are not printable.
            try:
                texts[row] = decode_text(os.fsencode(naming.caption(names[row])), encoding).strip()
            except DamagedContent as damage:
                table.lose([row], Reason(account.BROKEN_RECORD, f"its name {damage}"))
        table.account.notes.append(
            f"{len(unnamed):,} captions come from names, such as {texts[unnamed[0]]!r} for {names[unnamed[0]]!r}"
        )
    return texts


def _refuse_if_passed_over(table: SampleTable, unnamed: int) -> None:
    """Refuses caption files that lie among the pictures but fit none. A licence or a list is named as such."""
    folders = set(map(folder_of, table.names))
    stems = set(map(stem_of, [*table.names, *named.controls_of(table.account.listing)]))
    orphans = [
        path
        for path in table.account.listing.others(*CAPTION_EXTENSIONS)
        if folder_of(path) in folders and stem_of(path) not in stems
    ]
    forms = Counter(re.sub("[0-9]+", "0", path.rpartition("/")[2]) for path in orphans)
    alike = len(orphans) if len(orphans) > account.MOST_STRAY_TEXTS else max(forms.values(), default=0)
    if unnamed == table.count and alike > 1 and 2 * alike > unnamed:
        raise Unclear(
            f"{table.root} has {len(orphans):,} caption files, such as {min(orphans)!r}, but none is named after an "
            f"image, such as {table.names[0]!r}. Rename them, or give all images one caption",
            {"caption": "a photo"},
        )


def drop_masks(table: SampleTable, request: Request) -> None:
    """Leaves out the pictures that are named as another's mask and have no caption, unless a pattern asks for them."""
    uncaptioned = table.names.take(np.flatnonzero(table.caption_files.are_blank()))
    if not (masks := masks_among(uncaptioned, table.names)):
        return
    if request.keep_uncaptioned or table.repeats is not None:
        for entry, pattern in request.patterns.items():
            masks = masks.difference(*Files(masks).matching(pattern, list(table.names), request.extensions(entry)))
    table.lose((row for row, name in enumerate(table.names) if name in masks), account.TRAINER_FILE)


def compacted(table: SampleTable) -> SampleTable:
    """Returns the usable rows alone. With no table to list them, pictures that are no samples have no numbers."""
    table.account.skipped += table.unusable.values()
    faulty = [file.path for file in table.unusable.values() if file.kind in account.OF_SAMPLES]
    if faulty:
        table.account.unnumbered = picture_table(table.account.listing, faulty, "image")
    return table.take(table.usable()) if table.unusable else table


def _note_shared_captions(table: SampleTable) -> None:
    if table.has_captions and len(repeated(hashes_of(filter(None, table.caption_files)))):
        shared = [path for path, count in Counter(filter(None, table.caption_files)).items() if count > 1]
        names = [name for name, path in zip(table.names, table.caption_files) if path == shared[0]]
        advice = f"if those differ, give each its own, as in {names[0] + '.txt'!r}"
        note = f"{len(shared):,} caption files serve several images, such as {shared[0]!r} for {names}; {advice}"
        table.account.notes.append(Caution(note))


def _mark_regularisation(table: SampleTable) -> None:
    """The pictures under reg/ keep their folders' own repeats. kohya would repeat them to match the others."""
    is_reg = [bool(_REGULARISATION.search(name)) for name in table.names]
    if any(is_reg) and not all(is_reg):
        table.regularising = frozenset(np.flatnonzero(is_reg).tolist())
        table.columns = Columns.of_cells(table.root, {IS_REG: is_reg}, table.names.__getitem__)
        table.account.notes.append(
            f'{sum(is_reg):,} regularisation pictures never get a trigger, and columns=["is_reg"] marks them. '
            "To have as many of them as of the others, give a dataset TOML"
        )


def _refusal(table: SampleTable, listing: Listing, doubt: str | None) -> DatasetError:
    """Returns the error for a folder in which nothing pairs, with what was found and what would load it."""
    unused = [*table.unusable.values(), *listing.unused("", [table.names])]
    kinds = Counter(file.kind for file in unused)
    notable = [file for file in unused if file.kind in _WORTH_NAMING]
    causes = [*table.account.notes, *(f"{file.path}: {file.reason}" for file in notable[:1] if file.detail)]
    if listing.others("mds"):
        causes.append("the .mds files are MosaicML's shards, which cannot be read; convert them to tars or Parquet")
    found = f"{len(listing.pictures)} images and {kinds[account.UNUSED_CAPTION]} captions"
    if notable:
        found += f", and {summarize(notable)}"
    problem = f"no image-caption pairs in {listing.root}: found {found}"
    message = ". Also, ".join([f"{problem}. An image such as cat.jpg needs a caption file named cat.txt", *causes])
    if not kinds[account.NO_CAPTION]:
        return DatasetError(message)

    choices: list[dict[str, Any]] = text_choices(text_fields(Beside(table).records))
    names = Counter(posixpath.basename(path) for path in listing.others("txt") if folder_of(path) in listing.counts)
    choices += [{"text": f"{{folder}}/{name}"} for name, count in names.items() if 2 * count > len(table) > 1]
    if doubt:
        choices.append({"layout": "kohya"})
    choices.append({"caption": "{stem}"})
    if "" not in listing.counts:
        choices.append({"caption": "{folder}"})
    error = NoCaptions(message, *choices, NO_CAPTIONS)
    error.may_have_some = 2 * kinds[account.UNUSED_CAPTION] >= max(len(listing.pictures), account.MOST_STRAY_TEXTS)
    return error
