"""What kohya's and EveryDream's layouts share: names give the repeats, and the captions that no file gives."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from typing import Callable, Mapping, NamedTuple

import numpy as np

from loaders.errors import DamagedContent, DatasetError, Unclear
from loaders.sources import account
from loaders.sources.account import Reason
from loaders.sources.layouts.caption_files import CaptionFiles
from loaders.sources.listing import CAPTION_EXTENSIONS, Listing, folder_of, stem_of
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.storage.text import decode_text

MULTIPLY = "multiply.txt"
_CONTROLS = (MULTIPLY, "cond_dropout.txt", "flip_p.txt", "loss_scale.txt", "batch_id.txt", "shuffle_tags.txt")
_NOT_COUNTED = -1  # stands for the repeats of a picture in a folder that has none


class Naming(NamedTuple):
    """What such a layout says of a folder of pictures."""

    repeats: Mapping[str, float]  # by folder. The pictures in any other are not used.
    caption: Callable[[str], str]  # from the path of a picture that has no caption file
    lines: str  # what its tool does with a caption file of several lines
    objection: DatasetError | None = None  # why it would not give what the folder's owner means


def apply_naming(table: SampleTable, naming: Naming, files: CaptionFiles) -> None:
    """Gives each picture its repeats, and leaves out those that have none."""
    table.lines = naming.lines
    # These tools look only beside a picture. So files elsewhere count only if there are no others.
    if 0 < len(files.from_afar) < sum(map(bool, files.paths)):
        distant_rows = set(files.from_afar)
        table.caption_files = Strings("" if row in distant_rows else path for row, path in enumerate(files.paths))
    table.repeats = np.array([naming.repeats.get(folder_of(name), _NOT_COUNTED) for name in table.names], np.float64)
    table.lose(np.flatnonzero(table.repeats == 0), account.NO_REPEATS)
    table.lose(np.flatnonzero(table.repeats == _NOT_COUNTED), account.NOT_COUNTED)


def caption_by_names(table: SampleTable, naming: Naming, texts: list[str]) -> None:
    """Fills in `texts` for the usable rows that have neither a text nor a caption file."""
    without_file = np.flatnonzero(table.is_usable() & table.caption_files.are_blank())
    rows = [row for row in without_file.tolist() if not texts[row]]
    if not rows:
        return
    if len(rows) == table.count and table.account.listing:
        _refuse_unmatched_captions(table, table.account.listing)
    for row, name in zip(rows, table.names.take(np.array(rows))):
        encoding = None if name.isprintable() else table.encoding  # Bytes that are not UTF-8 are not printable.
        try:
            texts[row] = decode_text(os.fsencode(naming.caption(name)), encoding).strip()
        except DamagedContent as damage:
            table.lose([row], Reason(account.BROKEN_RECORD, f"its name {damage}"))
    example = f"{texts[rows[0]]!r} for {table.names[rows[0]]!r}"
    table.account.notes.append(f"{len(rows):,} captions come from names, such as {example}")


def _refuse_unmatched_captions(table: SampleTable, listing: Listing) -> None:
    """Stops if caption files lie among the pictures, but fit none.

    Licences and lists lie there too. So they are taken for captions only if they are many, or are numbered alike.
    """
    folders = set(map(folder_of, table.names))
    stems = set(map(stem_of, [*table.names, *control_files(listing)]))
    orphans = [
        path
        for path in listing.others(*CAPTION_EXTENSIONS)
        if folder_of(path) in folders and stem_of(path) not in stems
    ]
    captions = len(orphans)
    if captions <= account.MOST_STRAY_TEXTS:
        forms = Counter(re.sub("[0-9]+", "0", posixpath.basename(path)) for path in orphans)
        captions = max(forms.values(), default=0)
    if captions > 1 and captions > table.count / 2:
        raise Unclear(
            f"{table.root} has {len(orphans):,} caption files, such as {min(orphans)!r}, but none is named after an "
            f"image, such as {table.names[0]!r}. Rename them, or give all images one caption",
            {"caption": "a photo"},
        )


def control_files(listing: Listing) -> list[str]:
    """Returns EveryDream's control files. Beside multiply.png, multiply.txt is a caption instead."""
    # The test of the ending spares most files the slower one.
    paths = {path for path in listing.others("txt") if path.endswith(_CONTROLS) and os.path.basename(path) in _CONTROLS}
    return sorted(paths - listing.sidecars_among(paths))
