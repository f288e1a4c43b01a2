"""Gives every shard its part of the index. Ranks that start together share the work."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import Generator, NamedTuple, Sequence

from tqdm import tqdm

from loaders.errors import StorageError
from loaders.parallel.on_ray import spread_on_ray
from loaders.parallel.spread import on_threads, spread_locally
from loaders.parallel.threads import watched
from loaders.sources.account import CUT_SHARD, Reason
from loaders.sources.request import Request
from loaders.sources.shards.locate import REQUESTS_AT_ONCE
from loaders.sources.shards.older_parts import upgraded
from loaders.sources.shards.parquet import scan_parquet
from loaders.sources.shards.part import Part, empty_part, load_part, part_bytes, part_digest
from loaders.sources.shards.tars import has_zipped_captions, scan_tar
from loaders.storage.locks import taking_turns
from loaders.storage.paths import exists
from loaders.storage.privacy import EVERYONE, readers_of
from loaders.storage.shard_file import ShardFile
from loaders.storage.writing import write_whole

_WORTH_PROCESSES = 16 << 20  # Fewer bytes than this are scanned on threads.
_MOST_PASSES = 4
_LFS_POINTER_START = b"version https://git-lfs"
_LONGEST_LFS_POINTER = 1024


class Scan(NamedTuple):
    """A shard, what is asked of it, and where its part is stored."""

    shard: ShardFile
    request: Request
    path: str
    older_paths: Sequence[str]  # the parts of earlier releases that exist, and may do as well

    @property
    def paths(self) -> list[str]:
        """All files that may hold its part, the best first."""
        return [self.path, *self.older_paths]

    def is_missing(self) -> bool:
        """Whether the shard has no part that will do. Today's part is not checked for damage."""
        if exists(self.path):
            return False
        if self._load_first(self.older_paths) is None:
            return True
        # Earlier releases stored half of a zipped caption that was cut off.
        return not self.shard.is_parquet and has_zipped_captions(self.shard)

    def part(self) -> Part:
        """Returns the stored part. The shard is scanned again if that is damaged or outdated."""
        part = self._load_first(self.paths)
        if part is None:
            with taking_turns(f"{self.path}.lock"):
                if self._load_first([self.path]) is None:
                    self.store(_scan(None, self))
            part = self._load_first([self.path])
        assert part is not None
        return part

    def store(self, data: bytes) -> None:
        """Writes the part, which holds the shard's captions, for those alone who may read the shard."""
        write_whole(self.path, data, readers_of([self.shard.location]))

    def _load_first(self, paths: Sequence[str]) -> Part | None:
        """Returns the first part in these files that will do."""
        for path in paths:
            part = load_part(path, lambda old: upgraded(old, self.request))
            if part is not None:
                return part
        return None


def restrict_index(folder: str, scans: Sequence[Scan]) -> None:
    """Closes a stored index and its parts to all who may not read their shards, which may have been closed since."""
    readers_by_path = {folder: readers_of(scan.shard.location for scan in scans)}
    if readers_by_path[folder] == EVERYONE:
        return
    for scan in scans:
        readers_by_path.update(dict.fromkeys(scan.paths, readers_of([scan.shard.location])))
    for path, readers in readers_by_path.items():
        with contextlib.suppress(OSError):  # It is absent, another user's, or on a read-only disk.
            watched(path, readers.restrict, path)


def scan_missing(scans: Sequence[Scan], workers: int, ray: str | None) -> None:
    """Scans the shards that have no part, on this machine or on the Ray cluster at `ray`, with a progress bar."""
    missing = list(itertools.compress(scans, on_threads(Scan.is_missing, scans, REQUESTS_AT_ONCE)))
    if not missing:
        return
    finished = _scan_locally(missing, workers) if ray is None else _scan_on_ray(missing, ray)
    done = len(scans) - len(missing)
    progress = tqdm(desc="indexing", total=len(scans), initial=done, unit=" shards", leave=False, disable=None)
    with progress, contextlib.closing(finished):
        for _ in finished:
            progress.update()


def _scan_on_ray(scans: list[Scan], address: str) -> Generator[Scan, None, None]:
    """Yields each scan once its part is stored. One rank has the cluster do them all, and the others wait."""
    with taking_turns(os.path.join(os.path.dirname(scans[0].path), "ray.lock")):
        scans = [scan for scan in scans if not exists(scan.path)]
        for scan, data in zip(scans, spread_on_ray(_scan, None, scans, address)):
            scan.store(data)
            yield scan


def _scan_locally(scans: list[Scan], workers: int) -> Generator[Scan, None, None]:
    """Yields each scan once its part is stored.

    The first round passes over the shards that another rank is scanning, and the second waits for those.
    """
    is_remote = scans[0].shard.remote is not None
    if is_remote:
        workers = max(workers, REQUESTS_AT_ONCE // 2)
    workers = min(workers, len(scans))
    is_large = sum(scan.shard.size for scan in scans) > _WORTH_PROCESSES
    processes = is_large and not (is_remote or scans[0].request.file_types)  # A user's function may not be picklable.
    for wait in (False, True):
        taken = []
        work = functools.partial(_scan_in_turn, wait=wait)
        with contextlib.closing(spread_locally(work, scans, workers, processes)) as results:
            for scan, is_stored in zip(scans, results):
                if is_stored:
                    yield scan
                else:
                    taken.append(scan)
        if not taken:
            return
        scans = taken


def _scan_in_turn(scan: Scan, wait: bool) -> bool:
    """Makes sure that a shard has its part. Without `wait`, it returns False instead if another rank is at it."""
    with taking_turns(f"{scan.path}.lock", wait) as is_held:
        if not is_held and not wait:
            return False
        if not exists(scan.path):
            scan.store(_scan(None, scan))
        return True


def _scan(_: None, scan: Scan) -> bytes:
    """Reads a shard, and returns the content of its part's file. The first argument is what Ray's tasks share.

    Without encryption, nothing shows that a reply was garbled, so two passes must then agree.
    """
    shard = scan.shard
    if _is_lfs_pointer(shard):
        return part_bytes(empty_part(scan.request, Reason(CUT_SHARD, "it is only a Git LFS pointer; run git lfs pull")))
    scan_once = scan_parquet if shard.is_parquet else scan_tar
    digests = set()
    for _pass in range(_MOST_PASSES):
        data = part_bytes(scan_once(shard, scan.request))
        if shard.remote is None or shard.remote.is_encrypted or part_digest(data) in digests:
            return data
        digests.add(part_digest(data))
    raise StorageError(f"{shard.label} gave other bytes each of the {_MOST_PASSES} times that it was read")


def _is_lfs_pointer(shard: ShardFile) -> bool:
    may_be = len(_LFS_POINTER_START) < shard.size < _LONGEST_LFS_POINTER
    return may_be and shard.read(0, shard.size).startswith(_LFS_POINTER_START)
