"""The record of a set: a hash of each key, and the arrangement. With it, a run can go on after samples are gone.

A record is an .npz file of these arrays:

| Name | Content |
|---|---|
| `facts` | JSON: the set's name, and each bucket as [shape, extras, pack rows, each share's [repeats, size]] |
| `keys` | A hash of each sample's key |
| `samples` | The samples of all shares, one share after another |
| `runs`, `run_lengths` | `Locality.runs`, with each stretch of equal values stored once |
"""

from __future__ import annotations

import io
import json
import logging
import os
import zipfile
import zlib
from fractions import Fraction
from pathlib import Path
from typing import Any, Callable

import numpy as np

from loaders.errors import LoaderError, StorageError
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.locality import Locality
from loaders.plan.rest import shape_name
from loaders.plan.shares import Share
from loaders.resume.sets import KnownSet, SetDescription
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
        self._kept: set[str] = set()  # the names of the sets that `keep` has been called for

    def keep(self, description: SetDescription, make: Callable[[], KnownSet]) -> None:
        """Puts a set's record in the user's cache, once. A run does not depend on it, so a failure only warns."""
        if description.name in self._kept:
            return
        self._kept.add(description.name)
        try:
            self.copy(description, _folder_in_user_cache(), make)
        except LoaderError as error:
            log.warning("%s; without a set's record, an epoch cannot be continued after samples are removed", error)

    def copy(self, description: SetDescription, folder: Path, make: Callable[[], KnownSet]) -> None:
        """Puts a set's record in a folder, unless it is there. `make` gives the set if no record of it is found."""
        path = folder / file_name(description)
        if _is_valid(path, description):
            return
        existing = self._find(description)
        try:
            os.makedirs(folder, exist_ok=True)
            write_whole(path, existing.read_bytes() if existing else _as_bytes(description, make()))
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror or error}") from error

    def read(self, description: SetDescription) -> KnownSet | None:
        """Returns a set from its record, or None if there is no valid one."""
        existing = self._find(description)
        return _read(existing, description) if existing else None

    def _find(self, description: SetDescription) -> Path | None:
        """Returns the path of the first valid record of a set, if there is one."""
        paths = (folder / file_name(description) for folder in (*self.folders, _folder_in_user_cache()))
        return next((path for path in paths if _is_valid(path, description)), None)


def file_name(description: SetDescription) -> str:
    return f"set-v{RECORD_VERSION}-{description.name}.npz"


def _folder_in_user_cache() -> Path:
    return cache_folder() / "sets"


def _is_valid(path: Path, description: SetDescription) -> bool:
    """Whether a file is this set's record, and all its checksums fit."""
    if not exists(str(path)):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
        return is_whole and _read_facts(path)["name"] == description.name
    except _DAMAGE:
        return False


def _as_bytes(description: SetDescription, known: KnownSet) -> bytes:
    """Returns the content of a set's record."""
    buckets = known.arrangement.buckets
    locality = known.arrangement.locality
    keys = known.keys()
    facts = {"name": description.name, "buckets": list(map(_bucket_facts, buckets))}
    shares = [share.samples for bucket in buckets for share in bucket.shares]
    runs = locality.runs if locality else np.zeros(1, np.int32)
    run_starts = np.concatenate(([0], np.flatnonzero(runs[1:] != runs[:-1]) + 1))
    out = io.BytesIO()
    np.savez(
        out,
        facts=np.frombuffer(json.dumps(facts).encode(), np.uint8),
        keys=keys.astype("<u8", copy=False),
        samples=np.concatenate(shares, dtype="<i4" if len(keys) < 2**31 else "<i8", casting="unsafe"),
        runs=runs[run_starts],
        run_lengths=np.diff(run_starts, append=len(runs)).astype("<i4"),
    )
    return out.getvalue()


def _bucket_facts(bucket: Bucket) -> list[Any]:
    shares = [[str(share.repeats), len(share.samples)] for share in bucket.shares]
    return [shape_name(bucket.shape), bucket.extras, bucket.pack_rows, shares]


def _read_facts(path: Path) -> Any:
    return json.loads(_array(path, "facts").tobytes())


def _read(path: Path, description: SetDescription) -> KnownSet:
    """Reads a valid record. Its keys are read only if they are needed."""
    samples = _array(path, "samples")
    buckets = []
    done = 0
    for shape, extras, pack_rows, share_facts in _read_facts(path)["buckets"]:
        first = done
        shares = []
        for repeats, count in share_facts:
            shares.append(Share(samples[done : done + count], Fraction(repeats)))
            done += count
        buckets.append(Bucket(json.loads(shape), samples[first:done], tuple(shares), extras, pack_rows))
    locality = None
    if description.window:
        locality = Locality(_array(path, "runs").repeat(_array(path, "run_lengths")), description.window)
    return KnownSet(Arrangement(tuple(buckets), locality=locality), lambda: _array(path, "keys"))


def _array(path: Path, name: str) -> np.ndarray:
    """Reads one array of a record. Raises StorageError if that fails."""

    def read() -> np.ndarray:
        with open(path, "rb") as file, np.load(file) as stored:
            return np.asarray(stored[name])

    try:
        return despite_parser_race(read)
    except _DAMAGE as error:
        raise StorageError(f"cannot read {path}: {error}") from error
