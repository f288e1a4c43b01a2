"""COCO's captions JSON: a list of images and a list of captions, joined by id."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections import defaultdict
from typing import Any

from loaders.errors import DatasetError
from loaders.sources.index import Index
from loaders.sources.layouts.records import index_records, path_column, with_rest_of_folder
from loaders.sources.listing import Listing
from loaders.sources.reasons import OTHER_SPLIT
from loaders.sources.request import Request
from loaders.sources.tables.json_text import read_json
from loaders.sources.tables.table import Table
from loaders.storage.files import read_start
from loaders.storage.paths import files_among

_FILE_NAME = re.compile(r"(?:annotations/)?captions(?:_([^/]+))?\.json")
_OPENING = re.compile(rb'\s*\{\s*"(?:info|licenses|images|annotations|type)"\s*:')
_IMAGES_TRIED = 200


def is_coco(listing: Listing, request: Request) -> bool:
    return bool(_caption_files(listing))


def holds_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(name), list) for name in ("images", "annotations"))


def open_coco(listing: Listing, request: Request) -> Index:
    found = _caption_files(listing)
    present = [path for path in found if _split(path) in map(posixpath.basename, listing.samples_per_folder)] or found
    chosen = present if len(present) == 1 else [path for path in present if _split(path).startswith("train")]
    if len(chosen) != 1:
        raise DatasetError(f"{listing.root} has the COCO caption files {found}; give the path of the one to use")
    path = f"{listing.root}/{chosen[0]}"
    index = open_coco_file(path, read_json(path, request.encoding), dataclasses.replace(request, root=listing.root))
    others = [path for path in found if path != chosen[0]]
    note = f"captions come from {chosen[0]}" + f"; for {', '.join(others)}, give that file's path" * bool(others)
    index = dataclasses.replace(index, notes=(note, *index.notes), metadata=tuple(chosen))
    own_folder = posixpath.dirname(index.keys[0])

    def excuse(path: str) -> str | None:
        folder = posixpath.dirname(path)
        is_split = re.fullmatch(r"(?:train|val|test|unlabeled)[0-9]*", posixpath.basename(folder))
        return OTHER_SPLIT if path in others or (is_split and folder != own_folder) else None

    return with_rest_of_folder(index, listing, excuse)


def open_coco_file(path: str, content: Any, request: Request) -> Index:
    if not holds_coco(content):
        raise DatasetError(f'{path} is not a COCO captions file, which has the lists "images" and "annotations"')
    captions = defaultdict(list)
    for number, annotation in enumerate(content["annotations"], 1):
        image_id, caption = _fields(annotation, "image_id", "caption", f"{path}, annotation {number}")
        captions[image_id].append(" ".join(caption.split()))
    records, seen = [], set()
    for number, image in enumerate(content["images"], 1):
        image_id, file_name = _fields(image, "id", "file_name", f"{path}, image {number}")
        if image_id in seen:
            raise DatasetError(f"{path}, image {number}: the id {image_id} is used twice, so captions would be crossed")
        seen.add(image_id)
        records.append(({**image, "file_name": file_name, "captions": captions.pop(image_id, [])}, number))
    table = Table(path, "image").filled(records)

    beside = os.path.dirname(path)
    root = request.root or (os.path.dirname(beside) if os.path.basename(beside) == "annotations" else beside)
    names, split = path_column(table.checked(), "file_name"), _split(path)
    tried = names[:: max(1, len(names) // _IMAGES_TRIED)]
    folders = (split, posixpath.join("images", split), "images", "")
    folder = max(folders, key=lambda folder: len(files_among(root, [posixpath.join(folder, name) for name in tried])))
    table.columns["file_name"] = [name and posixpath.join(folder, name) for name in names]
    index = index_records(table, {"image": "file_name"}, "captions", root, request)
    notes = [f"images come from {posixpath.join(root, folder)}"]
    if captions:
        notes.append(f"{sum(map(len, captions.values())):,} captions belong to no image, such as id {min(captions)}")
    return dataclasses.replace(index, notes=(*notes, *index.notes), metadata=(path,))


def _caption_files(listing: Listing) -> list[str]:
    named = sorted(filter(_FILE_NAME.fullmatch, listing.others))
    return [path for path in named if _OPENING.match(read_start(f"{listing.root}/{path}", 256).lstrip(b"\xef\xbb\xbf"))]


def _split(path: str) -> str:
    match = _FILE_NAME.fullmatch(posixpath.basename(path))
    return (match and match[1]) or ""


def _fields(record: Any, id_name: str, text_name: str, where: str) -> tuple[str, str]:
    if not isinstance(record, dict) or not isinstance(record.get(id_name), (int, float, str)):
        raise DatasetError(f"{where}: has no {id_name!r}: {record!r:.80}")
    if text_name not in record or not isinstance(record[text_name], (str, type(None))):
        raise DatasetError(f"{where}: {text_name!r} must be a string; its fields are {list(record)}")
    identifier = record[id_name]
    is_whole_float = isinstance(identifier, float) and identifier.is_integer()  # as pandas writes them
    return str(int(identifier) if is_whole_float else identifier), record[text_name] or ""
