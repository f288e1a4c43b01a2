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
_JSON_LIST = re.compile(r'\s*\[\s*"')
_FIRST_FIELD = re.compile(r'(?m)^[ \t"]*([^\s",;|#]+)')
_WITH_VALIDATION = re.compile(r"(?i)train[-_ ]?val")  # Such a list holds the validation pictures too.


class _SplitList(NamedTuple):
    """The names that one list gives for one split."""

    split: str
    names: list[str]
    is_sure: bool = True  # If not, it counts only beside a list for training.


def listed_as_held_out(listing: Listing, used: Collection[str], encoding: str | None) -> dict[str, str]:
    """Returns the split of each picture that is listed for a held-out one. The `used` tables give the samples."""
    folder_splits = held_out_folders(listing.counts)
    # A list of latents may name them, or the images that they were made from.
    extensions = IMAGE_EXTENSIONS.union(listing.extensions)
    lists = _ListReader(listing, extensions, encoding).read_all(folder_splits, used)
    if not lists:
        return {}

    finder = _Finder(listing.pictures, extensions)
    training: set[str] = set()
    for split, names, _ in lists:
        if split == _TRAINING:
            training.update(picture for picture in finder.find(names) if folder_of(picture) not in folder_splits)
    splits: dict[str, str] = {}
    for split, names, is_sure in lists:
        if split != _TRAINING and (training or is_sure):
            pictures = finder.find(names, preferred=folder_splits)
            if not training:
                pictures = _plausibly_held_out(pictures, split, listing)
            splits.update(dict.fromkeys(pictures, split))

    disputed = training.intersection(splits)
    if len(used) == 1 and is_training(posixpath.basename(next(iter(used)))):
        # The samples come from the training table, so that table settles a dispute.
        return {picture: split for picture, split in splits.items() if picture not in disputed}
    if len(disputed) > len(splits) / 2:
        raise Unclear(
            f"the lists in {listing.root} disagree, as those of several folds do: {min(disputed)!r} is listed for "
            "training and as held out. Remove all but one fold's lists, or use every picture",
            {"held_out": True},
        )
    return splits


def _plausibly_held_out(pictures: set[str], split: str, listing: Listing) -> set[str]:
    """Returns the pictures to hold out, of those in a list that has no counterpart for training."""
    if split == "valid" and len(pictures) > len(listing.pictures) / 2:  # It lists the files that are not damaged.
        return set()
    if split.startswith("test"):  # Test pictures that are absent may be numbered like those for training.
        return {picture for picture in pictures if not is_training(folder_of(picture))}
    return pictures


class _ListReader:
    """Reads the lists of splits in a folder. The names in them may have one of the `extensions`, or none."""

    def __init__(self, listing: Listing, extensions: Collection[str], encoding: str | None) -> None:
        self._listing = listing
        self._extensions = extensions
        self._encoding = encoding
        self._ending = re.compile(rf"\.(?i:{'|'.join(map(re.escape, extensions))})(?=[ \n]|\Z)")

    def read_all(self, folder_splits: Collection[str], used: Collection[str]) -> list[_SplitList]:
        """Returns the lists for all splits, or none if no list is for a held-out split."""
        listing = self._listing
        # A list in a held-out folder that has pictures is about those, which are held out already.
        settled_folders = {above for folder in folder_splits for above in _up_to_its_split(folder)}
        paths = [path for path in _possible_lists(listing) if folder_of(path) not in settled_folders]
        held_out = held_out_tables(listing.root, paths)

        lists = []
        for path in paths:
            if path in held_out:
                names = self._names_in_file(listing.locate(path))
                names_pictures = any(extension_of(name) in self._extensions for name in names)
                is_sure = names_pictures and mentions_a_split(bare_name(path)) and not is_stray(bare_name(path))
                lists.append(_SplitList(held_out[path], names, is_sure))
            elif path not in used and extension_of(path) in _TABLES and path.count("/") < 2:
                lists += self._lists_in_table(listing.locate(path))
        if all(split_list.split == _TRAINING for split_list in lists):
            return []

        for path in paths:
            if path not in held_out and _is_only_training(path):
                lists.append(_SplitList(_TRAINING, self._names_in_file(listing.locate(path))))
        return lists

    def _lists_in_table(self, path: str) -> Iterator[_SplitList]:
        """Yields the lists in a table that tells all splits."""
        names_by_split = self._names_by_split(path)
        held_out = held_out_names(names_by_split, are_splits=True)
        for split, names in names_by_split.items():
            if split in held_out:
                yield _SplitList(split, names)
            elif _is_only_training(split):
                yield _SplitList(_TRAINING, names)

    def _names_by_split(self, path: str) -> dict[str, list[str]]:
        """Returns each split's names, if a table has a `split` column or is a JSON map from splits to lists."""
        names_by_split = defaultdict(list)
        with contextlib.suppress(DatasetError):
            if extension_of(path) == "json" and "split" in posixpath.basename(path).lower():
                content = read_json(path, self._encoding)
                if isinstance(content, dict) and any(map(is_split_name, content)):
                    return {split: self._names_in_json(value) for split, value in content.items()}
            if b"split" in glimpse(path).lower():
                columns = read_table(path, USUAL_FILE_COLUMNS, self._encoding)
                file_columns = columns.named([*USUAL_FILE_COLUMNS, "image_id"])
                if file_columns and (splits := columns.find("split")):
                    for split, name in zip(splits.texts(), columns[file_columns[0]].cells.tolist()):
                        names_by_split[str(split)].append(str(name))
        return names_by_split

    def _names_in_file(self, path: str) -> list[str]:
        """Returns the pictures' names in a list of any format."""
        if extension_of(path) != "parquet":
            names = self._names_with_extensions(read_blocks(path, self._encoding))
            return names or _bare_names(read_blocks(path, self._encoding))
        try:
            columns = read_table(path, USUAL_FILE_COLUMNS)
            file_columns = set(columns.named(USUAL_FILE_COLUMNS)).difference(columns.embedded)
            return [cell for name in file_columns for cell in columns[name].cells if isinstance(cell, str)]
        except DatasetError:
            return []

    def _names_in_json(self, value: object) -> list[str]:
        """Returns the pictures' names in a JSON value of any shape."""
        blocks = [json.dumps(value, ensure_ascii=False)]
        return self._names_with_extensions(blocks) or _bare_names(blocks)

    def _names_with_extensions(self, blocks: Iterable[str]) -> list[str]:
        """Returns each field of a text up to a picture's extension. Labels may follow that."""
        names = []
        for block in blocks:
            lines = block.translate(_FIELDS_AS_LINES)
            for ending in self._ending.finditer(lines):
                start = max(0, ending.start() - _LONGEST_PATH)
                names.append(lines[start : ending.end()].rpartition("\n")[2].strip())
        return names


def _is_only_training(name: str) -> bool:
    return is_training(name) and not _WITH_VALIDATION.search(name)


def _up_to_its_split(folder: str) -> Iterator[str]:
    """Yields a folder and those above it, as long as their paths name a held-out split."""
    while split_in(folder):
        yield folder
        folder = folder_of(folder)


def _possible_lists(listing: Listing) -> list[str]:
    """Returns the tables and text files that belong to no single picture, those near the top first."""
    paths = listing.others(*_TABLES)
    text_files = listing.others("txt", "lst")
    if may_name_a_split(text_files):
        paths += text_files
    if not paths:
        return []
    picture_names = set(map(bare_name, listing.pictures))
    lists = [path for path in paths if picture_names.isdisjoint(stems_of(posixpath.basename(path)))]
    return sorted(lists, key=lambda path: (path.count("/"), path))


def _bare_names(blocks: Iterable[str]) -> list[str]:
    """Returns the names in a text that gives no extensions. Each starts a line, or is a string of a JSON list."""
    names: list[str] = []
    is_json = False
    for block in blocks:
        if not names and _JSON_LIST.match(block):
            is_json = True
        if is_json:
            names += map(str.strip, block.translate(_FIELDS_AS_LINES).split("\n"))
        else:
            names += _FIRST_FIELD.findall(block)
    return names


class _Finder:
    """Finds a folder's pictures by how their paths end, whatever their extension."""

    def __init__(self, pictures: Iterable[str], extensions: Collection[str]) -> None:
        self._extensions = extensions
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for picture in pictures:
            for tail in _tails(one_form(stem_of(picture))):
                self._by_tail[tail].append(picture)

    def find(self, names: Iterable[str], preferred: Collection[str] = ()) -> set[str]:
        """Returns the pictures that some names mean. Of several with one name, those in `preferred` folders win."""
        pictures: set[str] = set()
        for matches in map(self._matches, set(names)):
            preferred_matches = [picture for picture in matches if folder_of(picture) in preferred]
            pictures.update(preferred_matches or matches)
        return pictures

    def _matches(self, name: str) -> list[str]:
        """Returns the pictures that one name may mean."""
        stem = one_form(name).replace("\\", "/")
        if extension_of(stem) in self._extensions:
            stem = stem_of(stem)
        whole, *shorter_tails = _tails(posixpath.normpath(stem))
        if whole in self._by_tail:
            return self._by_tail[whole]
        if mentions_a_split(posixpath.basename(folder_of(stem))):  # It lies in a folder that is not here.
            return []
        for tail in shorter_tails:  # The list may start its paths elsewhere.
            if matches := self._by_tail.get(tail):
                return matches if len(matches) == 1 else []
        return []


def _tails(path: str) -> list[str]:
    """Returns a path, and what is left as each of its folders is dropped from the front."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
