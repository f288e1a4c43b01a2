"""Finds the pictures that a folder's lists hold out, such as `test.txt`, `val.csv` or `splits.json`."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections import defaultdict
from typing import Collection, Iterable, Iterator, NamedTuple

from loaders.errors import DatasetError, Unclear
from loaders.sources.columns import USUAL_FILE_COLUMNS
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, bare_name, extension_of, folder_of, is_stray, stem_of
from loaders.sources.pairing import one_form, stems_of
from loaders.sources.splits import (
    held_out_folders,
    held_out_names,
    held_out_tables,
    is_split_name,
    is_training,
    may_name_a_split,
    mentions_a_split,
    split_in,
)
from loaders.sources.tables.json_text import read_json
from loaders.sources.tables.lines import read_blocks
from loaders.sources.tables.read import glimpse, read_table

_TABLES = ("csv", "tsv", "json", "jsonl", "parquet")
_LONGEST_PATH = 4096
_TRAINING = "train"
_FIELDS_AS_LINES = str.maketrans(dict.fromkeys('"\t\r,;|#', "\n"))
_PICTURES_ENDING = re.compile(rf"\.(?i:{'|'.join(IMAGE_EXTENSIONS)})(?=[ \n]|\Z)")
_JSON_LIST = re.compile(r'\s*\[\s*"')
_FIRST_FIELD = re.compile(r'(?m)^[ \t"]*([^\s",;|#]+)')
_WITH_VALIDATION = re.compile(r"(?i)train[-_ ]?val")  # Such a list holds the validation pictures too.


class _List(NamedTuple):
    split: str
    names: list[str]
    is_sure: bool  # If not, it counts only beside a list for training.


def listed_as_held_out(listing: Listing, used: Collection[str], encoding: str | None) -> dict[str, str]:
    """Returns the split of each picture that is listed for a held-out one. `used` tables give the samples."""
    in_folders = held_out_folders(listing.counts)
    # A list in a held-out folder that has pictures is about those, which are held out already.
    with_pictures = {above for folder in in_folders for above in _up_to_its_split(folder)}
    paths = [path for path in _lists_in(listing) if folder_of(path) not in with_pictures]
    held_out = held_out_tables(listing.root, paths)
    lists = list(_read_lists(listing.root, paths, held_out, used, encoding))
    if all(each.split == _TRAINING for each in lists):
        return {}
    for path in filter(is_training, paths):
        if path not in held_out and not _WITH_VALIDATION.search(path):
            lists.append(_List(_TRAINING, _names_in(f"{listing.root}/{path}", encoding), True))

    finder = _Finder(listing.pictures)
    named = (finder.find(each.names) for each in lists if each.split == _TRAINING)
    training = {picture for pictures in named for picture in pictures if folder_of(picture) not in in_folders}
    splits: dict[str, str] = {}
    for each in lists:
        if each.split != _TRAINING and (training or each.is_sure):
            pictures = finder.find(each.names, preferred=in_folders)
            if not training:
                pictures = _if_plausible(pictures, each.split, listing)
            splits.update(dict.fromkeys(pictures, each.split))

    disputed = training.intersection(splits)
    if len(used) == 1 and is_training(posixpath.basename(next(iter(used)))):  # The training table's word counts.
        return {picture: split for picture, split in splits.items() if picture not in disputed}
    if 2 * len(disputed) > len(splits):
        raise Unclear(
            f"the lists in {listing.root} disagree, as those of several folds do: {min(disputed)!r} is listed for "
            "training and as held out. Remove all but one fold's lists, or use every picture",
            {"held_out": True},
        )
    return splits


def _up_to_its_split(folder: str) -> Iterator[str]:
    """Yields a folder and those above it, as long as their paths name a split."""
    while split_in(folder):
        yield folder
        folder = folder_of(folder)


def _if_plausible(pictures: set[str], split: str, listing: Listing) -> set[str]:
    """Judges a list that has no counterpart for training."""
    if split == "valid" and 2 * len(pictures) > len(listing.pictures):  # It lists the files that are not damaged.
        return set()
    if split.startswith("test"):  # Test pictures that are absent may be numbered like those for training.
        return {picture for picture in pictures if not is_training(folder_of(picture))}
    return pictures


def _lists_in(listing: Listing) -> list[str]:
    """Returns the tables and text files that belong to no single picture, those near the top first."""
    paths = listing.others(*_TABLES)
    if may_name_a_split(texts := listing.others("txt", "lst")):
        paths += texts
    stems = {bare_name(picture) for picture in listing.pictures} if paths else set()
    lists = [path for path in paths if stems.isdisjoint(stems_of(posixpath.basename(path)))]
    return sorted(lists, key=lambda path: (path.count("/"), path))


def _read_lists(
    root: str, paths: list[str], held_out: dict[str, str], used: Collection[str], encoding: str | None
) -> Iterator[_List]:
    """Yields the lists that are named for a held-out split, and those in the tables that tell all splits."""
    for path in paths:
        name = bare_name(path)
        if path in held_out:
            names = _names_in(f"{root}/{path}", encoding)
            names_pictures = any(extension_of(each) in IMAGE_EXTENSIONS for each in names)
            yield _List(held_out[path], names, names_pictures and mentions_a_split(name) and not is_stray(name))
        elif path not in used and extension_of(path) in _TABLES and path.count("/") < 2:
            told = _told_by_table(f"{root}/{path}", encoding)
            others = held_out_names(told, are_splits=True)
            for split, names in told.items():
                if split in others or (is_training(split) and not _WITH_VALIDATION.search(split)):
                    yield _List(split if split in others else _TRAINING, names, True)


def _names_in(path: str, encoding: str | None) -> list[str]:
    """Returns the pictures' names in a list of any format."""
    if extension_of(path) == "parquet":
        with contextlib.suppress(DatasetError):
            columns = read_table(path, USUAL_FILE_COLUMNS)
            paths = set(columns.named(USUAL_FILE_COLUMNS)).difference(columns.embedded)
            return [cell for name in paths for cell in columns[name].cells if isinstance(cell, str)]
        return []
    pictures = [name for block in read_blocks(path, encoding) for name in _pictures_among(block)]
    return pictures or _bare_names(read_blocks(path, encoding))


def _names_of(value: object) -> list[str]:
    text = json.dumps(value, ensure_ascii=False)
    return list(_pictures_among(text)) or _bare_names([text])


def _pictures_among(text: str) -> Iterator[str]:
    """Yields each field up to a picture's extension. Labels may follow that."""
    text = text.translate(_FIELDS_AS_LINES)
    for ending in _PICTURES_ENDING.finditer(text):
        before = text[max(0, ending.start() - _LONGEST_PATH) : ending.end()]
        yield before.rpartition("\n")[2].strip()


def _bare_names(blocks: Iterable[str]) -> list[str]:
    """Names that have no extension each start a line, or are the strings of a JSON list."""
    names: list[str] = []
    is_json = False
    for block in blocks:
        is_json = is_json or bool(not names and _JSON_LIST.match(block))
        names += (
            map(str.strip, block.translate(_FIELDS_AS_LINES).split("\n")) if is_json else _FIRST_FIELD.findall(block)
        )
    return names


def _told_by_table(path: str, encoding: str | None) -> dict[str, list[str]]:
    """Returns each split's names, if a table has a `split` column or is a JSON map from splits to lists."""
    told = defaultdict(list)
    with contextlib.suppress(DatasetError):
        if extension_of(path) == "json" and "split" in posixpath.basename(path).lower():
            content = read_json(path, encoding)
            if isinstance(content, dict) and any(map(is_split_name, content)):
                return {split: _names_of(own) for split, own in content.items()}
        if b"split" in glimpse(path).lower():
            columns = read_table(path, USUAL_FILE_COLUMNS, encoding)
            files = columns.named([*USUAL_FILE_COLUMNS, "image_id"])
            if files and (sides := columns.find("split")):
                for side, name in zip(sides.texts(), columns[files[0]].cells.tolist()):
                    told[str(side)].append(str(name))
    return told


class _Finder:
    """Finds a folder's pictures by how their paths end, whatever their extension."""

    def __init__(self, pictures: Iterable[str]) -> None:
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for picture in pictures:
            for ending in _endings(one_form(stem_of(picture))):
                self._by_ending[ending].append(picture)

    def find(self, names: Iterable[str], preferred: Collection[str] = ()) -> set[str]:
        """Returns the pictures that some names mean. Of several with one name, `preferred` folders' come first."""
        pictures: set[str] = set()
        for found in map(self._named, set(names)):
            pictures.update([picture for picture in found if folder_of(picture) in preferred] or found)
        return pictures

    def _named(self, name: str) -> list[str]:
        path = one_form(name).replace("\\", "/")
        stem = stem_of(path) if extension_of(path) in IMAGE_EXTENSIONS else path
        whole, *shorter = _endings(posixpath.normpath(stem))
        if found := self._by_ending.get(whole):
            return found
        if mentions_a_split(posixpath.basename(folder_of(stem))):  # It lies in a folder that is not here.
            return []
        # The list may start its paths elsewhere.
        found = next(filter(None, map(self._by_ending.get, shorter)), [])
        return found if len(found) == 1 else []


def _endings(path: str) -> list[str]:
    """Returns a path, and what is left as each of its folders is dropped."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
