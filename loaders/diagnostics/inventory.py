"""What a folder holds of caches, shard indexes and remembered headers. Files of other names are never looked at."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterator

from loaders.cache.folder import LOCK
from loaders.cache.records import RecordFile
from loaders.errors import StorageError
from loaders.parallel.threads import watched, with_progress
from loaders.storage.header_store import parse_headers
from loaders.storage.last_use import IN_USE_SECONDS
from loaders.storage.locks import locked
from loaders.storage.paths import full_path
from loaders.storage.user_cache import cache_folder

_STORES = ("pixels", "latents", "embeddings", "files")  # the kinds that make up a `Cache`
_HASH = "[0-9a-f]{32}"
# For each kind, the names of its files. Those whose names share a `stem` are one item.
_NAMES = {
    **{kind: rf"(?P<stem>{kind}-v(?P<version>\d+)-[0-9a-f]{{16}})\.(data|index|json)" for kind in _STORES},
    "index": rf"(?P<stem>set-v(?P<version>\d+)-{_HASH}(-from-v1)?)(\.lock(\.held)?)?",
    "shard": rf"(?P<stem>shard-v(?P<version>\d+)-{_HASH}\.npz)(\.lock(\.held)?)?",
    "set record": r"(?P<stem>set-v(?P<version>\d+)-[0-9a-f]+\.npz)",
    "headers": rf"(?P<stem>{_HASH}\.json)",
    "draft": rf"(?P<stem>(set-v\d+-{_HASH}(-from-v1)?(\.{_HASH})?|\.{_HASH})\.draft)",
}
_LOCK_SECONDS = 5.0


class CacheItem:
    """Stored files that are of use only together, as `list_caches` finds them.

    Attributes:
        kind: "pixels", "latents", "embeddings" or "files" for one of a cache's stores; "index" for a set of shards,
            and "shard" for one shard's part of it; "headers" for a folder's picture sizes; "set record" for what saved
            state needs to continue after a change; or "draft" for what a writer has not finished.
        path: Where it lies. If it has several files, this is their name without the ending.
        version: The version of its format, or None if its name does not tell.
        size: Its size in bytes.
        last_use: When a job last wrote or read it, as `time.time()` counts.
        count: How many results, samples, shards or files it holds, or None if that is not known.
        settings: The settings that a store was made with. It is empty for the other kinds.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.diagnostics import CacheItem, list_caches

        Loader(demo_folder(), 8, image_size=32, cache="cache/").prepare()
        (items,) = list_caches("cache/").values()
        item: CacheItem = items[0]
        assert (item.kind, item.count) == ("pixels", 512)

        month = 30 * 24 * 3600
        assert not item.is_stale(month)
        assert not item.remove(month)
        ```
    """

    def __init__(self, kind: str, path: Path, version: str | None, files: list[Path]) -> None:
        self.kind = kind
        self.path = path
        self.version = int(version) if version else None
        self._files = files
        self.size = sum(status.st_size for status in self._statuses())
        self.last_use = self._find_last_use()
        self.count: int | None = None
        self.settings: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):  # A damaged item must be listed too.
            self._read_content()

    def is_stale(self, unused_seconds: float) -> bool:
        """Returns whether it had gone unused for so long when it was listed.

        A set record is never stale, since a checkpoint of any age may need it, and it cannot be made again.

        Args:
            unused_seconds: Less than an hour counts as an hour, since a running job may be using anything newer.
        """
        return self.kind != "set record" and time.time() - self.last_use >= max(unused_seconds, IN_USE_SECONDS)

    def remove(self, unused_seconds: float) -> bool:
        """Removes it if it is still stale, and returns whether it did. A job that reads it sees all of it or nothing.

        Args:
            unused_seconds: As for `is_stale`.

        Raises:
            OSError: A file cannot be removed, or a writer keeps the cache locked.
        """
        lock = self.path.with_name(LOCK)
        with contextlib.ExitStack() as stack:
            if self.kind in _STORES and not stack.enter_context(locked(str(lock), _LOCK_SECONDS)):
                raise OSError(f"a writer keeps {lock} locked")
            self.last_use = self._find_last_use()  # A job may have used it since it was listed.
            if not self.is_stale(unused_seconds):
                return False
            # A store's index goes first, so that it never points to data that is gone.
            for path in sorted(self._files, key=lambda path: path.suffix != ".index"):
                with contextlib.suppress(FileNotFoundError):
                    if path.is_dir():
                        draft = path.with_name(f".{uuid.uuid4().hex}.draft")
                        shutil.rmtree(path.rename(draft))
                    else:
                        path.unlink()
        return True

    def _find_last_use(self) -> float:
        """Returns when it was last written or used. Jobs keep one file's access time true; see storage/last_use.py."""
        marked_files = {"index": f"{self.path}/index.json", **dict.fromkeys(_STORES, f"{self.path}.data")}
        times = [status.st_mtime for status in self._statuses()]
        with contextlib.suppress(OSError):
            status = os.lstat(marked_files.get(self.kind, self.path))
            times.append(status.st_mtime if self.kind == "draft" else status.st_atime)
        return max(times, default=0)

    def _read_content(self) -> None:
        """Sets `count` and `settings`, where the kind has them."""
        if self.kind in _STORES and self.version in (1, 2):
            records = RecordFile(f"{self.path}.index", self.version)
            records.refresh()
            self.count = records.count_entries()
            self.settings = dict(json.loads(Path(f"{self.path}.json").read_bytes()))
            for name in ("kind", "version"):
                self.settings.pop(name, None)
        elif self.kind == "index":
            self.count = (self.path / "run").stat().st_size // 4  # That column has four bytes for each sample.
        elif self.kind == "shard":
            self.count = 1
        elif self.kind == "headers":
            # A stamp ends in a file's name, and a file that has changed has several.
            stamps = parse_headers(_read_unnoticed(self.path))
            self.count = len({stamp.split(" ", 3)[-1] for stamp in stamps})

    def _statuses(self) -> Iterator[os.stat_result]:
        """Yields the status of each of its files. A folder stands for the files in it, if it has any."""
        for path in self._files:
            with contextlib.suppress(OSError):  # A job may have just renamed it.
                inner = list(path.iterdir()) if path.is_dir() else []
                yield from [file.lstat() for file in inner or [path]]


def list_caches(*folders: str | os.PathLike[str]) -> dict[Path, list[CacheItem]]:
    """Lists the caches, shard indexes and remembered headers in some folders, as `loaders cache` does.

    It changes nothing, and does not count as a use of what it lists.

    Args:
        folders: The folders of caches or of indexes. The default is this package's folder in the user's cache.

    Returns:
        The items in each folder, under the folder's full path.

    Raises:
        StorageError: A folder cannot be listed.

    Example:
        ```python
        from loaders.diagnostics import list_caches

        for folder, items in list_caches().items():
            print(folder, sum(item.size for item in items), "bytes")
        ```
    """
    paths = [Path(full_path(folder)) for folder in folders]
    if not paths and cache_folder().is_dir():
        paths = [cache_folder()]
    return {path: _items_in(path) for path in paths}


def _items_in(folder: Path) -> list[CacheItem]:
    """Returns the items in a folder. A listing that stalls is an error."""
    try:
        groups = watched(str(folder), _group_files, folder)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot list {error.filename or folder}: {error.strerror}") from error
    return [CacheItem(*identity, files) for identity, files in groups.items()]


def _group_files(folder: Path) -> dict[tuple[str, Path, str | None], list[Path]]:
    """Returns each item's files under its kind, path and version. It enters the subfolders of the user's cache."""
    paths = sorted(folder.iterdir())
    for name in ("indexes", "headers", "sets"):
        if (folder / name).is_dir():
            paths += sorted((folder / name).iterdir())
    groups = defaultdict(list)
    for path in with_progress(paths):
        for kind, pattern in _NAMES.items():
            match = re.fullmatch(pattern, path.name)
            if match and not path.is_symlink() and (kind != "headers" or _is_header_store(path)):
                groups[kind, path.with_name(match["stem"]), match.groupdict().get("version")].append(path)
    return groups


def _is_header_store(path: Path) -> bool:
    """Returns whether a file holds our headers. Other programs name JSON files by a hash too."""
    with contextlib.suppress(OSError):
        if path.parent.resolve().name == "headers":
            return bool(re.match(rb'\{"version": \d+, "check": ', _read_unnoticed(path, 64)))
    return False


def _read_unnoticed(path: Path, length: int = -1) -> bytes:
    """Reads a file and puts its access time back, where this user may, since listing it is no use of it."""
    before = path.stat()
    with path.open("rb") as file:
        data = file.read(length)
    with contextlib.suppress(OSError):
        after = path.stat()
        if after.st_atime_ns != before.st_atime_ns:
            os.utime(path, ns=(before.st_atime_ns, after.st_mtime_ns))
    return data
