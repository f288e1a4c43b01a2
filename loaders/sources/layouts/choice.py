"""Chooses how a source is read: by its kind of path, and for a folder by each layout's evidence."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from loaders.errors import DamagedContent, DatasetError, NoCaptions, SettingError, Unclear
from loaders.sources.caption_reading import captions_of
from loaders.sources.captions import Captions
from loaders.sources.layouts import coco, imagefolder, manifest, parallel, records
from loaders.sources.layouts.custom import custom_table
from loaders.sources.layouts.paired import PAIRED_LAYOUTS, read_paired
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, extension_of
from loaders.sources.request import Request
from loaders.sources.select.lookup import Lookup
from loaders.sources.shards.locate import SHARD_ENDINGS, is_pattern
from loaders.sources.shards.opening import is_shard, shards_table
from loaders.sources.source import Source
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json_or_lines
from loaders.sources.tables.read import TABLE_ENDINGS, columns_of_json, read_table
from loaders.storage.paths import exists, is_file, is_folder
from loaders.storage.urls import absolute, is_url

_CAPTIONS_COMPARED = 20
_SHARDS_TRIED = 20
_SHARD_EXTENSIONS = sorted(set(map(extension_of, SHARD_ENDINGS)))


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
    if layout is None and records.is_saved_dataset(path):
        return records.saved_dataset_table(path, request)
    if request.root is not None:
        raise SettingError(f"{path} is a folder; with root=, give the manifest's own path")
    return _read_folder(path, layout, source, request)


def _names_shards(path: str, request: Request) -> bool:
    return is_url(path) or is_pattern(path) or (is_file(path) and is_shard(path, request))


def _read_file(path: str, layout: str | None, request: Request) -> SampleTable:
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
        return coco.coco_table(path, content, request)
    return manifest.manifest_table(columns_of_json(path, content, expected, request.encoding), request)


def _read_folder(path: str, layout: str | None, source: Source, request: Request) -> SampleTable:
    has_places = any(request.places.values())
    if has_places and layout in (*PAIRED_LAYOUTS, "coco"):
        raise SettingError(f"the {layout} layout has no subfolders or columns to choose; leave those settings out")
    is_parallel = layout == "parallel" or (layout is None and parallel.names_subfolders(path, request))
    listing = (
        parallel.list_subfolders(path, request) if is_parallel else Listing(path, request.extensions(request.first))
    )
    if is_parallel and layout is None and (table := parallel.read_kohya_with_flat_folders(listing, request)):
        return table
    # A published set of shards often has a picture or two for its page.
    shards = [] if layout or is_parallel else sorted(filter(_may_be_shard, listing.others(*_SHARD_EXTENSIONS)))
    has_shards = len(shards) >= max(1, len(listing.pictures))
    if has_shards and not listing.pictures:
        return shards_table(path, request, source.shards)

    readings = list(_readings(listing, layout, is_parallel, request))
    if has_shards and any(is_shard(f"{path}/{name}", request) for name in shards[:_SHARDS_TRIED]):
        loose = [reading.choice for reading in readings if reading.sureness > Sureness.NAMES and not reading.refusal]
        if not loose:
            return shards_table(path, request, source.shards)
        raise Unclear(f"{path} holds both shards and captioned pictures", {"layout": "shards"}, *loose)
    if request.prefers_caption_files and not layout and (table := _with_caption_files(listing, readings, request)):
        return table
    if not any(reading.table or reading.refusal for reading in readings):
        if layout:
            raise DatasetError(f"{path} has no table that names its images; give the manifest's own path")
        parallel.list_subfolders(path, request)  # It names the subfolder that is missing.
    other_choices = [{"layout": "shards"}] if shards else []
    return _best(path, readings, request, other_choices)


def _with_caption_files(listing: Listing, readings: Sequence[Reading], request: Request) -> SampleTable | None:
    """Returns the sidecar layout's table, if most pictures have a caption file and no other reading holds any out."""
    if listing.held_out or any(_named_columns(reading, request) for reading in readings):
        return None
    for table, sureness, choice, *_ in readings:
        if sureness == Sureness.USUAL and choice.get("layout") in PAIRED_LAYOUTS:
            return table if choice["layout"] == "sidecar" else read_paired(listing, request, "sidecar").table
    return None


def _may_be_shard(path: str) -> bool:
    return path.lower().endswith(SHARD_ENDINGS) and "metadata." not in path


def _readings(listing: Listing, layout: str | None, is_parallel: bool, request: Request) -> Iterator[Reading]:
    """Yields what each layout makes of a folder. Of two that are as good and agree, the earlier one is taken."""
    has_places = any(request.places.values())
    metadata = imagefolder.metadata_files(listing)
    captions = [] if has_places or layout not in (None, "coco") else coco.coco_files(listing)
    used: Iterable[str] = [] if layout else [*metadata, *captions]
    if layout == "imagefolder" or (layout is None and metadata):
        yield imagefolder.read_imagefolder(listing, request)
    if layout == "coco" or captions:
        yield coco.read_coco(listing, request)
    if is_parallel or (layout in (None, *PAIRED_LAYOUTS) and not has_places):
        paired = parallel.read_parallel(listing, request) if is_parallel else read_paired(listing, request, layout)
        used = itertools.chain(used, paired.table.caption_files if paired.table else ())
        yield paired
    if layout in (None, "manifest"):
        yield from manifest.read_manifests(listing, request, used)


def _best(path: str, readings: Sequence[Reading], request: Request, other_choices: list[Any]) -> SampleTable:
    """Returns the best reading's table. It stops if that one will not do, or if another is as good and differs."""
    readings = [reading for reading in readings if reading.table is not None or reading.refusal]
    ranks = _ranks(readings, request)
    if not max(ranks).counts:
        raise _all_refusals(readings, other_choices)
    peers = [reading for reading, rank in zip(readings, ranks) if rank == max(ranks)]
    best = max(peers, key=lambda reading: (reading.is_declared, _covered(reading) if peers[1:] else 0))
    if best.refusal:
        raise best.refusal
    assert best.table is not None
    for peer in peers:
        if peer is not best and peer.table and _contradicts(peer, best, request):
            names = " and ".join(
                str(each.choice.get("path") or f"the {each.choice['layout']} layout") for each in (best, peer)
            )
            raise Unclear(
                f"{path} can be read in two ways, which give other samples or captions: {names}",
                best.choice,
                peer.choice,
            )
    return best.table


class _Rank(NamedTuple):
    """How good a reading is. Earlier fields weigh more."""

    counts: bool  # It loads, or its captions are so sure that its refusal must not be passed over.
    named_columns: int
    sureness: Sureness


def _ranks(readings: Sequence[Reading], request: Request) -> list[_Rank]:
    without_table = [each.sureness for each in readings if each.table and not each.table.columns]
    ranks = []
    for reading in readings:
        sureness = reading.sureness
        if reading.is_declared and not sureness:  # The dataset's own metadata, with no usual column of captions.
            if reading.table:
                sureness = max(without_table, default=Sureness.NONE)  # It takes those readings' caption files.
            elif not isinstance(reading.refusal, NoCaptions):
                sureness = Sureness.USUAL  # It is broken, which the user must hear of.
        counts = reading.refusal is None or sureness > Sureness.NAMES
        named_columns = _named_columns(reading, request) if len(readings) > 1 else 0
        ranks.append(_Rank(counts, named_columns, sureness))
    return ranks


def _named_columns(reading: Reading, request: Request) -> int:
    """Counts the columns that the user asks for, and that this reading has. One that tells the splits counts too."""
    if reading.table is None:
        return 0
    lookup = Lookup(reading.table)
    has_splits = bool(lookup.own and not request.held_out and lookup.own.name_of("split"))
    has_text = request.text is not None and reading.table.has_captions
    return has_splits + sum(
        bool(lookup.stored(name)) or (has_text and name == request.text) for name in request.columns
    )


def _covered(reading: Reading) -> int:
    """Counts the pictures that a reading gives captions."""
    return len(set(reading.table.names.take(reading.table.usable()))) if reading.table else 0


def _contradicts(peer: Reading, best: Reading, request: Request) -> bool:
    """Whether a reading covers as many pictures as the best one but captions them otherwise, or covers others."""
    tables: Any = best.table, peer.table
    rows = [dict(zip(table.names.take(table.usable()), table.usable().tolist())) for table in tables]
    shared = sorted(rows[0].keys() & rows[1].keys())
    if not shared:
        return bool(rows[1] and tables[0].columns and tables[1].columns and peer.sureness)
    if not request.reads_text or len(rows[1]) < len(rows[0]):
        return False
    tried = shared[:: 1 + len(shared) // _CAPTIONS_COMPARED]
    return any(_differ(*(_captions(table, own[name]) for table, own in zip(tables, rows))) for name in tried)


def _captions(table: SampleTable, row: int) -> list[str]:
    try:
        return [" ".join(caption.split()) for caption in captions_of(table, row, Captions(missing="empty"))]
    except DamagedContent:
        return []


def _differ(one: list[str], other: list[str]) -> bool:
    return bool(one and other) and set(one).isdisjoint(other) and " ".join(one) != " ".join(other)


def _all_refusals(readings: Sequence[Reading], other_choices: list[Any]) -> DatasetError:
    """Joins what each layout lacks, and all that would load the folder, into one error."""
    refusals: Any = [reading.refusal for reading in readings]
    message = ". Also, ".join(refusal.args[0] for refusal in refusals)
    choices = [*(choice for refusal in refusals for choice in getattr(refusal, "choices", ())), *other_choices]
    lacking = [refusal for refusal in refusals if isinstance(refusal, NoCaptions)]
    if not lacking:
        return Unclear(message, *choices)
    error = NoCaptions(message, *choices)
    error.may_have_some = any(refusal.may_have_some for refusal in lacking)
    return error
