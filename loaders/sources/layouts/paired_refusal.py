"""Says why a folder has no pairs of a picture and a caption, and what would load it."""

from __future__ import annotations

import posixpath
from collections import Counter
from typing import Any, Mapping

from loaders.errors import DatasetError, NoCaptions
from loaders.sources import account
from loaders.sources.account import summarize
from loaders.sources.caption_cells import text_choices, text_fields
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.listing import Listing, folder_of
from loaders.sources.select.beside import Beside
from loaders.sources.table import SampleTable

_WORTH_NAMING = (account.ARCHIVE, account.VIDEO, account.NOT_COUNTED, account.AMBIGUOUS_CAPTION, *account.LOST)


def no_pairs(table: SampleTable, listing: Listing, may_be_kohya: bool) -> DatasetError:
    """Returns the error for a table of which no row is usable."""
    unused = [*table.unusable.values(), *listing.unused("", [table.names])]
    kinds = Counter(file.kind for file in unused)
    notable = [file for file in unused if file.kind in _WORTH_NAMING]
    unused_captions = kinds[account.UNUSED_CAPTION]

    contents = f"{len(listing.pictures)} images and {unused_captions} captions"
    causes = list(table.account.notes)
    if notable:
        contents += f", and {summarize(notable)}"
        if notable[0].detail:
            causes.append(f"{notable[0].path}: {notable[0].reason}")
    if listing.others("mds"):
        causes.append("the .mds files are MosaicML's shards, which cannot be read; convert them to tars or Parquet")
    problem = (
        f"no image-caption pairs in {listing.root}: found {contents}. "
        "An image such as cat.jpg needs a caption file named cat.txt"
    )
    message = ". Also, ".join([problem, *causes])

    if not kinds[account.NO_CAPTION]:
        return DatasetError(message)
    error = NoCaptions(message, *_ways_to_caption(table, listing, may_be_kohya))
    error.may_have_some = unused_captions >= max(len(listing.pictures), account.MOST_STRAY_TEXTS) / 2
    return error


def _ways_to_caption(table: SampleTable, listing: Listing, may_be_kohya: bool) -> list[Mapping[str, Any]]:
    """Returns the choices of `Source` arguments that would give the pictures captions."""
    places = text_fields(Beside(table).records)
    # Each sample may have a folder of its own, with a file such as prompt.txt.
    text_names = Counter(
        posixpath.basename(path) for path in listing.others("txt") if folder_of(path) in listing.counts
    )
    if len(table) > 1:
        places += [f"{{folder}}/{name}" for name, count in text_names.items() if count > len(table) / 2]
    choices = text_choices(places)
    if may_be_kohya:
        choices.append({"layout": "kohya"})
    choices.append({"caption": "{stem}"})
    if "" not in listing.counts:
        choices.append({"caption": "{folder}"})
    return [*choices, NO_CAPTIONS]
