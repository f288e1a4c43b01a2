"""Spells paths with forward slashes on every system, and says what lies at one, with the timeout of a read."""

from __future__ import annotations

import contextlib
import glob
import os
from collections import defaultdict
from typing import Collection, Iterable, Iterator

from loaders import system
from loaders.parallel.threads import watched, with_progress
from loaders.storage.files import list_folder

_LISTED_FOR_A_STAT = 8  # Listing so many files costs about as much as asking for one file.


def full_path(path: str | os.PathLike[str]) -> str:
    """Returns an absolute path, with `~` expanded."""
    return system.slashed(os.path.abspath(os.path.expanduser(path)))


def normal_path(*parts: str) -> str:
    """Joins the parts of a path, and resolves `.` and `..`."""
    return system.slashed(os.path.normpath(os.path.join(*parts)))


def from_root(root: str, path: str) -> str:
    """Returns the full path of one that is relative to `root`, and an absolute one as it is."""
    return path if path.startswith(system.ROOTS) else f"{root}/{path}"


def relative_path(path: str, start: str) -> str:
    """Returns a path as seen from the folder `start`, or as it is if it lies on another drive."""
    with contextlib.suppress(ValueError):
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
    """Returns those of some paths, which are absolute or relative to `root`, at which there is a file.

    It lists each folder once, which on network storage is far quicker than asking for every file. Without
    `exact_names`, a file that the listing lacks is asked for too, since a file system may ignore letter case.
    """
    paths_by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        folder, slash, name = path.rpartition("/")
        paths_by_prefix[folder + slash][name] = path

    def present() -> Iterator[str]:
        for prefix, by_name in with_progress(paths_by_prefix.items()):
            folder = from_root(root, prefix)
            yield from map(by_name.__getitem__, _files_in(folder, by_name, exact_names))

    return watched(root, list, present())


def _files_in(folder: str, names: Collection[str], exact_names: bool) -> Iterator[str]:
    """Yields those of some names that are files in a folder, whose path ends in a slash."""
    # Each source of a mix may want a few files of one vast folder, and must not list it all.
    most = _LISTED_FOR_A_STAT * (len(names) + 1)
    listing = list_folder(folder, most) if is_folder(folder) else []
    is_plain_file = {item.name: not item.is_symlink() and item.is_file() for item in listing}
    trusts_listing = exact_names and len(listing) < most
    for name in with_progress(names):
        if trusts_listing and name not in is_plain_file:
            continue
        if is_plain_file.get(name) or is_file(folder + name):
            yield name


def files_matching(pattern: str) -> list[str]:
    """Returns the paths that match a glob, apart from folders."""
    matches = glob.iglob(pattern, recursive=True)
    return watched(pattern, lambda: [system.slashed(path) for path in matches if not is_folder(path)])
