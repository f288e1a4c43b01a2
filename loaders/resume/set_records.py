"""The record of a set: a hash of each key, and the arrangement. With it, a run can go on after samples are gone."""

from __future__ import annotations

import io
import json
import logging
import os
import zipfile
import zlib
from fractions import Fraction
from pathlib import Path
from typing import Callable

import numpy as np

from loaders.errors import LoaderError, StorageError
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.locality import Locality
from loaders.plan.rest import shape_name
from loaders.plan.shares import Share
from loaders.resume.sets import KnownSet, Sketch
from loaders.storage.numpy_files import despite_parser_race
from loaders.storage.paths import exists
from loaders.storage.user_cache import cache_folder
from loaders.storage.writing import write_whole

log = logging.getLogger("loaders")

RECORD_VERSION = 1
_DAMAGE = OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error


class SetRecords:
    """Writes records to the user's cache, and also looks for them in `folders`. A damaged one counts as absent."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self._kept: set[str] = set()

    def keep(self, sketch: Sketch, make: Callable[[], KnownSet]) -> None:
        """Has a set's record in the user's cache. A run does not depend on it, so a failure is only a warning."""
        if sketch.name in self._kept:
            return
        self._kept.add(sketch.name)
        try:
            self.copy(sketch, _own_folder(), make)
        except LoaderError as error:
            log.warning("%s; without a set's record, an epoch cannot be continued after samples are removed", error)

    def copy(self, sketch: Sketch, folder: Path, make: Callable[[], KnownSet]) -> None:
        """Has a set's record in a folder. `make` gives the set, should no record of it be found."""
        path = folder / file_name(sketch)
        if _is_sound(path, sketch):
            return
        found = self._find(sketch)
        try:
            os.makedirs(folder, exist_ok=True)
            write_whole(path, found.read_bytes() if found else _as_bytes(sketch, make()))
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror or error}") from error

    def read(self, sketch: Sketch) -> KnownSet | None:
        found = self._find(sketch)
        return _read(found, sketch) if found else None

    def _find(self, sketch: Sketch) -> Path | None:
        paths = (folder / file_name(sketch) for folder in (*self.folders, _own_folder()))
        return next((path for path in paths if _is_sound(path, sketch)), None)


def file_name(sketch: Sketch) -> str:
    return f"set-v{RECORD_VERSION}-{sketch.name}.npz"


def _own_folder() -> Path:
    return cache_folder() / "sets"


def _is_sound(path: Path, sketch: Sketch) -> bool:
    """Whether a file is this set's record, and all its checksums fit."""
    if not exists(str(path)):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
        return is_whole and json.loads(_array(path, "facts").tobytes())["name"] == sketch.name
    except _DAMAGE:
        return False


def _as_bytes(sketch: Sketch, known: KnownSet) -> bytes:
    """Returns an .npz file."""
    buckets = known.arrangement.buckets
    locality = known.arrangement.locality
    keys = known.keys()
    facts = [
        [shape_name(each.shape), each.extras, each.pack_rows, [[str(s.repeats), len(s.samples)] for s in each.shares]]
        for each in buckets
    ]
    shares = [share.samples for each in buckets for share in each.shares]
    runs = locality.runs if locality else np.zeros(1, np.int32)
    run_starts = np.concatenate(([0], np.flatnonzero(runs[1:] != runs[:-1]) + 1))
    out = io.BytesIO()
    np.savez(
        out,
        facts=np.frombuffer(json.dumps({"name": sketch.name, "buckets": facts}).encode(), np.uint8),
        keys=keys.astype("<u8", copy=False),
        samples=np.concatenate(shares, dtype="<i4" if len(keys) < 2**31 else "<i8", casting="unsafe"),
        runs=runs[run_starts],
        run_lengths=np.diff(run_starts, append=len(runs)).astype("<i4"),
    )
    return out.getvalue()


def _read(path: Path, sketch: Sketch) -> KnownSet:
    """Reads a sound record. Its keys are read only if they are needed."""
    samples = _array(path, "samples")
    buckets = []
    done = 0
    for shape, extras, pack_rows, saved in json.loads(_array(path, "facts").tobytes())["buckets"]:
        first = done
        shares = []
        for repeats, count in saved:
            shares.append(Share(samples[done : done + count], Fraction(repeats)))
            done += count
        buckets.append(Bucket(json.loads(shape), samples[first:done], tuple(shares), extras, pack_rows))
    locality = None
    if sketch.window:
        locality = Locality(_array(path, "runs").repeat(_array(path, "run_lengths")), sketch.window)
    return KnownSet(Arrangement(tuple(buckets), locality=locality), lambda: _array(path, "keys"))


def _array(path: Path, name: str) -> np.ndarray:
    def read() -> np.ndarray:
        with open(path, "rb") as file, np.load(file) as stored:
            return np.asarray(stored[name])

    try:
        return despite_parser_race(read)
    except _DAMAGE as error:
        raise StorageError(f"cannot read {path}: {error}") from error
