"""An `Index` whose samples lie in shards."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any, Iterator, Mapping

import numpy as np
import xxhash

from loaders.cpus import default_workers
from loaders.errors import DatasetError, SettingError, StorageError
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.layouts.request import Request
from loaders.sources.reasons import NO_CAPTION, UNCAPTIONED_HINT, summarize
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.locate import REQUESTS_AT_ONCE, Located, locate_shards
from loaders.sources.shards.part import INDEX_VERSION
from loaders.sources.shards.reader import Reader
from loaders.sources.shards.scanning import Scan, scan_missing
from loaders.sources.shards.selection import Selection, describe_selection
from loaders.sources.shards.settings import Shards
from loaders.sources.shards.stored import Stored, open_stored, write_stored
from loaders.spread import spread_locally
from loaders.storage.locks import locked
from loaders.storage.shard_file import ShardFile
from loaders.storage.user_cache import cache_folder

_FEWEST_RUNS_MIXED = 16


@dataclass(frozen=True)
class ShardIndex(Index):
    """Its paths are a shard's name, a slash, and a member's name or a row's number."""

    fetcher: Any = None
    window: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _index, (self.fetcher, list(self.files), self.root, self.skipped, self.notes, self.window)

    @property
    def reader(self) -> Reader:
        reader: Reader = self.fetcher.reader
        return reader

    @property
    def runs(self) -> np.ndarray:
        return self.reader.stored.array("run")

    @property
    def reads_ahead(self) -> bool:
        """A local tar is read where it lies."""
        return bool(self.reader.shards[0].remote or self.reader.shards[0].is_parquet)

    def sizes(self) -> tuple[list[tuple[int, int]], np.ndarray]:
        """The distinct upright sizes, and each sample's number among them."""
        return list(map(tuple, self.reader.stored.facts["sizes"])), self.reader.stored.array("size")

    def read(self, sample: int, name: str, path: str) -> bytes:
        entry = list(self.files).index(name)
        data: bytes = (self.fetcher if self.reads_ahead else self.reader).read(sample, entry)
        return data

    def version(self, sample: int) -> str:
        return f"{self.keys[sample]} {self.reader.places['checksum'][sample].tolist()}"

    def flattened(self) -> Index:
        if list(self.files) != ["image"]:
            raise SettingError("this interface takes one image from each sample; name one with images=")
        return self


class _Turns(Mapping[int, int]):
    """A column of EXIF values, where 0 is none."""

    def __init__(self, column: np.ndarray) -> None:
        self._column = column

    def __contains__(self, row: Any) -> bool:
        return bool(self._column.item(row))

    def __getitem__(self, row: int) -> int:
        if row not in self:
            raise KeyError(row)
        return int(self._column.item(row))

    def __iter__(self) -> Iterator[int]:
        return map(int, np.flatnonzero(self._column))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._column))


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
    return _index(
        fetcher, list(request.places), located.root, skipped, (*located.notes, *stored.facts["notes"]), window
    )


def _index(
    fetcher: Fetcher, entries: list[str], root: str, skipped: tuple[Skipped, ...], notes: tuple[str, ...], window: int
) -> ShardIndex:
    stored, shards = fetcher.reader.stored, fetcher.reader.shards
    return ShardIndex(
        root,
        {name: stored.words(f"names{entry}") for entry, name in enumerate(entries)},
        PathColumn.blank(len(fetcher.reader.shard_of)),
        skipped,
        stored.words("texts"),
        orientations=_Turns(stored.array("turn")),
        layout="parquet" if shards[0].is_parquet else "webdataset",
        notes=notes,
        metadata=tuple(shard.name for shard in shards),
        fetcher=fetcher,
        window=window,
    )


def _stored_index(located: Located, request: Request, settings: Shards) -> Stored:
    """Every name here follows from the shards' stamps and the settings, never from where the shards are."""
    folder = os.path.abspath(os.path.expanduser(settings.index or cache_folder() / "indexes"))
    # With replacement captions, the shards need none of their own.
    scanned = Request(request.places, request.text, None, request.keep_uncaptioned or settings.captions is not None)
    stamps = spread_locally(ShardFile.stamp, located.shards, REQUESTS_AT_ONCE, processes=False)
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
