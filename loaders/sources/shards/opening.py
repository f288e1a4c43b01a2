"""Finds shards' stored index, or builds it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from typing import Any, Iterator

import xxhash

from loaders.errors import DatasetError, SettingError, StorageError
from loaders.parallel.cpus import default_workers
from loaders.parallel.spread import on_threads
from loaders.sources.index import Skipped
from loaders.sources.layouts.request import Request
from loaders.sources.reasons import NO_CAPTION, UNCAPTIONED_HINT, summarize
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.index import ShardIndex, shard_index
from loaders.sources.shards.locate import REQUESTS_AT_ONCE, Located, locate_shards
from loaders.sources.shards.part import INDEX_VERSION
from loaders.sources.shards.reader import Reader
from loaders.sources.shards.scanning import Scan, scan_missing
from loaders.sources.shards.selection import Selection, describe_selection
from loaders.sources.shards.settings import Shards
from loaders.sources.shards.stored import Stored, open_stored, write_stored
from loaders.storage.locks import locked
from loaders.storage.shard_file import ShardFile
from loaders.storage.user_cache import cache_folder

_FEWEST_RUNS_MIXED = 16


def open_shards(path: str, request: Request, settings: Shards) -> ShardIndex:
    if request.root is not None:
        raise SettingError("shards hold their own files, so root= cannot apply to them")
    located = locate_shards(path, settings)
    stored = _stored_index(located, request, settings)
    skipped = (*located.skipped, *map(Skipped._make, stored.facts["skipped"]))
    runs = stored.array("run")
    if not len(runs):
        own = skipped[len(located.skipped) :]
        detail = f". {own[0].path}: {own[0].reason}" if own else ""
        hint = UNCAPTIONED_HINT * any(reason == NO_CAPTION for _, reason in own)
        raise DatasetError(
            f"{located.root} has no usable sample: {summarize(own) or 'its shards are empty'}{detail}{hint}"
        )
    spool = os.path.expanduser(settings.spool) if settings.spool else None
    fetcher = Fetcher(Reader(stored, located.shards), spool, int(settings.spool_size))
    window = max(settings.window, _FEWEST_RUNS_MIXED * len(runs) // (int(runs[-1]) + 1))
    return shard_index(
        fetcher, list(request.places), located.root, skipped, (*located.notes, *stored.facts["notes"]), window
    )


def _stored_index(located: Located, request: Request, settings: Shards) -> Stored:
    """Every name here follows from the shards' stamps and the settings, never from where the shards are."""
    folder = os.path.abspath(os.path.expanduser(settings.index or cache_folder() / "indexes"))
    # With replacement captions, the shards need none of their own.
    scanned = dataclasses.replace(request, keep_uncaptioned=request.keep_uncaptioned or settings.captions is not None)
    stamps = list(on_threads(ShardFile.stamp, located.shards, REQUESTS_AT_ONCE))
    wanted = [list(request.places.items()), request.text]
    names = [
        _name("shard", stamp, wanted, shard.is_parquet and scanned.keep_uncaptioned)
        for shard, stamp in zip(located.shards, stamps)
    ]
    selection = describe_selection(settings, request.keep_uncaptioned)
    path = os.path.join(folder, _name("set", [shard.name for shard in located.shards], names, selection))
    stored = open_stored(path)
    if stored is None:
        scans = [
            Scan(shard, scanned, os.path.join(folder, f"{name}.npz")) for shard, name in zip(located.shards, names)
        ]
        with _writing_to(folder):
            chosen = Selection(settings, request.keep_uncaptioned)  # first, so that a bad table fails at once
            scan_missing(scans, default_workers(processes=True), settings.ray)
            with locked(f"{path}.lock"):
                if open_stored(path) is None:
                    write_stored(path, located.root, ((scan.shard.name, scan.part()) for scan in scans), chosen)
            stored = Stored(path)
    return stored


def _name(kind: str, *facts: Any) -> str:
    return f"{kind}-v{INDEX_VERSION}-{xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())}"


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
