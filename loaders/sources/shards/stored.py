"""The whole dataset's index on disk: a folder of flat columns, which are mapped into memory, and a summary in JSON.

The columns have a row for each sample, in the shards' order:

- "shard", "row" and "run": the index of its shard, of its row in that shard's part, and of its run. A run is a stretch
  of samples that are read together.
- "places": the extent of each of its files.
- "turn" and "original": those columns of its part's geometry.
- "texts": its captions.
- "names0", "header0" and so on, for each slot: its file's name, and the index of its header in the summary.

"lost_names" and "lost_records" have a row for each skipped sample instead. A column of text has a second file,
"NAME.starts", of where each row starts.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, BinaryIO, Dict, Iterable, Iterator, Sequence, TypedDict, Union

import numpy as np
import xxhash

from loaders import system
from loaders.errors import DatasetError
from loaders.parallel.threads import watched, with_progress
from loaders.sources.account import Skipped, skipped_from_json
from loaders.sources.shards.part import EXTENT, INDEX_VERSION
from loaders.sources.strings import Strings
from loaders.storage.last_use import keep_in_use
from loaders.storage.privacy import Readers

_SUMMARY_FILE = "index.json"
_DTYPES: dict[str, Any] = {
    "places": EXTENT,
    "turn": "u1",
    "original": "<u4",
    "shard": "<i4",
    "run": "<i4",
    "row": "<i4",
    "header": "<i4",
}
_DTYPE_OF_STARTS = "<i8"
# The most that a run in a tar holds. A run of Parquet is a row group. Changing these would change users' order.
_RUN_BYTES = 4 << 20
_RUN_SAMPLES = 64
_BYTES_CHECKED_AT_ONCE = 8 << 20
_SMALLEST_MAPPED = 2 << 20  # Each map keeps a file descriptor, and a mix may have hundreds of sources.

Piece = Dict[str, Union[np.ndarray, Sequence[str]]]  # one shard's rows of each column


class Summary(TypedDict, total=False):
    """What an index says of the whole dataset. It is stored under these keys."""

    slots: list[str]
    headers: list[tuple[int, ...]]  # the distinct sizes and array headers
    held: list[int]  # each shard's samples, with those that are lost or have no caption
    columns: list[list[str]]  # each Parquet shard's column for each slot, or ""
    contents: dict[str, str]  # a Parquet shard's name -> a digest of its pictures
    metadata: dict[str, bool]  # each column of the dataset -> whether it is bulky, and stays in the shards
    classes: dict[str, list[str]]  # column -> the names of its classes
    spelled: dict[str, None]  # the columns that are text files in a tar
    names_splits: bool  # whether the folder of any picture may name a split
    is_turned: bool  # whether any picture has lost its orientation
    skipped: list[Skipped]
    notes: list[str]
    dropped: int  # the samples that the filters leave out
    has_dropped_training: bool  # whether some of those are for training, in a dataset that holds others out
    version: int
    bytes: int  # of all samples' files
    checksums: dict[str, str]  # of each file in the folder


class StoredIndex:
    """An index that is open. It pickles as its path, so other processes map the same pages."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        summary_file = Path(folder, _SUMMARY_FILE)
        content = json.loads(watched(str(summary_file), summary_file.read_bytes))
        self._seal = content.pop("seal")
        self.summary: Summary = content
        self.summary["skipped"] = skipped_from_json(content["skipped"])
        self.files: dict[str, mmap.mmap | bytes] = {}
        for name in self.summary["checksums"]:
            path = os.path.join(folder, name)
            self.files[name] = watched(path, _map_or_read, path)
        keep_in_use(self, [str(summary_file)])

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StoredIndex, (self.folder,)

    def is_valid(self) -> bool:
        """Whether the summary and every column match their checksums."""
        checksums = {name: _checksum(data) for name, data in self.files.items()}
        return self._seal == _seal(self.summary) and checksums == self.summary["checksums"]

    def array(self, name: str) -> np.ndarray:
        """Returns a column of numbers, flat."""
        return np.frombuffer(self.files[name], _dtype_of(name))

    def shard_rows(self) -> Iterator[tuple[int, int]]:
        """Returns where each shard's rows start and stop."""
        shard_count = len(self.summary["held"])
        edges = self.array("shard").searchsorted(np.arange(shard_count + 1)).tolist()
        return zip(edges, edges[1:])


class StoredStrings(Strings):
    """One of a stored index's columns of text. It pickles as its name, so other processes map the same pages."""

    def __init__(self, stored: StoredIndex, name: str) -> None:
        self._stored = stored
        self._name = name
        self.data = stored.files[name]
        self.starts = stored.array(f"{name}.starts")

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredStrings, (self._stored, self._name)

    def digest(self) -> bytes:
        return bytes.fromhex(self._stored.summary["checksums"][self._name])


def open_stored(folder: str) -> StoredIndex | None:
    """Returns the index in a folder, or None if it is missing or damaged."""
    return watched(folder, _open_if_valid, folder)


def _open_if_valid(folder: str) -> StoredIndex | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = StoredIndex(folder)
        if stored.is_valid():
            return stored
    return None


def _dtype_of(name: str) -> Any:
    return _DTYPES.get(name.rstrip("0123456789"), _DTYPE_OF_STARTS)


def _map_or_read(path: str) -> mmap.mmap | bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < _SMALLEST_MAPPED:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _seal(summary: Summary) -> str:
    """Returns the summary's own checksum."""
    return xxhash.xxh3_128_hexdigest(json.dumps(summary).encode())


def _checksum(data: mmap.mmap | bytes) -> str:
    digest = xxhash.xxh3_128()
    view = memoryview(data)
    for start in with_progress(range(0, len(view), _BYTES_CHECKED_AT_ONCE), every=1):
        # This gives up the GIL, so a page that stalls can be timed out.
        digest.update(view[start : start + _BYTES_CHECKED_AT_ONCE])
    return digest.hexdigest()


# Writing


def write_stored(folder: str, pieces: Iterable[Piece], summary: Summary, is_parquet: bool, readers: Readers) -> None:
    """Writes each shard's piece of the columns, and then the summary, to which making the pieces may add.

    Only `readers` can enter the folder. One piece is in memory at a time. The draft has a name of its own, so it is
    safe where locks do not work.
    """
    draft = f"{folder}.{uuid.uuid4().hex}.draft"
    os.makedirs(draft, readers.folder_mode)
    try:
        readers.restrict(draft)
        with contextlib.closing(_Writer(draft, is_parquet)) as writer:
            for shard, piece in enumerate(pieces):
                writer.add_piece(shard, piece)
        summary["version"] = INDEX_VERSION
        summary["bytes"] = writer.sample_bytes
        summary["checksums"] = {name: digest.hexdigest() for name, digest in writer.digests.items()}
        with open(os.path.join(draft, _SUMMARY_FILE), "w", encoding="ascii") as file:
            json.dump({**summary, "seal": _seal(summary)}, file)
        _publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: str, folder: str) -> None:
    """Renames a draft to `folder`, in place of a damaged index.

    A writer that did without the lock may get there first, and its index is as good.
    """
    for is_last_try in (False, True):
        try:
            return system.replace(draft, folder)
        except OSError:
            if open_stored(folder):
                return
            if is_last_try:
                raise
            shutil.rmtree(folder, ignore_errors=True)


class _Writer:
    """Appends pieces to the columns' files."""

    def __init__(self, folder: str, is_parquet: bool) -> None:
        self.sample_bytes = 0
        self.digests: dict[str, xxhash.xxh3_128] = {}
        self._folder = folder
        self._is_parquet = is_parquet
        self._run_count = 0
        self._files: dict[str, BinaryIO] = {}

    def add_piece(self, shard: int, piece: Piece) -> None:
        """Appends a shard's piece, and its rows of "shard" and "run"."""
        extents = np.asarray(piece["places"])
        runs = self._run_count + _runs(extents[:, 0], self._is_parquet)
        if len(runs):
            self._run_count = int(runs[-1]) + 1
        if self._run_count >= 2**31:
            raise DatasetError("the dataset has more than 2 billion runs of samples")
        self.sample_bytes += int(extents["length"].sum())
        for name, cells in {**piece, "shard": np.full(len(runs), shard), "run": runs}.items():
            if isinstance(cells, np.ndarray):
                self._add_numbers(name, cells)
            else:
                self._add_strings(name, Strings(cells))

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _add_numbers(self, name: str, cells: np.ndarray) -> None:
        self._append(name, np.ascontiguousarray(cells, _dtype_of(name)).tobytes())

    def _add_strings(self, name: str, strings: Strings) -> None:
        starts = strings.starts
        if name in self._files:  # The first start is there already, as the end of the last piece.
            starts = starts[1:] + self._files[name].tell()
        self._add_numbers(f"{name}.starts", starts)
        self._append(name, strings.data)

    def _append(self, name: str, data: bytes) -> None:
        if name not in self._files:
            self._files[name] = open(os.path.join(self._folder, name), "wb")  # noqa: SIM115
            self.digests[name] = xxhash.xxh3_128()
        self._files[name].write(data)
        self.digests[name].update(data)


def _runs(extents: np.ndarray, is_parquet: bool) -> np.ndarray:
    """Returns the run of each of a shard's samples, counted from 0, from the extents of their first files."""
    if is_parquet:
        begins_run = _changes(extents["group"])
    else:
        begins_run = _changes(np.cumsum(extents["length"], dtype=np.int64) // _RUN_BYTES)
        begins_run[_RUN_SAMPLES::_RUN_SAMPLES] = True
    return np.cumsum(begins_run)


def _changes(values: np.ndarray) -> np.ndarray:
    """Returns whether each value differs from the one before."""
    return np.diff(values, prepend=values[:1]) != 0
