"""Tells which layout a path holds, and opens it."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from loaders.errors import DatasetError, SettingError
from loaders.sources.index import Index
from loaders.sources.layouts.coco import holds_coco, is_coco, open_coco, open_coco_file
from loaders.sources.layouts.custom import ReadRecords, open_custom
from loaders.sources.layouts.everydream import is_everydream, open_everydream
from loaders.sources.layouts.imagefolder import is_imagefolder, open_imagefolder
from loaders.sources.layouts.img2dataset import is_img2dataset, open_img2dataset
from loaders.sources.layouts.kohya import doubt_about_kohya, open_kohya, open_kohya_with_flat_folders
from loaders.sources.layouts.manifest import (
    has_manifest,
    open_folder_manifest,
    open_manifest,
    read_manifest,
    unreadable_table,
)
from loaders.sources.layouts.parallel import open_parallel
from loaders.sources.layouts.records import USUAL_FILE_COLUMNS
from loaders.sources.layouts.sidecar import open_sidecar
from loaders.sources.listing import Listing
from loaders.sources.pairing import without_extension
from loaders.sources.records.opening import is_saved_dataset, open_saved_dataset
from loaders.sources.request import Request
from loaders.sources.shards.locate import SHARD_ENDINGS, is_pattern
from loaders.sources.shards.opening import open_shards
from loaders.sources.shards.parquet import holds_samples
from loaders.sources.shards.settings import Shards
from loaders.sources.tables.json_text import read_json_or_lines
from loaders.sources.tables.read import TABLE_ENDINGS, table_of_json
from loaders.storage.files import status
from loaders.storage.paths import exists, is_file, is_folder
from loaders.storage.shard_file import ShardFile
from loaders.storage.urls import is_url

_FOLDER_LAYOUTS = {
    "sidecar": open_sidecar,
    "kohya": open_kohya,
    "everydream": open_everydream,
    "imagefolder": open_imagefolder,
    "coco": open_coco,
    "img2dataset": open_img2dataset,
    "manifest": open_folder_manifest,
}
_BY_METADATA = {"imagefolder": is_imagefolder, "coco": is_coco, "img2dataset": is_img2dataset, "manifest": has_manifest}
_WITH_COLUMNS = ("imagefolder", "manifest")
LAYOUTS = (*_FOLDER_LAYOUTS, "parallel", "shards")


def open_layout(
    path: str,
    layout: str | ReadRecords | None,
    request: Request,
    sidecar_first: bool,
    shards: Shards,
) -> Index:
    if layout == "shards" or (layout is None and _names_shards(path, request)):
        return open_shards(path, request, shards)
    if is_url(path):
        raise SettingError("only shards can be read from a URL, so leave the layout out")
    if not exists(path):
        raise DatasetError(f"{path} does not exist")
    if callable(layout):
        return dataclasses.replace(open_custom(layout, path, request), layout="custom")
    if not is_folder(path):
        return _open_file(path, layout, request)
    if layout is None and is_saved_dataset(path):
        return open_saved_dataset(path, request)
    if request.root is not None:
        raise SettingError(f"{path} is a folder; with root=, give the manifest's own path")
    places = [*request.places.values(), request.text or ""]
    are_subfolders = all(is_folder(os.path.join(path, place)) for place in places)
    if layout == "parallel" or (layout is None and request.names_places and are_subfolders):
        return (layout is None and open_kohya_with_flat_folders(path, request)) or _open_parallel(path, request)
    listing, doubt = Listing(path, request.extensions(), rules=request.rules), None
    if layout is None and _holds_shards(listing):
        return open_shards(path, request, shards)
    if layout is None and sidecar_first and not request.names_places:
        with contextlib.suppress(DatasetError):
            return open_sidecar(listing, request)
    if layout is None:
        layout, doubt = _detect(listing, request)
        if request.names_places and layout not in _WITH_COLUMNS:
            return _open_parallel(path, request)  # it names the subfolder that is missing
    if request.names_places and layout not in _WITH_COLUMNS:
        raise SettingError(f"the {layout} layout has no subfolders or columns to choose; leave those settings out")
    try:
        index = _FOLDER_LAYOUTS[layout](listing, request)
    except DatasetError as error:
        if doubt:
            raise DatasetError(f"{error}. Also, {doubt}") from error
        if layout == "sidecar" and (cause := unreadable_table(listing, request)):
            raise DatasetError(f"{error}. Also, {cause}") from error
        raise
    return dataclasses.replace(index, layout=layout, notes=(*index.notes, *filter(None, [doubt])))


def _names_shards(path: str, request: Request) -> bool:
    if is_url(path) or is_pattern(path):
        return True
    if not (is_file(path) and path.lower().endswith(SHARD_ENDINGS)):
        return False
    return not path.lower().endswith(".parquet") or holds_samples(
        ShardFile(path, path, status(path).st_size, ""), request
    )


def _holds_shards(listing: Listing) -> bool:
    """A published set often has a picture or two for its page."""
    shards = [path for path in listing.others if path.lower().endswith(SHARD_ENDINGS) and "metadata." not in path]
    if not shards or len(listing.samples) > len(shards):
        return False
    return set(map(without_extension, listing.samples)).isdisjoint(map(without_extension, listing.captions)) and (
        not listing.samples or not any(fits(listing, Request(rules=1)) for fits in _BY_METADATA.values())
    )


def _detect(listing: Listing, request: Request) -> tuple[str, str | None]:
    """Metadata files say more than names do, so they come first."""
    for layout, fits in _BY_METADATA.items():
        if fits(listing, request):
            return layout, None
    doubt = doubt_about_kohya(listing, request)
    if doubt is None:
        return "kohya", None
    return "everydream" if is_everydream(listing, request) else "sidecar", doubt


def _open_parallel(path: str, request: Request) -> Index:
    return dataclasses.replace(open_parallel(path, request), layout="parallel")


def _open_file(path: str, layout: str | None, request: Request) -> Index:
    if layout not in (None, "manifest", "coco"):
        raise SettingError(f"the {layout} layout is a folder, but {path} is a file")
    if path.lower().endswith(".toml"):
        raise SettingError(f"{path} describes a mix of folders, which only loaders.Loader takes")
    if layout is None and not path.lower().endswith(TABLE_ENDINGS):
        raise DatasetError(f"{path} is not a folder, a shard or a manifest ({', '.join(TABLE_ENDINGS)})")
    if layout == "coco" or path.lower().endswith(".json"):
        content = read_json_or_lines(path, request.encoding)
        if layout == "coco" or (layout is None and holds_coco(content)):
            return dataclasses.replace(open_coco_file(path, content, request), layout="coco")
        table = table_of_json(
            path, content, [*filter(None, request.places.values())] or USUAL_FILE_COLUMNS, request.encoding
        )
    else:
        table = read_manifest(path, request)
    return dataclasses.replace(open_manifest(table, request), layout="manifest")
