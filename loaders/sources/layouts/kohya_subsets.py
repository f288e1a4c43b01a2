"""One subset of a kohya dataset TOML -> a sample table, by the rules of sd-scripts."""

from __future__ import annotations

import math
import random
from typing import Any

from loaders.sources.account import Caution
from loaders.sources.caption_cells import Texts, give_captions
from loaders.sources.columns import USUAL_FILE_COLUMNS
from loaders.sources.layouts.caption_files import CAPTION_ENDINGS
from loaders.sources.layouts.manifest import manifest_table
from loaders.sources.layouts.paired import compacted, drop_masks, picture_table
from loaders.sources.listing import CAPTION_EXTENSIONS, Listing, existing_folder, stem_of
from loaders.sources.pairing import Files
from loaders.sources.prose import lines_of
from loaders.sources.request import Request
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import read_table

_FACE_NUMBERS = 4  # Its face detector adds them to a picture's name, as in a_0016_0016_0008_0008.png.


def folder_subset(folder: str, ending: str | None, class_tokens: str | None) -> SampleTable:
    """Reads an `image_dir`, but not its subfolders."""
    listing = Listing(existing_folder(folder), recursive=False)
    names = sorted(listing.pictures)
    table = picture_table(listing, names, "image")
    files = Files.of(listing)
    endings = [ending if "." in ending else f".{ending}"] if ending else CAPTION_ENDINGS
    of_faces = files.first([_without_face(stem_of(name)) for name in names], endings)
    paths = [own or shared for own, shared in zip(files.beside(names, endings), of_faces)]
    table.caption_files = Strings(paths)
    drop_masks(table, Request())
    give_captions(table, Texts(["" if path else (class_tokens or "").strip() for path in paths], {}), True)
    table = compacted(table)
    if lacking := list(table.caption_files).count(""):
        instead = (
            f"are captioned {class_tokens!r}" if class_tokens else "get no caption, since there are no class_tokens"
        )
        note = f"{lacking:,} images have no {ending or 'caption'} file, and {instead}"
        others = set(listing.others(*CAPTION_EXTENSIONS)).difference(paths)
        if ending and any(Files(others).beside(names, CAPTION_ENDINGS)):
            note = Caution(f"{note}; caption_extension passes over {len(others):,} files, such as {min(others)!r}")
        table.account.notes.append(note if class_tokens else Caution(note))
    return table


def _without_face(stem: str) -> str:
    parts = stem.split("_")
    return "_".join(parts[:-_FACE_NUMBERS]) or stem


def metadata_subset(path: str, folder: str | None, separator: str, encoding: str | None) -> SampleTable:
    """Reads a `metadata_file`. A sample's tags follow each line of its caption."""
    columns = read_table(path, USUAL_FILE_COLUMNS, encoding)

    def cells(name: str) -> list[Any]:
        column = columns.find(name)
        return column.texts() if column else [None] * columns.count

    def lines(cell: Any, joins_prose: bool) -> list[str]:
        return (
            lines_of(cell, joins_prose)
            if isinstance(cell, str)
            else list(filter(None, cell if isinstance(cell, list) else ()))
        )

    tags = [separator.join(lines(cell, False)) for cell in cells("tags")]
    captions = [
        [separator.join(filter(None, (line, own))) for line in lines(cell, True) or [""]]
        for cell, own in zip(cells("caption"), tags)
    ]
    columns.put(columns.name_of("caption") or "caption", captions)
    root = folder and existing_folder(folder)
    return manifest_table(columns, Request(text="caption", root=root, keep_uncaptioned=True))


def sides_of(table: SampleTable, validation_share: float, seed: int) -> list[str]:
    """Returns "train" or "validation" for each row, so that the pictures held out are the same as in sd-scripts."""
    names = sorted(set(table.names))
    random.Random(seed).shuffle(names)
    training = set(names[: math.ceil(len(names) * (1 - validation_share))])
    return ["train" if name in training else "validation" for name in table.names]
