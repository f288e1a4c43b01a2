"""The whole dataset's index on disk: a folder of flat columns, which are mapped into memory."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, Iterable, Sequence

import numpy as np
import xxhash

from loaders import system
from loaders.errors import DatasetError
from loaders.extras import is_installed_since
from loaders.parallel.threads import watched, with_progress
from loaders.sources.index import PathColumn, Skipped
from loaders.sources.layouts.img2dataset import RESHAPED_NOTE, TURNED_NOTE
from loaders.sources.shards.part import INDEX_VERSION, PLACE, Part
from loaders.sources.shards.selection import Selection
from loaders.storage.files import NOT_UNICODE
from loaders.storage.last_use import keep_in_use

_TYPES: dict[str, Any] = {"places": PLACE, "shard": "<i4", "run": "<i4", "row": "<i4", "size": "<i4", "turn": "u1"}
_TYPES.update(header="<i4", original="<u4")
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
        paths = {name: os.path.join(folder, name) for name in self.facts["checksums"]}
        self._maps = {name: watched(path, _map, path) for name, path in paths.items()}
        keep_in_use(self, [str(description)])

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Stored, (self.folder,)

    def is_whole(self) -> bool:
        facts = {name: value for name, value in self.facts.items() if name != "seal"}
        checksums = {name: _checksum(data) for name, data in self._maps.items()}
        return bool(self.facts["seal"] == _seal(facts) and checksums == facts["checksums"])

    def array(self, name: str) -> np.ndarray:
        return np.frombuffer(self._maps[name], _TYPES.get(name.rstrip("0123456789"), "<i8"))

    def words(self, name: str) -> PathColumn:
        digest = bytes.fromhex(self.facts["checksums"][name])
        return PathColumn.of_buffer(self._maps[name], self.array(f"{name}.starts"), digest)


def open_stored(folder: str) -> Stored | None:
    """None if it is missing or damaged."""
    return watched(folder, _open_if_whole, folder)


def _open_if_whole(folder: str) -> Stored | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = Stored(folder)
        is_outdated = any(is_installed_since(reason) for _, reason in stored.facts["skipped"])
        return stored if stored.is_whole() and not is_outdated else None
    return None


def write_stored(
    folder: str, where: str, parts: Iterable[tuple[str, Part]], slots: Sequence[str], selection: Selection
) -> None:
    """One part is in memory at a time. The draft has a name of its own, so it is safe where locks do not work."""
    draft = f"{folder}.{uuid.uuid4().hex}.draft"
    os.makedirs(draft)
    try:
        with contextlib.closing(_Writer(draft, slots)) as writer:
            for number, (name, part) in enumerate(parts):
                writer.add(number, name, part, *selection.apply(name, part))
            facts = writer.facts(selection.finish(where))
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
    def __init__(self, folder: str, slots: Sequence[str]) -> None:
        self._folder, self._slots = folder, list(slots)
        self._headers: dict[tuple[int, ...], int] = {}
        self._metadata: dict[str, None] = {}
        self._classes: dict[str, list[str]] = {}
        self._spelled: set[str] = set()
        self._legacy: list[str] = []
        self._files: dict[str, tuple[Any, Any]] = {}
        self._sizes: dict[tuple[int, int], int] = {}
        self._skipped: list[Skipped] = []
        self._notes: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._columns: list[list[str]] = []

    def add(self, number: int, shard: str, part: Part, rows: list[int], skipped: list[Skipped]) -> None:
        self._skipped += skipped
        self._notes.update(dict.fromkeys(part.notes))
        self._metadata.update(dict.fromkeys([*part.metadata, *part.unread]))
        self._classes, self._spelled = {**part.classes, **self._classes}, self._spelled.union(part.spelled)
        self._legacy += [f"{shard}/{name}" for name in part.legacy[:1]]
        # A shard's lists may be shorter than another's.
        own = {slot: part.entries.index(slot) for slot in self._slots if slot in part.entries}
        self._columns.append([part.columns[own[slot]] if slot in own else "" for slot in self._slots if part.columns])
        places, facts = np.zeros((len(rows), len(self._slots)), PLACE), part.facts[rows]
        for entry, slot in enumerate(self._slots):
            names = [part.names[row][own[slot]] if slot in own else "" for row in rows]
            self._write_words(f"names{entry}", [name and f"{shard}/{name}" for name in names])
            if slot in own:
                places[:, entry] = part.places[rows, own[slot]]
            if entry or slot in part.headers:
                headers = (tuple(part.headers[slot][row]) if slot in part.headers else () for row in rows)
                numbers = [self._headers.setdefault(header, len(self._headers)) for header in headers]
                self._write(f"header{entry}", np.array(numbers, _TYPES["header"]).tobytes())
        runs = _runs(places[:, 0], bool(part.columns)) + self._counts["runs"]
        if len(rows) and runs[-1] >= 2**31:
            raise DatasetError("the dataset has more than 2 billion runs of samples")
        sizes = [self._sizes.setdefault(size, len(self._sizes)) for size in map(tuple, facts[:, :2].tolist())]
        columns = {"places": places, "shard": [number] * len(rows), "run": runs, "size": sizes, "turn": facts[:, 2]}
        columns.update(row=rows, original=facts[:, 4:])
        for name, values in columns.items():
            self._write(name, np.asarray(values, _TYPES[name]).tobytes())
        self._write_words("texts", [json.dumps(part.texts[row]) for row in rows])
        self._counts.update(
            {
                "runs": int(runs[-1] - runs[0] + 1) if len(rows) else 0,
                "bytes": int(places["length"].sum()),
                "legacy": len(part.legacy),
                TURNED_NOTE: int((facts[:, 2] > 0).sum()),
                RESHAPED_NOTE: int(facts[:, 3].sum()),
            }
        )

    def facts(self, notes: list[str]) -> dict[str, Any]:
        counted = [f"{self._counts[note]:,} {note}" for note in (TURNED_NOTE, RESHAPED_NOTE) if self._counts[note]]
        if self._legacy:
            counted.append(NOT_UNICODE % f"{self._legacy[0]}, one of {self._counts['legacy']:,} such captions,")
        return {
            "version": INDEX_VERSION,
            "slots": self._slots,
            "headers": list(self._headers),
            "metadata": list(self._metadata),
            "classes": self._classes,
            "spelled": sorted(self._spelled),
            "columns": self._columns,
            "bytes": self._counts["bytes"],
            "sizes": list(self._sizes),
            "skipped": self._skipped,
            "notes": [*self._notes, *counted, *notes],
            "checksums": {name: digest.hexdigest() for name, (_, digest) in self._files.items()},
        }

    def close(self) -> None:
        for file, _ in self._files.values():
            file.close()

    def _write_words(self, name: str, words: Sequence[str]) -> None:
        data = "\0".join([*words, ""]).encode("utf-8", "surrogateescape")
        if name not in self._files:
            self._write(f"{name}.starts", bytes(8))
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0) + 1 + self._counts[name]
        self._write(f"{name}.starts", ends.astype("<i8").tobytes())
        self._write(name, data)
        self._counts[name] += len(data)

    def _write(self, name: str, data: bytes) -> None:
        if name not in self._files:
            self._files[name] = open(os.path.join(self._folder, name), "wb"), xxhash.xxh3_128()  # noqa: SIM115
        for take in (self._files[name][0].write, self._files[name][1].update):
            take(data)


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
