"""The whole dataset's index on disk: a folder of flat columns, which are mapped into memory."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import xxhash

from loaders import system
from loaders.errors import DatasetError
from loaders.parallel.threads import watched, with_progress
from loaders.sources.account import skipped_from_json
from loaders.sources.shards.part import INDEX_VERSION, PLACE
from loaders.sources.strings import Strings
from loaders.storage.last_use import keep_in_use
from loaders.storage.privacy import Readers

_TYPES: dict[str, Any] = {"places": PLACE, "turn": "u1", "original": "<u4"}
_TYPES.update(dict.fromkeys(("shard", "run", "row", "header"), "<i4"))
_RUN_BYTES, _RUN_SAMPLES = 4 << 20, 64  # in a tar; a run of Parquet is a row group
_DESCRIPTION = "index.json"
_CHECKED_AT_ONCE = 8 << 20  # bytes
_SMALLEST_MAPPED = 2 << 20  # Each map keeps a file descriptor, and a mix may have hundreds of sources.


class Stored:
    """Pickles as its path, so other processes map the same pages."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        description = Path(folder, _DESCRIPTION)
        self.facts = json.loads(watched(str(description), description.read_bytes))
        self.facts["skipped"] = skipped_from_json(self.facts["skipped"])
        paths = {name: os.path.join(folder, name) for name in self.facts["checksums"]}
        self.maps = {name: watched(path, _map, path) for name, path in paths.items()}
        keep_in_use(self, [str(description)])

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Stored, (self.folder,)

    def is_whole(self) -> bool:
        facts = {name: value for name, value in self.facts.items() if name != "seal"}
        checksums = {name: _checksum(data) for name, data in self.maps.items()}
        return bool(self.facts["seal"] == _seal(facts) and checksums == facts["checksums"])

    def array(self, name: str) -> np.ndarray:
        return np.frombuffer(self.maps[name], _type_of(name))


class StoredStrings(Strings):
    """One of a stored index's columns of text. It pickles as its name, so other processes map the same pages."""

    def __init__(self, stored: Stored, name: str) -> None:
        self._origin = stored, name
        self.data = stored.maps[name]
        self.starts = stored.array(f"{name}.starts")

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredStrings, self._origin

    def digest(self) -> bytes:
        stored, name = self._origin
        return bytes.fromhex(stored.facts["checksums"][name])


def _type_of(name: str) -> Any:
    return _TYPES.get(name.rstrip("0123456789"), "<i8")


def open_stored(folder: str) -> Stored | None:
    """None if it is missing or damaged."""
    return watched(folder, _open_if_whole, folder)


def _open_if_whole(folder: str) -> Stored | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = Stored(folder)
        return stored if stored.is_whole() else None
    return None


def write_stored(
    folder: str, pieces: Iterable[Mapping[str, Any]], facts: dict[str, Any], is_parquet: bool, readers: Readers
) -> None:
    """Writes each shard's piece of the columns, and then `facts`, to which making the pieces may add.

    Only `readers` can enter the folder. One piece is in memory at a time. The draft has a name of its own, so it is
    safe where locks do not work.
    """
    draft = f"{folder}.{uuid.uuid4().hex}.draft"
    may_enter = (readers.file_mode & 0o444) >> 2
    os.makedirs(draft, readers.file_mode | may_enter)
    try:
        readers.restrict(draft)
        with contextlib.closing(_Writer(draft)) as writer:
            runs = size = 0
            for number, piece in enumerate(pieces):
                places = piece["places"]
                own = runs + _runs(places[:, 0], is_parquet)
                runs = int(own.max(initial=runs - 1)) + 1
                size += int(places["length"].sum())
                if runs >= 2**31:
                    raise DatasetError("the dataset has more than 2 billion runs of samples")
                for name, cells in {**piece, "shard": np.full(len(places), number), "run": own}.items():
                    writer.add(name, cells)
        facts.update(version=INDEX_VERSION, bytes=size, checksums=writer.checksums())
        with open(os.path.join(draft, _DESCRIPTION), "w", encoding="ascii") as file:
            json.dump({**facts, "seal": _seal(facts)}, file)
        _publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: str, folder: str) -> None:
    """A writer that did without the lock may get there first, and its index is as good."""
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
    """Appends to a file for each column. A column of text has a second one, of where each row starts."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[str, tuple[Any, Any]] = {}

    def add(self, name: str, cells: Sequence[str] | np.ndarray) -> None:
        if isinstance(cells, np.ndarray):
            self._write(name, np.ascontiguousarray(cells, _type_of(name)).tobytes())
            return
        packed = Strings(cells)
        starts = packed.starts[1:] + self._files[name][0].tell() if name in self._files else packed.starts
        self.add(f"{name}.starts", starts)
        self._write(name, packed.data)

    def checksums(self) -> dict[str, str]:
        return {name: digest.hexdigest() for name, (_, digest) in self._files.items()}

    def close(self) -> None:
        for file, _ in self._files.values():
            file.close()

    def _write(self, name: str, data: bytes) -> None:
        if name not in self._files:
            self._files[name] = open(os.path.join(self._folder, name), "wb"), xxhash.xxh3_128()  # noqa: SIM115
        file, digest = self._files[name]
        file.write(data)
        digest.update(data)


def _runs(places: np.ndarray, is_parquet: bool) -> np.ndarray:
    """Numbered from 0. Changing these would change users' order."""
    if is_parquet:
        begins = np.diff(places["group"], prepend=places["group"][:1]) != 0
    else:
        stretch = np.cumsum(places["length"], dtype=np.int64) // _RUN_BYTES
        begins = (np.diff(stretch, prepend=stretch[:1]) != 0) | (np.arange(len(places)) % _RUN_SAMPLES == 0)
        begins[:1] = False
    runs: np.ndarray = np.cumsum(begins)
    return runs


def _seal(facts: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def _checksum(data: Any) -> str:
    digest, view = xxhash.xxh3_128(), memoryview(data)
    for start in with_progress(range(0, len(view), _CHECKED_AT_ONCE), every=1):
        digest.update(view[start : start + _CHECKED_AT_ONCE])  # without the GIL, so a stalled page can be timed out
    return digest.hexdigest()


def _map(path: str) -> Any:
    with open(path, "rb") as file:
        is_large = os.fstat(file.fileno()).st_size >= _SMALLEST_MAPPED
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
