"""Chooses how a source is read: by its kind of path, and for a folder by each layout's evidence."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from loaders.errors import DatasetError, SettingError
from loaders.sources.layouts import coco, imagefolder, manifest, parallel, records
from loaders.sources.layouts.archives import archives_in, prefers_shards, shards_among
from loaders.sources.layouts.custom import custom_table
from loaders.sources.layouts.held_out_readings import has_training_part, unless_held_out
from loaders.sources.layouts.paired import PAIRED_LAYOUTS, read_paired
from loaders.sources.layouts.ranking import best_table, count_named_columns
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.layouts.saved_dataset import is_saved_dataset, saved_dataset_table
from loaders.sources.listing import Listing
from loaders.sources.request import Request
from loaders.sources.shard_settings import Shards
from loaders.sources.shards.locate import is_pattern
from loaders.sources.shards.opening import is_shard, shards_table
from loaders.sources.source import Source
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json_or_lines
from loaders.sources.tables.read import TABLE_ENDINGS, columns_of_json, read_table
from loaders.storage.paths import exists, is_file, is_folder
from loaders.storage.urls import absolute, is_url


def read_source(source: Source, request: Request) -> SampleTable:
    """Returns the table of all that a source's layout lists."""
    layout = source.layout
    if source.holds_records:
        if layout is not None:
            raise SettingError(f"{source.name} are records already, so no layout applies to them")
        return records.records_table(source.path, request)
    path = absolute(source.path)
    if layout == "shards" or (layout is None and _names_shards(path, request)):
        return shards_table(path, request, source.shards)
    if is_url(path):
        raise SettingError("only shards can be read from a URL, so leave the layout out")
    if not exists(path):
        raise DatasetError(f"{path} does not exist")
    if callable(layout):
        return custom_table(layout, path, request)
    if not is_folder(path):
        return _read_file(path, layout, request)
    if layout is None and is_saved_dataset(path):
        return saved_dataset_table(path, request)
    if request.root is not None:
        raise SettingError(f"{path} is a folder; with root=, give the manifest's own path")
    return _read_folder(path, layout, request, source.shards)


def _names_shards(path: str, request: Request) -> bool:
    return is_url(path) or is_pattern(path) or (is_file(path) and is_shard(path, request))


def _read_file(path: str, layout: str | None, request: Request) -> SampleTable:
    """Returns the table of a manifest, or of COCO's captions file."""
    if layout not in (None, "manifest", "coco"):
        raise SettingError(f"the {layout} layout is a folder, but {path} is a file")
    if path.lower().endswith(".toml"):
        raise SettingError(f"{path} describes a mix of folders, which only loaders.Loader takes")
    if layout is None and not path.lower().endswith(TABLE_ENDINGS):
        raise DatasetError(f"{path} is not a folder, a shard or a manifest ({', '.join(TABLE_ENDINGS)})")
    expected = manifest.expected_columns(request)
    if layout != "coco" and not path.lower().endswith(".json"):
        return manifest.manifest_table(read_table(path, expected, request.encoding), request)
    content = read_json_or_lines(path, request.encoding)
    if layout == "coco" or (layout is None and coco.holds_coco(content)):
        return coco.coco_table({path: content}, request)
    return manifest.manifest_table(columns_of_json(path, content, expected, request.encoding), request)


def _read_folder(path: str, layout: str | None, request: Request, shard_settings: Shards) -> SampleTable:
    """Returns the table of a folder's shards, or else of the best reading of its loose files."""
    if any(request.places.values()) and layout in (*PAIRED_LAYOUTS, "coco"):
        raise SettingError(f"the {layout} layout has no subfolders or columns to choose; leave those settings out")
    is_parallel = layout == "parallel" or (layout is None and parallel.names_subfolders(path, request))
    if is_parallel:
        listing = parallel.list_subfolders(path, request)
        if layout is None and (table := parallel.read_kohya_with_flat_folders(listing, request)):
            return table
    else:
        listing = Listing(path, request.extensions(request.first))

    archives = [] if layout or is_parallel else archives_in(listing)
    if archives and not listing.pictures:
        return shards_table(path, request, shard_settings)
    shards = shards_among(archives, listing, request)

    readings = list(_readings(listing, layout, is_parallel, request))
    if not request.held_out and (shards or has_training_part(listing, readings)):
        readings = list(map(unless_held_out, readings))
    if shards and prefers_shards(shards, readings, listing):
        return shards_table(path, request, shard_settings)
    if request.prefers_caption_files and not layout and (table := _with_caption_files(listing, readings, request)):
        return table
    if not any(reading.table or reading.refusal for reading in readings):
        if layout:
            raise DatasetError(f"{path} has no table that names its images; give the manifest's own path")
        parallel.list_subfolders(path, request)  # It raises, and names the subfolder that is missing.
    return best_table(readings, listing, request, has_archives=bool(archives))


def _readings(listing: Listing, layout: str | None, is_parallel: bool, request: Request) -> Iterator[Reading]:
    """Yields what each layout makes of a folder. Of two that are as good and agree, the earlier one is taken."""
    metadata_files = imagefolder.metadata_files(listing)
    if layout == "imagefolder" or (layout is None and metadata_files):
        yield imagefolder.read_imagefolder(listing, request)

    names_places = any(request.places.values())
    coco_files = coco.coco_files(listing) if layout is None and not names_places else []
    if layout == "coco" or coco_files:
        yield coco.read_coco(listing, request)

    paired = None
    if is_parallel:
        paired = parallel.read_parallel(listing, request)
    elif layout in (None, *PAIRED_LAYOUTS) and not names_places:
        paired = read_paired(listing, request, layout)
    if paired:
        yield paired

    if layout == "manifest":
        yield from manifest.read_manifests(listing, request, [])
    elif layout is None:
        used: list[Iterable[str]] = [metadata_files, coco_files]
        if paired and paired.table:
            used.append(paired.table.caption_files)
        yield from manifest.read_manifests(listing, request, used)


def _with_caption_files(listing: Listing, readings: Sequence[Reading], request: Request) -> SampleTable | None:
    """Returns the sidecar layout's table, if most pictures have a caption file and no other reading holds any out."""
    if listing.held_out or any(count_named_columns(reading, request) for reading in readings):
        return None
    for reading in readings:
        layout = reading.choice.get("layout")
        if reading.sureness == Sureness.USUAL and layout in PAIRED_LAYOUTS:
            if layout == "sidecar":
                return reading.table
            return read_paired(listing, request, "sidecar").table
    return None
