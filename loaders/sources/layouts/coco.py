"""COCO's captions JSON: a list of images and a list of captions, joined by id."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections import defaultdict
from typing import Any, Mapping

from loaders.errors import DatasetError, Unclear
from loaders.sources.columns import Columns, stacked
from loaders.sources.layouts.listed import add_captions, listed_paths, table_of_files
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, folder_of
from loaders.sources.request import Request
from loaders.sources.splits import is_split_name, is_training
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json
from loaders.storage.files import read_end, read_start
from loaders.storage.paths import files_among

_FILE_NAME = re.compile(r"(?:annotations/)?captions(?:_([^/]+))?\.json")
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:info|licenses|images|annotations|type)"\s*:')
_IMAGES_TRIED = 200
_FILES_TRIED = 20


def coco_files(listing: Listing) -> list[str]:
    named = sorted(filter(_FILE_NAME.fullmatch, listing.others("json")))
    return [path for path in named if _OPENING.match(read_start(f"{listing.root}/{path}", 256))]


def other_coco_files(listing: Listing) -> list[str]:
    """Returns the full paths of COCO's caption files that have unusual names or lie deeper, the training one first."""
    near = sorted(listing.others("json"), key=lambda path: (not is_training(path), path.count("/"), path))
    paths = [f"{listing.root}/{path}" for path in near[:_FILES_TRIED] if not _FILE_NAME.fullmatch(path)]
    return [path for path in paths if _OPENING.match(read_start(path, 256)) and b'"caption"' in read_end(path, 1 << 16)]


def holds_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(name), list) for name in ("images", "annotations"))


def read_coco(listing: Listing, request: Request) -> Reading:
    """Of several caption files, it takes the only one whose images are there, or else the training one."""
    found = coco_files(listing)
    folders = set(map(posixpath.basename, listing.counts))
    present = [path for path in found if _split(path) in folders] or found
    chosen = present if len(present) == 1 else [path for path in present if is_training(_split(path))]
    if len(chosen) != 1:
        choices = ({"path": f"{listing.root}/{path}"} for path in found)
        raise Unclear(f"{listing.root} has the COCO caption files {found}", *choices)
    if request.held_out:
        chosen += [path for path in present if path not in chosen]
    paths = [f"{listing.root}/{path}" for path in chosen]
    table = coco_table({path: read_json(path, request.encoding) for path in paths}, request, listing)
    own = set(map(folder_of, table.names))
    others = {folder for folder in listing.counts if folder not in own and is_split_name(posixpath.basename(folder))}
    listing.held_out.update(set(found) - {*chosen}, (path for path in listing.pictures if folder_of(path) in others))
    return Reading(table, Sureness.USUAL, {"path": paths[0]}, is_declared=True)


def coco_table(contents: Mapping[str, Any], request: Request, listing: Listing | None = None) -> SampleTable:
    """Returns the samples of some caption files, which are given by their paths and lie in one folder."""
    beside = os.path.dirname(next(iter(contents)))
    root = request.root or (os.path.dirname(beside) if os.path.basename(beside) == "annotations" else beside)
    parts = []
    names = []
    notes: list[str] = []
    for path, content in contents.items():
        parts.append(_columns(path, content, notes))
        (own,) = listed_paths({"image": parts[-1]["file_name"]}, request).values()
        folder = _folder_of_images(root, _split(path), own)
        names += [name and posixpath.join(folder, name) for name in own]
        notes.append(f"records come from {os.path.basename(path)}, and images from {posixpath.join(root, folder)}")
    table = table_of_files(stacked(parts), {"image": names}, root, request)
    table.layout = "coco"
    table.account.metadata.update(contents)
    table.account.tables = list(contents)
    table.account.notes += notes
    add_captions(table, dataclasses.replace(request, text=request.text or "captions"), listing)
    return table


def _columns(path: str, content: Any, notes: list[str]) -> Columns:
    """Returns a row for each image, with its captions."""
    if not holds_coco(content):
        raise DatasetError(f'{path} is not a COCO captions file, which has the lists "images" and "annotations"')
    captions = defaultdict(list)
    for number, annotation in enumerate(content["annotations"], 1):
        image_id, caption = _fields(annotation, "image_id", "caption", f"{path}, annotation {number}")
        captions[image_id].append(" ".join(caption.split()))
    records = {}
    for number, image in enumerate(content["images"], 1):
        image_id, _ = _fields(image, "id", "file_name", f"{path}, image {number}")
        if image_id in records:
            raise DatasetError(f"{path}, image {number}: the id {image_id} is used twice, so captions would be crossed")
        records[image_id] = {**image, "captions": captions.pop(image_id, [])}
    if captions:
        notes.append(f"{sum(map(len, captions.values())):,} captions belong to no image, such as id {min(captions)}")
    return Columns.of_records(path, "image", enumerate(records.values(), 1))


def _folder_of_images(root: str, split: str, names: list[str]) -> str:
    tried = names[:: max(1, len(names) // _IMAGES_TRIED)]
    folders = (split, posixpath.join("images", split), "images", "")
    return max(folders, key=lambda folder: len(files_among(root, [posixpath.join(folder, name) for name in tried])))


def _split(path: str) -> str:
    match = _FILE_NAME.fullmatch(posixpath.basename(path))
    return (match and match[1]) or ""


def _fields(record: Any, id_name: str, text_name: str, where: str) -> tuple[str, str]:
    """Returns a record's id and its text."""
    if not isinstance(record, dict) or not isinstance(record.get(id_name), (int, float, str)):
        raise DatasetError(f"{where}: has no {id_name!r}: {record!r:.80}")
    if text_name not in record or not isinstance(record[text_name], (str, type(None))):
        raise DatasetError(f"{where}: {text_name!r} must be a string; its fields are {list(record)}")
    identifier = record[id_name]
    is_whole_float = isinstance(identifier, float) and identifier.is_integer()  # as pandas writes them
    return str(int(identifier) if is_whole_float else identifier), record[text_name] or ""
