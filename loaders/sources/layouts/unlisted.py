"""The steps that all layouts share whose samples are a folder's pictures, with no table that lists them."""

from __future__ import annotations

import numpy as np

from loaders.sources import account
from loaders.sources.listing import Listing, masks_among
from loaders.sources.pairing import Files
from loaders.sources.request import Request
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable


def picture_table(listing: Listing, names: list[str], entry: str = "image") -> SampleTable:
    """Returns a table with a row for each of these pictures, and nothing else yet."""
    table = SampleTable(Reader(listing.root), {entry: Strings(names)})
    table.account.listing = listing
    return table


def drop_masks(table: SampleTable, request: Request) -> None:
    """Leaves out the pictures that are named as another's mask and have no caption, unless a pattern asks for them."""
    uncaptioned = table.names.take(np.flatnonzero(table.caption_files.are_blank()))
    masks = masks_among(uncaptioned, table.names)
    if not masks:
        return
    if request.keep_uncaptioned or table.repeats is not None:
        for entry, pattern in request.patterns.items():
            asked_for = Files(masks).matching(pattern, list(table.names), request.extensions(entry))
            masks.difference_update(*asked_for)
    rows = [row for row, name in enumerate(table.names) if name in masks]
    table.lose(rows, account.TRAINER_FILE)


def compacted(table: SampleTable) -> SampleTable:
    """Returns a table of the usable rows alone, and moves the others to its account.

    With no table to list them, pictures that are no samples get no rows.
    """
    if not table.unusable:
        return table
    table.account.skipped += table.unusable.values()
    faulty = [file.path for file in table.unusable.values() if file.kind in account.OF_SAMPLES]
    if faulty and table.account.listing:
        table.account.unnumbered = picture_table(table.account.listing, faulty)
    return table.take(table.usable())
