"""Makes the sample table of one subset of a kohya dataset TOML, by the rules of sd-scripts."""

from __future__ import annotations

import math
import random
from typing import Any

from loaders.sources.account import Caution
from loaders.sources.caption_cells import Texts, give_captions
from loaders.sources.columns import USUAL_FILE_COLUMNS, Columns
from loaders.sources.layouts.caption_files import CAPTION_ENDINGS
from loaders.sources.layouts.manifest import manifest_table
from loaders.sources.layouts.unlisted import compacted, drop_masks, picture_table
from loaders.sources.listing import CAPTION_EXTENSIONS, Listing, existing_folder, stem_of
from loaders.sources.pairing import Files, filled_in
from loaders.sources.prose import lines_of
from loaders.sources.request import Request
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import read_table

_FACE_NUMBERS = 4  # Its face detector adds them to a picture's name, as in a_0016_0016_0008_0008.png.


def folder_subset(folder: str, caption_extension: str, class_tokens: str) -> SampleTable:
    """Reads an `image_dir`, but not its subfolders. The other two are kohya's settings, or "" if they are not set."""
    listing = Listing(existing_folder(folder), recursive=False)
    names = sorted(listing.pictures)
    table = picture_table(listing, names)
    endings = CAPTION_ENDINGS
    if caption_extension:
        endings = [caption_extension if "." in caption_extension else f".{caption_extension}"]
    files = Files.of(listing)
    of_whole_pictures = files.first([_without_face_numbers(stem_of(name)) for name in names], endings)
    paths = filled_in(files.beside(names, endings), of_whole_pictures)
    table.caption_files = Strings(paths)
    drop_masks(table, Request())
    texts = ["" if path else class_tokens.strip() for path in paths]
    give_captions(table, Texts(texts, {}), keep_uncaptioned=True)
    table = compacted(table)

    if uncaptioned := list(table.caption_files).count(""):
        note = f"{uncaptioned:,} images have no {caption_extension or 'caption'} file, and "
        if class_tokens:
            note += f"are captioned {class_tokens!r}"
        else:
            note = Caution(f"{note}get no caption, since there are no class_tokens")
        unused = set(listing.others(*CAPTION_EXTENSIONS)).difference(paths)
        if caption_extension and any(Files(unused).beside(names, CAPTION_ENDINGS)):
            note = Caution(f"{note}; caption_extension passes over {len(unused):,} files, such as {min(unused)!r}")
        table.account.notes.append(note)
    return table


def _without_face_numbers(stem: str) -> str:
    parts = stem.split("_")
    return "_".join(parts[:-_FACE_NUMBERS]) or stem


def metadata_subset(path: str, folder: str | None, separator: str, encoding: str | None) -> SampleTable:
    """Reads a `metadata_file`. A sample's tags follow each line of its caption."""
    columns = read_table(path, USUAL_FILE_COLUMNS, encoding)
    captions = []
    for caption_cell, tags_cell in zip(_cells(columns, "caption"), _cells(columns, "tags")):
        tags = separator.join(_lines(tags_cell, joins_prose=False))
        lines = _lines(caption_cell, joins_prose=True) or [""]
        captions.append([separator.join(filter(None, (line, tags))) for line in lines])
    columns.put(columns.name_of("caption") or "caption", captions)
    root = existing_folder(folder) if folder else None
    return manifest_table(columns, Request(text="caption", root=root, keep_uncaptioned=True))


def _cells(columns: Columns, name: str) -> list[Any]:
    """Returns a column's cells, or None for each row if there is no such column."""
    column = columns.find(name)
    return column.texts() if column else [None] * columns.count


def _lines(cell: Any, joins_prose: bool) -> list[str]:
    """Returns the lines of a text, or the items of a list, without the blank ones."""
    if isinstance(cell, str):
        return lines_of(cell, joins_prose)
    if isinstance(cell, list):
        return list(filter(None, cell))
    return []


def sides_of(table: SampleTable, validation_share: float, seed: int) -> list[str]:
    """Returns "train" or "validation" for each row, so that the pictures held out are the same as in sd-scripts."""
    names = sorted(set(table.names))
    random.Random(seed).shuffle(names)
    training = set(names[: math.ceil(len(names) * (1 - validation_share))])
    return ["train" if name in training else "validation" for name in table.names]
