"""The record of a set: a hash of each key, and the arrangement. With it, a run can go on after samples are gone."""

from __future__ import annotations

import dataclasses
import io
import json
import logging
import os
import zipfile
from fractions import Fraction
from pathlib import Path
from typing import Any, Callable

import numpy as np

from loaders.errors import LoaderError, StateError, StorageError
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.locality import Locality
from loaders.plan.rest import shape_name
from loaders.plan.shares import Share
from loaders.resume.sets import KnownSet, Sketch
from loaders.storage.paths import exists
from loaders.storage.user_cache import cache_folder
from loaders.storage.writing import write_whole

log = logging.getLogger("loaders")

RECORD_VERSION = 1
_DAMAGE = OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile


@dataclasses.dataclass
class SetRecords:
    """They are written to the user's cache, and also looked for in `folders`."""

    folders: list[Path] = dataclasses.field(default_factory=list)

    def keep(self, sketch: Sketch, make: Callable[[], KnownSet]) -> None:
        """In the user's cache. A run does not depend on it, so a failure is only a warning."""
        try:
            self.copy(sketch, _own_folder(), make)
        except LoaderError as error:
            log.warning("%s; without a set's record, an epoch cannot be continued after samples are removed", error)

    def read(self, sketch: Sketch) -> KnownSet | None:
        """None if it is nowhere, or damaged."""
        for path in self._paths(sketch):
            try:
                return _read(path, sketch)
            except _DAMAGE as error:
                log.warning("%s is damaged, and is not used: %s", path, error)
        return None

    def copy(self, sketch: Sketch, folder: Path, make: Callable[[], KnownSet]) -> None:
        """`make` gives the set, should no record of it be found."""
        path = folder / file_name(sketch)
        try:
            if not exists(str(path)):
                found = self._paths(sketch)
                _write(path, found[0].read_bytes() if found else _as_bytes(sketch, make()))
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror or error}") from error

    def _paths(self, sketch: Sketch) -> list[Path]:
        paths = (folder / file_name(sketch) for folder in (*self.folders, _own_folder()))
        return [path for path in paths if exists(str(path))]


def file_name(sketch: Sketch) -> str:
    return f"set-v{RECORD_VERSION}-{sketch.name}.npz"


def _own_folder() -> Path:
    return cache_folder() / "sets"


def _write(path: Path, data: Any) -> None:
    os.makedirs(path.parent, exist_ok=True)
    write_whole(path, data)


def _as_bytes(sketch: Sketch, known: KnownSet) -> memoryview:
    """An .npz file, whose checksums show any damage."""
    buckets, locality, keys = known.arrangement.buckets, known.arrangement.locality, known.keys()
    facts = [
        [shape_name(each.shape), each.extras, each.pack_rows, [[str(s.repeats), len(s.samples)] for s in each.shares]]
        for each in buckets
    ]
    shares, kind = [share.samples for each in buckets for share in each.shares], "<i4" if len(keys) < 2**31 else "<i8"
    runs = locality.runs if locality else np.zeros(1, np.int32)
    run_starts = np.concatenate(([0], np.flatnonzero(runs[1:] != runs[:-1]) + 1))
    out = io.BytesIO()
    np.savez(
        out,
        facts=np.frombuffer(json.dumps({"name": sketch.name, "buckets": facts}).encode(), np.uint8),
        keys=keys.astype("<u8", copy=False),
        samples=np.concatenate(shares, dtype=kind, casting="unsafe"),
        runs=runs[run_starts],
        run_lengths=np.diff(run_starts, append=len(runs)).astype("<i4"),
    )
    return out.getbuffer()


def _read(path: Path, sketch: Sketch) -> KnownSet:
    with open(path, "rb") as file, np.load(file) as stored:
        facts, samples = json.loads(stored["facts"].tobytes()), stored["samples"]
        locality = Locality(stored["runs"].repeat(stored["run_lengths"]), sketch.window) if sketch.window else None
    if facts["name"] != sketch.name:
        raise ValueError("it is the record of another set")
    buckets, done = [], 0
    for shape, extras, pack_rows, saved in facts["buckets"]:
        first = done
        shares = tuple(Share(samples[done : (done := done + count)], Fraction(repeats)) for repeats, count in saved)
        buckets.append(Bucket(json.loads(shape), samples[first:done], shares, extras, pack_rows))

    def keys() -> np.ndarray:
        try:
            with open(path, "rb") as file, np.load(file) as stored:
                hashes: np.ndarray = stored["keys"]
                return hashes
        except _DAMAGE as error:
            raise StateError(f"{path} is damaged: {error}") from error

    return KnownSet(Arrangement(tuple(buckets), locality=locality), keys)
