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


def files_among(root: str, paths: Iterable[str], exact_names: bool = False) -> list[str]:
    """Keeps repeats. Lists each folder once, which on network storage is far quicker than asking for every file.

    Without `exact_names`, a file that the listing lacks is asked for too, since a file system may ignore letter case.
    """

    @functools.lru_cache(maxsize=None)
    def listed(folder: str) -> dict[str, bool]:
        entries = list_folder(folder) if is_folder(folder) else ()
        return {entry.name: not entry.is_symlink() and entry.is_file() for entry in entries}

    def is_there(path: str) -> bool:
        full_path = path if path.startswith("/") else f"{root}/{path}"
        folder, _, name = full_path.rpartition("/")
        is_plain = listed(folder or "/").get(name)
        return is_plain or (not (exact_names and is_plain is None) and is_file(full_path))

    return watched(root, lambda: list(filter(is_there, with_progress(paths))))


def files_matching(pattern: str) -> list[str]:
    return watched(pattern, lambda: [path for path in glob.iglob(pattern, recursive=True) if not is_folder(path)])
