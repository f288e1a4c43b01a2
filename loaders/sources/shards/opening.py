"""Finds shards' stored index, or builds it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from typing import Any, Iterator

import xxhash

from loaders.errors import DatasetError, NoCaptions, SettingError, StorageError
from loaders.parallel.cpus import default_workers
from loaders.parallel.spread import on_threads
from loaders.sources.index import Skipped
from loaders.sources.reasons import NO_CAPTION, UNCAPTIONED_HINT, summarize
from loaders.sources.request import Request
from loaders.sources.shards.columns import shard_table
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.index import ShardIndex, shard_index
from loaders.sources.shards.locate import REQUESTS_AT_ONCE, Located, locate_shards
from loaders.sources.shards.part import INDEX_VERSION, ordered_slots
from loaders.sources.shards.reader import Reader
from loaders.sources.shards.scanning import Scan, scan_missing
from loaders.sources.shards.selection import Selection, describe_selection
from loaders.sources.shards.settings import Shards
from loaders.sources.shards.stored import Stored, open_stored, write_stored
from loaders.storage.last_use import mark_used
from loaders.storage.locks import taking_turns
from loaders.storage.paths import exists
from loaders.storage.shard_file import ShardFile
from loaders.storage.user_cache import cache_folder

_FEWEST_RUNS_MIXED = 16


def open_shards(path: str, request: Request, settings: Shards) -> ShardIndex:
    if request.root is not None:
        raise SettingError("shards hold their own files, so root= cannot apply to them")
    located = locate_shards(path, settings, request)
    stored, scans = _stored_index(located, request, settings)
    skipped = (*located.skipped, *map(Skipped._make, stored.facts["skipped"]))
    runs = stored.array("run")
    if not len(runs):
        own = skipped[len(located.skipped) :]
        detail = f". {own[0].path}: {own[0].reason}" if own else ""
        hint = UNCAPTIONED_HINT * any(reason == NO_CAPTION for _, reason in own)
        raise (NoCaptions if hint else DatasetError)(
            f"{located.root} has no usable sample: {summarize(own) or 'its shards are empty'}{detail}{hint}"
        )
    spool = os.path.expanduser(settings.spool) if settings.spool else None
    fetcher = Fetcher(Reader(stored, located.shards), spool, int(settings.spool_size))
    window = max(settings.window, _FEWEST_RUNS_MIXED * len(runs) // (int(runs[-1]) + 1))
    index = shard_index(fetcher, stored.facts.get("slots") or list(request.places), located.root)
    table = shard_table(stored, scans, located.root, request.columns) if "metadata" in stored.facts else None
    notes = (*located.notes, *stored.facts["notes"])
    return dataclasses.replace(index, skipped=skipped, notes=notes, window=window, records=table)


def _stored_index(located: Located, request: Request, settings: Shards) -> tuple[Stored, list[Scan]]:
    """Every name here follows from the shards' stamps and the settings, never from where the shards are."""
    folder = os.path.abspath(os.path.expanduser(settings.index or cache_folder() / "indexes"))
    # With replacement captions, the shards need none of their own. A tar's are read in any case.
    keep_uncaptioned = request.keep_uncaptioned or settings.captions is not None
    is_parquet, selection = located.shards[0].is_parquet, describe_selection(settings, request.keep_uncaptioned)
    scanned = dataclasses.replace(request, keep_uncaptioned=keep_uncaptioned)
    wanted = [list(request.places.items()), request.text], is_parquet and keep_uncaptioned
    further = request.beyond_places(), request.rules, is_parquet and request.reads_text
    stamps = list(on_threads(_stamps, located.shards, REQUESTS_AT_ONCE))
    earlier = [_name("shard", 1, stamp, *wanted) for stamp, _ in stamps]
    names = [_name("shard", INDEX_VERSION, stamp, *wanted, *further) for _, stamp in stamps]
    paths = [
        os.path.join(folder, _name("set", version, [shard.name for shard in located.shards], each, selection))
        for version, each in ((1, earlier), (INDEX_VERSION, names))
    ]
    # Version 1 kept too little for columns, and knew of nothing but pictures.
    is_plain = not (request.columns and set(request.columns) != {request.text}) and not request.beyond_places()
    is_plain = is_plain and request.reads_text
    scans = [
        Scan(shard, scanned, f"{folder}/{name}.npz", f"{folder}/{old}.npz" if is_plain else None)
        for shard, name, old in zip(located.shards, names, earlier)
    ]
    if is_plain and any(exists(scan.earlier or "") for scan in scans):
        paths[1] += "-from-v1"
    stored = (is_plain and open_stored(paths[0])) or open_stored(paths[1])
    if not stored:
        with _writing_to(folder):
            chosen = Selection(
                settings, request.keep_uncaptioned
            )  # This comes first, so that a bad table fails at once.
            scan_missing(scans, default_workers(processes=True), settings.ray)
            with taking_turns(f"{paths[1]}.lock"):
                if open_stored(paths[1]) is None:
                    met = {slot for scan in scans if request.unaligned for slot in scan.part().entries}
                    parts = ((scan.shard.name, scan.part()) for scan in scans)
                    write_stored(paths[1], located.root, parts, ordered_slots(request, met), chosen)
            stored = Stored(paths[1])
    # The parts are what spares a second reading when a shard is added, so they are in use too.
    mark_used([path for scan in scans for path in (scan.path, scan.earlier) if path])
    return stored, scans


def _stamps(shard: ShardFile) -> tuple[str, str]:
    """Version 1 knew some stores' objects by another field."""
    first, second = shard.stamps()
    etag = shard.remote and shard.remote.passed_over_etags.get(shard.location)
    return dataclasses.replace(shard, version=etag).stamps()[0] if etag else first, second


def _name(kind: str, version: int, *facts: Any) -> str:
    return f"{kind}-v{version}-{xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())}"


@contextlib.contextmanager
def _writing_to(folder: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write the index in {folder}: {error.strerror or error}; choose another folder with Shards(index=)"
        ) from error
