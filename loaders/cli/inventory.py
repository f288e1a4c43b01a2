"""What a folder holds of caches, shard indexes and remembered headers. Files of other names are never looked at."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
import uuid
from pathlib import Path
from typing import Iterator, NamedTuple

from loaders.cache.folder import LOCK
from loaders.cache.records import RecordFile
from loaders.errors import StorageError
from loaders.parallel.threads import watched, with_progress
from loaders.storage.header_store import parse_headers
from loaders.storage.locks import locked

DRAFT = "draft"
PART = "shard"
RECORD = "set record"
_CACHES = ("pixels", "latents", "embeddings")
_HASH = "[0-9a-f]{32}"
# Files whose names share a `stem` belong together.
_NAMES = {
    "cache": re.compile(rf"(?P<stem>({'|'.join(_CACHES)})-v(?P<version>\d+)-[0-9a-f]{{16}})\.(data|index|json)"),
    "index": re.compile(rf"(?P<stem>set-v(?P<version>\d+)-{_HASH}(-from-v1)?)(\.lock(\.held)?)?"),
    PART: re.compile(rf"(?P<stem>shard-v(?P<version>\d+)-{_HASH}\.npz)(\.lock(\.held)?)?"),
    RECORD: re.compile(r"(?P<stem>set-v(?P<version>\d+)-[0-9a-f]+\.npz)"),
    "headers": re.compile(rf"(?P<stem>{_HASH}\.json)"),
    DRAFT: re.compile(rf"(?P<stem>(set-v\d+-{_HASH}(-from-v1)?(\.{_HASH})?|\.{_HASH})\.draft)"),
}
_LOCK_SECONDS = 5.0


class Held(NamedTuple):
    """Files that are of use only together."""

    kind: str
    path: Path  # without the ending, where there are several
    version: int | None
    files: list[Path]

    def size(self) -> int:
        return sum(status.st_size for status in self._statuses())

    def last_use(self) -> float:
        """Returns when it was last written or used. Jobs keep one file's access time true; see storage/last_use.py."""
        marked = {"index": f"{self.path}/index.json", **dict.fromkeys(_CACHES, f"{self.path}.data")}
        times = [status.st_mtime for status in self._statuses()]
        with contextlib.suppress(OSError):
            status = os.lstat(marked.get(self.kind, self.path))
            times.append(status.st_mtime if self.kind == DRAFT else status.st_atime)
        return max(times, default=0)

    def content(self) -> tuple[int | None, dict[str, object]]:
        """Returns how many entries, samples or files it holds, and a cache's settings, if they can be read."""
        count = 1 if self.kind == PART else None
        settings = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            if self.kind in _CACHES and self.version in (1, 2):
                records = RecordFile(f"{self.path}.index", self.version)
                records.refresh()
                count = records.count_entries()
                settings = dict(json.loads(Path(f"{self.path}.json").read_bytes()))
            elif self.kind == "index":
                count = (self.path / "run").stat().st_size // 4
            elif self.kind == "headers":
                count = len({stamp.split(" ", 3)[-1] for stamp in parse_headers(_read_unnoticed(self.path))})
        return count, {name: value for name, value in settings.items() if name not in ("kind", "version")}

    def remove(self, unused_seconds: float) -> bool:
        """Removes it, or returns False if a job has used it since it was listed. A reader sees all of it or nothing."""
        with contextlib.ExitStack() as stack:
            if self.kind in _CACHES and not stack.enter_context(locked(str(self.path.with_name(LOCK)), _LOCK_SECONDS)):
                raise OSError(f"a writer keeps {self.path.with_name(LOCK)} locked")
            if time.time() - self.last_use() < unused_seconds:
                return False
            for path in sorted(self.files, key=lambda path: path.suffix != ".index"):
                with contextlib.suppress(FileNotFoundError):
                    if path.is_dir():
                        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.draft")))
                    else:
                        path.unlink()
        return True

    def _statuses(self) -> Iterator[os.stat_result]:
        for path in self.files:
            with contextlib.suppress(OSError):  # A job may have just renamed it.
                yield from [each.lstat() for each in (list(path.iterdir()) if path.is_dir() else ())] or [path.lstat()]


def held_in(folder: Path) -> list[Held]:
    """Lists a folder: a cache's, an index's, or the user's cache with its `indexes`, `headers` and `sets`."""
    try:
        inner = [folder / name for name in ("indexes", "headers", "sets")]
        inner = [each for each in inner if watched(str(each), each.is_dir)]
        return [held for each in (folder, *inner) for held in watched(str(each), _listed, each)]
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot list {error.filename or folder}: {error.strerror}") from error


def _listed(folder: Path) -> list[Held]:
    found: dict[str, Held] = {}
    for path in with_progress(sorted(folder.iterdir())):
        for kind, pattern in _NAMES.items():
            match = pattern.fullmatch(path.name)
            if not match or path.is_symlink() or (kind == "headers" and not _is_header_store(path)):
                continue
            stem = match["stem"]
            version = match.groupdict().get("version")
            own_kind = stem.partition("-")[0] if kind == "cache" else kind
            held = Held(own_kind, folder / stem, int(version) if version else None, [])
            found.setdefault(stem, held).files.append(path)
    return list(found.values())


def _is_header_store(path: Path) -> bool:
    """Whether it holds our headers. Other programs name JSON files by a hash too."""
    with contextlib.suppress(OSError):
        start = _read_unnoticed(path, 64) if path.parent.resolve().name == "headers" else b""
        return bool(re.match(rb'\{"version": \d+, "check": ', start))
    return False


def _read_unnoticed(path: Path, length: int = -1) -> bytes:
    """Reads a file and puts its access time back, where this user may, since listing it is no use of it."""
    before = path.stat()
    with path.open("rb") as file:
        data = file.read(length)
    with contextlib.suppress(OSError):
        if (after := path.stat()).st_atime_ns != before.st_atime_ns:
            os.utime(path, ns=(before.st_atime_ns, after.st_mtime_ns))
    return data
