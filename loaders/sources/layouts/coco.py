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
from loaders.sources.listing import Listing, evenly_spaced, folder_of
from loaders.sources.request import Request
from loaders.sources.splits import is_split_name, is_training
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json
from loaders.storage.files import read_end, read_start
from loaders.storage.paths import files_among

_FILE_NAME = re.compile(r"(?:annotations/)?captions(?:_([^/]+))?\.json")
_COCO_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:info|licenses|images|annotations|type)"\s*:')
_IMAGES_TRIED = 200
_FILES_TRIED = 20


def coco_files(listing: Listing) -> list[str]:
    """Returns COCO's caption files that have the usual names, and lie at the top or in annotations/."""
    named = sorted(filter(_FILE_NAME.fullmatch, listing.others("json")))
    return [path for path in named if _starts_like_coco(listing.locate(path))]


def other_coco_files(listing: Listing) -> list[str]:
    """Returns the full paths of COCO's caption files that have unusual names or lie deeper, the training one first."""
    ordered = sorted(listing.others("json"), key=lambda path: (not is_training(path), path.count("/"), path))
    paths = [listing.locate(path) for path in ordered[:_FILES_TRIED] if not _FILE_NAME.fullmatch(path)]
    return [path for path in paths if _starts_like_coco(path) and b'"caption"' in read_end(path, 1 << 16)]


def _starts_like_coco(path: str) -> bool:
    return bool(_COCO_START.match(read_start(path, 256)))


def holds_coco(content: Any) -> bool:
    """Whether a JSON file's content has COCO's two lists."""
    return isinstance(content, dict) and all(isinstance(content.get(name), list) for name in ("images", "annotations"))


def read_coco(listing: Listing, request: Request) -> Reading:
    """Reads a folder's caption file. Of several, it takes the only one whose images are there, or the training one."""
    files = coco_files(listing)
    folder_names = set(map(posixpath.basename, listing.counts))
    candidates = [path for path in files if _split(path) in folder_names] or files
    chosen = candidates
    if len(chosen) > 1:
        chosen = [path for path in candidates if is_training(_split(path))]
    if len(chosen) != 1:
        choices = ({"path": listing.locate(path)} for path in files)
        raise Unclear(f"{listing.root} has the COCO caption files {files}", *choices)
    if request.held_out:
        chosen += [path for path in candidates if path not in chosen]
    paths = list(map(listing.locate, chosen))
    table = coco_table({path: read_json(path, request.encoding) for path in paths}, request, listing)

    unused_folders = listing.counts.keys() - set(map(folder_of, table.names))
    other_splits = {folder for folder in unused_folders if is_split_name(posixpath.basename(folder))}
    listing.held_out.update(path for path in listing.pictures if folder_of(path) in other_splits)
    listing.held_out.update(set(files).difference(chosen))
    return Reading(table, Sureness.USUAL, {"path": paths[0]}, is_declared=True)


def coco_table(contents: Mapping[str, Any], request: Request, listing: Listing | None = None) -> SampleTable:
    """Returns the samples of some caption files that lie in one folder. It takes each one's content, by its path."""
    dataset_folder = os.path.dirname(next(iter(contents)))
    if os.path.basename(dataset_folder) == "annotations":
        dataset_folder = os.path.dirname(dataset_folder)
    root = request.root or dataset_folder
    parts = []
    pictures = []
    notes: list[str] = []
    for path, content in contents.items():
        columns = _columns(path, content, notes)
        parts.append(columns)
        (names,) = listed_paths({"image": columns["file_name"]}, request).values()
        folder = _folder_of_images(root, _split(path), names)
        pictures += [posixpath.join(folder, name) if name else "" for name in names]
        notes.append(f"records come from {os.path.basename(path)}, and images from {posixpath.join(root, folder)}")
    table = table_of_files(stacked(parts), {"image": pictures}, root, request)
    table.layout = "coco"
    table.account.metadata.update(contents)
    table.account.tables = list(contents)
    table.account.notes += notes
    add_captions(table, dataclasses.replace(request, text=request.text or "captions"), listing)
    return table


def _columns(path: str, content: Any, notes: list[str]) -> Columns:
    """Returns a row for each image, with its captions. It adds to the `notes` if some captions have no image."""
    if not holds_coco(content):
        raise DatasetError(f'{path} is not a COCO captions file, which has the lists "images" and "annotations"')
    captions = defaultdict(list)
    for number, annotation in enumerate(content["annotations"], 1):
        image_id, caption = _id_and_text(annotation, "image_id", "caption", f"{path}, annotation {number}")
        captions[image_id].append(" ".join(caption.split()))
    records = {}
    for number, image in enumerate(content["images"], 1):
        where = f"{path}, image {number}"
        image_id, _ = _id_and_text(image, "id", "file_name", where)
        if image_id in records:
            raise DatasetError(f"{where}: the id {image_id} is used twice, so captions would be crossed")
        records[image_id] = {**image, "captions": captions.pop(image_id, [])}
    if captions:
        notes.append(f"{sum(map(len, captions.values())):,} captions belong to no image, such as id {min(captions)}")
    return Columns.of_records(path, "image", enumerate(records.values(), 1))


def _folder_of_images(root: str, split: str, names: list[str]) -> str:
    """Returns the one of the usual folders in which most of the images lie."""
    tried = evenly_spaced(names, _IMAGES_TRIED)

    def count_present(folder: str) -> int:
        return len(files_among(root, [posixpath.join(folder, name) for name in tried]))

    return max([split, posixpath.join("images", split), "images", ""], key=count_present)


def _split(path: str) -> str:
    """Returns the split in a caption file's name, as "val2017" for captions_val2017.json, or ""."""
    match = _FILE_NAME.fullmatch(posixpath.basename(path))
    return match.groups(default="")[0] if match else ""


def _id_and_text(record: Any, id_name: str, text_name: str, where: str) -> tuple[str, str]:
    """Returns two of a record's fields as strings, or raises if it lacks either."""
    if not isinstance(record, dict) or not isinstance(record.get(id_name), (int, float, str)):
        raise DatasetError(f"{where}: has no {id_name!r}: {record!r:.80}")
    if text_name not in record or not isinstance(record[text_name], (str, type(None))):
        raise DatasetError(f"{where}: {text_name!r} must be a string; its fields are {list(record)}")
    identifier = record[id_name]
    if isinstance(identifier, float) and identifier.is_integer():  # pandas writes whole numbers so.
        identifier = int(identifier)
    return str(identifier), record[text_name] or ""
