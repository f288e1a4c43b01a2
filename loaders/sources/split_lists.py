"""Finds the pictures that a folder's lists hold out, such as `test.txt`, `val.csv` or `splits.json`."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections import defaultdict
from typing import Any, Collection, Iterable, Iterator

from loaders.errors import DatasetError
from loaders.sources.columns import USUAL_FILE_COLUMNS
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, extension_of, folder_of, is_stray, stem_of
from loaders.sources.pairing import one_form, stems_of
from loaders.sources.splits import (
    LARGEST_DECLARATION,
    held_out_names,
    held_out_tables,
    is_split_name,
    is_training,
    may_name_a_split,
    split_in,
)
from loaders.sources.tables.json_text import read_json
from loaders.sources.tables.read import glimpse, read_table
from loaders.storage.files import read_start

_TABLES = ("csv", "tsv", "json", "jsonl", "parquet")
_MOST_TRIED = 100
_BETWEEN_FIELDS = re.compile(r'["\t\r\n,;|#]+')
_FIRST_FIELD = re.compile(r'(?m)^[ \t"]*([^\s",;|#]+)')


def listed_as_held_out(listing: Listing, used: Collection[str], encoding: str | None) -> dict[str, str]:
    """Returns the split of each picture that is listed for a held-out one. `used` tables are not read for a column."""
    lists = _lists_in(listing)
    named = {path: split for path, split in held_out_tables(listing.root, lists).items() if not is_stray(path)}
    listed = [(split, _names_in(f"{listing.root}/{path}", encoding)) for path, split in named.items()]
    has_training = any(map(is_training, lists))
    for path in lists:
        if path not in used and path not in named and extension_of(path) in _TABLES and path.count("/") < 2:
            told = _told_by_table(f"{listing.root}/{path}", encoding)
            has_training |= any(map(is_training, told))
            listed += [(split, told[split]) for split in held_out_names(told, are_splits=True)]

    by_stem = defaultdict(list)
    for picture in listing.pictures if listed else ():
        by_stem[one_form(posixpath.basename(stem_of(picture)))].append(picture)
    held_out: dict[str, str] = {}
    for split, names in listed:
        pictures = {picture for name in names for picture in _pictures_named(name, by_stem)}
        if has_training or 2 * len(pictures) <= len(listing.pictures):  # Else it is such as a list of the valid files.
            held_out.update(dict.fromkeys(pictures, split))
    return held_out


def _lists_in(listing: Listing) -> list[str]:
    """Returns the tables and text files that belong to no single picture, those near the top first."""
    paths = listing.others(*_TABLES)
    if may_name_a_split(texts := listing.others("txt", "lst")):
        paths += texts
    stems = {posixpath.basename(stem_of(picture)) for picture in listing.pictures} if paths else set()
    lists = [path for path in paths if stems.isdisjoint(stems_of(posixpath.basename(path)))]
    return sorted(lists, key=lambda path: (path.count("/"), path))[:_MOST_TRIED]


def _names_in(path: str, encoding: str | None) -> list[str]:
    """Returns the pictures' names in a list of any format. If none has an extension, each starts a line."""
    if extension_of(path) == "parquet":
        with contextlib.suppress(DatasetError):
            columns = read_table(path, USUAL_FILE_COLUMNS)
            paths = set(columns.named(USUAL_FILE_COLUMNS)).difference(columns.embedded)
            return [cell for name in paths for cell in columns[name].cells if isinstance(cell, str)]
        return []
    text = read_start(path, LARGEST_DECLARATION).replace(b"\0", b"").decode(encoding or "utf-8-sig", "ignore")
    fields = [field.strip() for field in _BETWEEN_FIELDS.split(text)]
    names = [*fields, *(field.partition(" ")[0] for field in fields)]  # A label may follow a name.
    return [name for name in names if extension_of(name) in IMAGE_EXTENSIONS] or _FIRST_FIELD.findall(text)


def _told_by_table(path: str, encoding: str | None) -> dict[str, list[Any]]:
    """Returns each split's names, if a table has a `split` column or is a JSON map from splits to lists."""
    told = defaultdict(list)
    with contextlib.suppress(DatasetError):
        if extension_of(path) == "json" and "split" in posixpath.basename(path).lower():
            content = read_json(path, encoding)
            if isinstance(content, dict) and any(map(is_split_name, content)):
                return {split: names for split, names in content.items() if isinstance(names, list)}
        if b"split" in glimpse(path).lower():
            columns = read_table(path, USUAL_FILE_COLUMNS, encoding)
            files = columns.named([*USUAL_FILE_COLUMNS, "image_id"])
            if files and (sides := columns.find("split")):
                for side, name in zip(sides.texts(), columns[files[0]].cells.tolist()):
                    told[str(side)].append(name)
    return told


def _pictures_named(name: Any, by_stem: dict[str, list[str]]) -> Iterable[str]:
    """Returns the pictures whose paths end as a listed name does. Of several, one in a split's folder is meant."""
    listed = one_form(str(name)).replace("\\", "/")
    stem = stem_of(listed) if extension_of(listed) in IMAGE_EXTENSIONS else listed
    parts = [part for part in stem.split("/") if part not in ("", ".", "..")]
    found = list(_ending_alike(parts, by_stem.get(posixpath.basename(stem), ())))
    found = [picture for picture in found if not is_training(folder_of(picture))]
    return [picture for picture in found if split_in(folder_of(picture))] or found


def _ending_alike(parts: list[str], pictures: Iterable[str]) -> Iterator[str]:
    for picture in pictures:
        own = one_form(stem_of(picture)).split("/")
        if all(one == other for one, other in zip(reversed(parts), reversed(own))):
            yield picture
