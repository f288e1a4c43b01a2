"""What lies at a path, with the timeout of a read."""

from __future__ import annotations

import functools
import glob
import os
from typing import Iterable

from loaders.parallel.threads import watched, with_progress
from loaders.storage.files import list_folder


def exists(path: str) -> bool:
    return watched(path, os.path.exists, path)


def is_file(path: str) -> bool:
    return watched(path, os.path.isfile, path)


def is_folder(path: str) -> bool:
    return watched(path, os.path.isdir, path)


def real_path(path: str) -> str:
    return watched(path, os.path.realpath, path)


def files_among(root: str, paths: Iterable[str]) -> list[str]:
    """Keeps repeats. Lists each folder once, which on network storage is far quicker than asking for every file."""

    @functools.lru_cache(maxsize=None)
    def plain_files(folder: str) -> frozenset[str]:
        entries = list_folder(folder) if is_folder(folder) else ()
        return frozenset(entry.name for entry in entries if not entry.is_symlink() and entry.is_file())

    def is_there(path: str) -> bool:
        full_path = path if path.startswith("/") else f"{root}/{path}"
        folder, _, name = full_path.rpartition("/")
        return name in plain_files(folder or "/") or is_file(full_path)

    return watched(root, lambda: list(filter(is_there, with_progress(paths))))


def files_matching(pattern: str) -> list[str]:
    return watched(pattern, lambda: [path for path in glob.iglob(pattern, recursive=True) if not is_folder(path)])
