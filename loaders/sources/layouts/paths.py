"""Finds the files that a table means, where it spells their names or their folder in another way."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections import defaultdict
from typing import Collection, NamedTuple, Sequence

from loaders import system
from loaders.errors import Unclear
from loaders.sources.listing import evenly_spaced, extension_of, is_litter
from loaders.sources.pairing import one_form
from loaders.sources.splits import held_out_names, is_split_name
from loaders.storage.files import list_folder
from loaders.storage.paths import files_among, is_folder, normal_path, real_path

_NAMES_TRIED = 20
_MOST_FOLDERS_TRIED = 200
_DEEPEST_FOLDER_TRIED = 3
_FOLDERS_OF_TABLES = ("annotations", "annotation", "captions", "labels", "meta", "metadata", "text", "texts", "splits")


class _Move(NamedTuple):
    """How the listed paths must change to lead to the files."""

    folder: str  # where they start, from the root
    dropped: int  # how many parts go from the front of each


def resolved(
    paths: Sequence[str], root: str, table: str, extensions: Collection[str], may_move: bool
) -> dict[str, str]:
    """Returns the path on disk of each listed file that exists. A file with several spellings gets one of them.

    If no file lies where the `table` says, the paths are tried without their first folders. If it `may_move`, they are
    tried in the folders near the root too.
    """
    listed = dict.fromkeys(filter(None, paths))
    present = files_among(root, listed)
    on_disk = dict(zip(present, present))
    finder = _Finder(extensions)
    # A system that ignores letter case opens a misspelled path, but its key must be as on any other.
    unconfirmed = listed.keys() if system.IGNORES_CASE else listed.keys() - on_disk.keys()
    for path in unconfirmed:
        if spelling := finder.find(root, path):
            on_disk[path] = spelling

    if not on_disk:
        folders = _folders_near(root) if may_move else ["."]
        if move := _find_move(list(listed), root, table, finder, folders):
            for path in listed:
                moved = posixpath.join(move.folder, *_parts(path)[move.dropped :])
                if spelling := finder.find(root, posixpath.normpath(moved)):
                    on_disk[path] = spelling
    return _with_one_spelling(on_disk, root)


def _with_one_spelling(on_disk: dict[str, str], root: str) -> dict[str, str]:
    """Gives the paths that lead to one file, such as "a.jpg" and "x/../a.jpg", the shortest of their spellings."""
    joined = "\n".join(["", *on_disk.values()])  # Tests of this string show that most tables have no such paths.
    absolute_count = sum(joined.count(f"\n{start}") for start in system.ROOTS)
    only_some_are_absolute = 0 < absolute_count < len(on_disk)
    if not only_some_are_absolute and not any(detour in joined for detour in ("//", "/./", "../")):
        return on_disk
    longest_first = sorted(on_disk.values(), key=lambda path: (len(path), path), reverse=True)
    shortest = {normal_path(root, path): path for path in longest_first}
    return {path: shortest[normal_path(root, spelling)] for path, spelling in on_disk.items()}


def _parts(path: str) -> list[str]:
    return path.strip("/").split("/")


def _loose_form(name: str) -> str:
    """Returns a name without the differences that `_Finder` overlooks."""
    return re.sub(r"\.jpeg$", ".jpg", one_form(name).lower())


def _anchor_of(path: str) -> str:
    """Returns what an absolute path starts from: a slash, after any drive or network share. A relative one has ""."""
    if not path.startswith(system.ROOTS):
        return ""
    return f"{os.path.splitdrive(path)[0]}/"


class _Finder:
    """Matches a name that differs only in its accents' form, its letter case or the e of .jpeg, or has no extension."""

    def __init__(self, extensions: Collection[str]) -> None:
        self._extensions = extensions
        self._names_in = functools.lru_cache(maxsize=None)(self._index_folder)

    def _index_folder(self, folder: str) -> dict[str, list[str]]:
        """Returns a folder's names, under each form in which a table may spell them."""
        if not is_folder(folder):
            return {}
        names = defaultdict(list)
        for entry in list_folder(folder):
            loose = _loose_form(entry.name)
            forms = {entry.name, loose}
            stem, _, extension = loose.rpartition(".")
            if extension in self._extensions:
                forms.add(stem)
            for form in forms:
                names[form].append(entry.name)
        return names

    def find(self, root: str, path: str) -> str | None:
        """Returns the path as the disk spells it, if only one file fits."""
        anchor = _anchor_of(path)
        reached = anchor or root
        parts = []
        for part in filter(None, path[len(anchor) :].split("/")):
            names = self._names_in(reached)
            is_exact = part in (".", "..") or part in names.get(part, ())
            if not is_exact:
                matches = names.get(_loose_form(part), ())
                if len(matches) != 1:
                    return None
                part = matches[0]
            reached = posixpath.join(reached, part)
            parts.append(part)
        has_extension = parts and extension_of(parts[-1]) in self._extensions
        if has_extension and not is_folder(reached) and os.path.exists(reached):
            return anchor + "/".join(parts)
        return None


def _find_move(paths: list[str], root: str, table: str, finder: _Finder, folders: list[str]) -> _Move | None:
    """Returns the move to one of the `folders` that finds most of the files, dropping as few parts as it can."""
    tried = list(map(_parts, evenly_spaced(paths, _NAMES_TRIED)))
    for dropped in range(max(map(len, tried), default=0)):
        long_enough = [parts for parts in tried if len(parts) > dropped]
        if dropped:
            # Another split may well use the same names, so a split's folder is dropped only if the root is that split.
            dropped_names = {parts[dropped - 1] for parts in long_enough}.difference(root.split("/"))
            if any(map(is_split_name, dropped_names)):
                return None
            folders = [folder for folder in folders if folder != ".."]

        tails = ["/".join(parts[dropped:]) for parts in long_enough]
        fitting = {}  # each folder by its real path, so that links to it count as one
        for folder in folders:
            start = f"{root}/{folder}"
            if sum(1 for tail in tails if finder.find(start, tail)) > len(tried) / 2:
                fitting[real_path(start)] = folder
        if fitting:
            return _Move(_only_folder(fitting, table), dropped)
    return None


def _only_folder(fitting: dict[str, str], table: str) -> str:
    """Returns the one folder that a table means, or stops. Held-out ones give way, unless the table is held out."""
    table_name = posixpath.splitext(os.path.basename(table))[0]
    if not held_out_names([table_name]):
        for_training = {path: folder for path, folder in fitting.items() if not held_out_names(folder.split("/"))}
        fitting = for_training or fitting
    if len(fitting) > 1:
        raise Unclear(
            f"the files that {table} lists could be in any of {sorted(fitting.values())}",
            *({"path": table, "root": path} for path in sorted(fitting)),
        )
    return next(iter(fitting.values()))


def _folders_near(root: str) -> list[str]:
    """Returns the root, the folders in it and its parent, by their paths from the root, the nearest first.

    Beside the root lie other datasets. So the parent is entered only if the root's name says that it holds only tables.
    """
    holds_only_tables = os.path.basename(root).lower() in _FOLDERS_OF_TABLES
    folders = [".", ".."] if holds_only_tables else ["."]
    for folder in folders:  # The list grows while it is walked.
        room = _MOST_FOLDERS_TRIED - len(folders)
        path = f"{root}/{folder}"
        if room and folder.count("/") < _DEEPEST_FOLDER_TRIED and is_folder(path):
            names = sorted(entry.name for entry in list_folder(path) if entry.is_dir() and not is_litter(entry.name))
            folders += [f"{folder}/{name}" for name in names[:room]]
    if not holds_only_tables:
        folders.append("..")
    return folders
