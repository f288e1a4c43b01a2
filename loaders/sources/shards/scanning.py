"""Gives every shard its part of the index. Ranks that start together share the work."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple, Sequence

from tqdm import tqdm

from loaders.errors import StorageError
from loaders.parallel.on_ray import spread_on_ray
from loaders.parallel.spread import spread_locally
from loaders.parallel.threads import watched
from loaders.sources.account import CUT_SHARD, Reason
from loaders.sources.request import Request
from loaders.sources.shards.locate import REQUESTS_AT_ONCE
from loaders.sources.shards.older_parts import upgraded
from loaders.sources.shards.parquet import scan_parquet
from loaders.sources.shards.part import Part, empty_part, load_part, part_digest
from loaders.sources.shards.tars import scan_tar
from loaders.storage.locks import taking_turns
from loaders.storage.paths import exists
from loaders.storage.privacy import EVERYONE, readers_of
from loaders.storage.shard_file import ShardFile
from loaders.storage.writing import write_whole

_WORTH_PROCESSES = 16 << 20  # bytes
_MOST_PASSES = 4
_LFS_POINTER = b"version https://git-lfs"
_LONGEST_POINTER = 1024


class Scan(NamedTuple):
    shard: ShardFile
    request: Request
    path: str  # of its part
    older: Sequence[str] = ()  # the parts of earlier releases that exist, and may do as well

    def part(self) -> Part:
        """Returns the stored part. The shard is scanned again if that is damaged or outdated."""
        part = next((each for each in map(self._load, (self.path, *self.older)) if each is not None), None)
        if part is None:
            with taking_turns(f"{self.path}.lock"):
                if self._load(self.path) is None:
                    self.store(_scan(None, self))
            part = self._load(self.path)
        assert part is not None
        return part

    def store(self, part: bytes) -> None:
        """Writes the part, which holds the shard's captions, for those alone who may read the shard."""
        write_whole(self.path, part, readers_of([self.shard.location]))

    def _load(self, path: str) -> Part | None:
        return load_part(path, lambda old: upgraded(old, self.request))

    @property
    def is_missing(self) -> bool:
        return not exists(self.path) and not any(self._load(path) is not None for path in self.older)


def restrict_index(folder: str, scans: Sequence[Scan]) -> None:
    """Closes a stored index and its parts to all who may not read their shards, which may have been closed since."""
    allowed = {folder: readers_of(scan.shard.location for scan in scans)}
    for scan in scans if allowed[folder] != EVERYONE else ():
        allowed.update(dict.fromkeys((scan.path, *scan.older), readers_of([scan.shard.location])))
    for path, readers in allowed.items():
        with contextlib.suppress(OSError):  # It is absent, another user's, or on a read-only disk.
            watched(path, readers.restrict, path)


def scan_missing(scans: Sequence[Scan], workers: int, ray: str | None) -> None:
    missing = [scan for scan in scans if scan.is_missing]
    if not missing:
        return
    sizes = {"total": len(scans), "initial": len(scans) - len(missing)}
    with tqdm(desc="indexing", unit=" shards", leave=False, disable=None, **sizes) as progress:  # type: ignore[call-overload]
        if ray is not None:
            with taking_turns(os.path.join(os.path.dirname(missing[0].path), "ray.lock")):
                missing = [scan for scan in missing if not exists(scan.path)]
                for scan, data in zip(missing, spread_on_ray(_scan, None, missing, ray)):
                    scan.store(data)
                    progress.update()
            return
        remote = missing[0].shard.remote is not None
        processes = not remote and sum(scan.shard.size for scan in missing) > _WORTH_PROCESSES
        workers = min(len(missing), max(workers, REQUESTS_AT_ONCE // 2) if remote else workers)
        for work in (_scan_unless_taken, _scan_or_wait):
            tried, missing = missing, []
            with contextlib.closing(spread_locally(work, tried, workers, processes)) as results:
                for scan, done in zip(tried, results):
                    if done:
                        progress.update()
                    else:
                        missing.append(scan)
            if not missing:
                return


def _scan_or_wait(scan: Scan, wait: bool = True) -> bool:
    with taking_turns(f"{scan.path}.lock", wait) as held:
        if (held or wait) and not exists(scan.path):
            scan.store(_scan(None, scan))
        return held or wait


def _scan_unless_taken(scan: Scan) -> bool:
    return _scan_or_wait(scan, wait=False)


def _scan(_: None, scan: Scan) -> bytes:
    """Without encryption, nothing shows that a reply was garbled, so two passes must then agree."""
    if len(_LFS_POINTER) < scan.shard.size < _LONGEST_POINTER and scan.shard.read(0, scan.shard.size).startswith(
        _LFS_POINTER
    ):
        return empty_part(scan.request, Reason(CUT_SHARD, "it is only a Git LFS pointer; run git lfs pull")).to_bytes()
    read, remote, seen = scan_parquet if scan.shard.is_parquet else scan_tar, scan.shard.remote, set()
    for _try in range(_MOST_PASSES):
        data = read(scan.shard, scan.request).to_bytes()
        if remote is None or remote.is_encrypted or (digest := part_digest(data)) in seen:
            return data
        seen.add(digest)
    raise StorageError(f"{scan.shard.label} gave other bytes each of the {_MOST_PASSES} times that it was read")
