"""Spells paths with forward slashes on every system, and says what lies at one, with the timeout of a read."""

from __future__ import annotations

import contextlib
import glob
import os
from collections import defaultdict
from typing import Iterable, Iterator

from loaders import system
from loaders.parallel.threads import watched, with_progress
from loaders.storage.files import list_folder

_ENTRIES_FOR_A_LOOK = 8  # Listing so many costs about as much as asking for one file.


def full_path(path: str | os.PathLike[str]) -> str:
    return system.slashed(os.path.abspath(os.path.expanduser(path)))


def normal_path(*parts: str) -> str:
    return system.slashed(os.path.normpath(os.path.join(*parts)))


def relative_path(path: str, start: str) -> str:
    with contextlib.suppress(ValueError):  # It is on another drive.
        return system.slashed(os.path.relpath(path, start))
    return path


def exists(path: str) -> bool:
    return watched(path, os.path.exists, path)


def is_file(path: str) -> bool:
    return watched(path, os.path.isfile, path)


def is_folder(path: str) -> bool:
    return watched(path, os.path.isdir, path)


def real_path(path: str) -> str:
    return system.slashed(watched(path, os.path.realpath, path))


def files_among(root: str, paths: Iterable[str], exact_names: bool = False) -> list[str]:
    """Lists each folder once, which on network storage is far quicker than asking for every file.

    Without `exact_names`, a file that the listing lacks is asked for too, since a file system may ignore letter case.
    """
    by_folder: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        by_folder[path[: path.rfind("/") + 1]][path.rpartition("/")[2]] = path

    def present() -> Iterator[str]:
        for start, wanted in with_progress(by_folder.items()):
            folder = start if start.startswith(system.ROOTS) else f"{root}/{start}"
            # Each source of a mix may want a few files of one vast folder, and must not list it all.
            most = _ENTRIES_FOR_A_LOOK * len(wanted) + _ENTRIES_FOR_A_LOOK
            entries = list_folder(folder, most) if is_folder(folder) else []
            listed = {entry.name: not entry.is_symlink() and entry.is_file() for entry in entries}
            is_complete = exact_names and len(entries) < most
            for name, path in with_progress(wanted.items()):
                if listed.get(name) or (not (is_complete and name not in listed) and is_file(folder + name)):
                    yield path

    return watched(root, list, present())


def files_matching(pattern: str) -> list[str]:
    found = glob.iglob(pattern, recursive=True)
    return watched(pattern, lambda: [system.slashed(path) for path in found if not is_folder(path)])
