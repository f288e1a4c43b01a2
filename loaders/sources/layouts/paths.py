"""Finds the files that a table means, where it spells their names or their folder in another way."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections import defaultdict
from typing import Collection, Iterable, Iterator, Sequence

from loaders import system
from loaders.errors import Unclear
from loaders.sources.listing import extension_of, is_litter
from loaders.sources.pairing import one_form
from loaders.sources.splits import held_out_names, is_split_name
from loaders.storage.files import list_folder
from loaders.storage.paths import files_among, is_folder, normal_path, real_path

_NAMES_TRIED = 20
_MOST_FOLDERS_TRIED = 200
_FOLDERS_OF_TABLES = ("annotations", "annotation", "captions", "labels", "meta", "metadata", "text", "texts", "splits")


def resolved(
    paths: Sequence[str], root: str, table: str, extensions: Collection[str], may_move: bool
) -> dict[str, str]:
    """Returns the path on disk of each listed file that exists. A file with several spellings gets one of them.

    If none lies where the `table` says, other folders are tried: those near the root if it `may_move`, else only it.
    """
    listed = dict.fromkeys(filter(None, paths))
    present = files_among(root, listed)
    found = dict(zip(present, present))
    finder = _Finder(extensions)
    # A system that ignores letter case opens a misspelled path, but its key must be as on any other.
    for path in list(listed) if system.IGNORES_CASE else listed.keys() - found.keys():
        if spelling := finder.find(root, path):
            found[path] = spelling
    if not found and (move := _move(list(listed), root, table, finder, _folders_near(root) if may_move else ["."])):
        folder, dropped = move
        for path in listed:
            if spelling := finder.find(root, posixpath.normpath(posixpath.join(folder, *_parts(path)[dropped:]))):
                found[path] = spelling
    joined = "\n".join(["", *found.values()])
    absolute = sum(joined.count(f"\n{start}") for start in system.ROOTS)
    if any(odd in joined for odd in ("//", "/./", "../")) or 0 < absolute < len(found):
        by_length = sorted(found.values(), key=lambda path: (len(path), path), reverse=True)
        shortest = {normal_path(root, path): path for path in by_length}
        return {path: shortest[normal_path(root, spelling)] for path, spelling in found.items()}
    return found


def _parts(path: str) -> list[str]:
    return path.strip("/").split("/")


def _loosely(name: str) -> str:
    return re.sub(r"\.jpeg$", ".jpg", one_form(name).lower())


def _top_of(path: str) -> str:
    """What an absolute path starts from: a slash, after any drive or network share."""
    return f"{os.path.splitdrive(path)[0]}/" if path.startswith(system.ROOTS) else ""


class _Finder:
    """Matches a name that differs only in its accents' form, its letter case or the e of .jpeg, or has no extension."""

    def __init__(self, extensions: Collection[str]) -> None:
        self._extensions = extensions
        self._names_in = functools.lru_cache(maxsize=None)(self._list)

    def _list(self, folder: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for entry in list_folder(folder) if is_folder(folder) else ():
            loose = _loosely(entry.name)
            stem, _, extension = loose.rpartition(".")
            for form in {entry.name, loose, stem if extension in self._extensions else loose}:
                names[form].append(entry.name)
        return names

    def find(self, root: str, path: str) -> str | None:
        """Returns the path as the disk spells it, if only one file fits."""
        top = _top_of(path)
        folder, parts = top or root, []
        for part in filter(None, path[len(top) :].split("/")):
            names = self._names_in(folder)
            found = [part] if part in (".", "..", *names.get(part, ())) else names.get(_loosely(part), ())
            if len(found) != 1:
                return None
            folder = posixpath.join(folder, found[0])
            parts.append(found[0])
        is_file = parts and extension_of(parts[-1]) in self._extensions and not is_folder(folder)
        return top + "/".join(parts) if is_file and os.path.exists(folder) else None


def _move(paths: list[str], root: str, table: str, finder: _Finder, folders: Iterable[str]) -> tuple[str, int] | None:
    """Returns the folder in which most of the files are found, and how many parts of each path to drop for that."""
    tried = list(map(_parts, paths[:: max(1, len(paths) // _NAMES_TRIED)]))
    folders = list(folders)
    for dropped in range(max(map(len, tried), default=0)):
        rests = ["/".join(parts[dropped:]) for parts in tried if parts[dropped:]]
        # Another split may well use the same names, so a split's folder is dropped only where the root is that split.
        gone = {parts[dropped - 1] for parts in tried if dropped and parts[dropped:]}
        if any(is_split_name(name) and name not in root.split("/") for name in gone):
            break
        fitting = {
            real_path(f"{root}/{folder}"): folder
            for folder in folders
            if not (dropped and folder == "..")
            and 2 * sum(bool(finder.find(f"{root}/{folder}", rest)) for rest in rests) > len(tried)
        }
        if not held_out_names([posixpath.splitext(os.path.basename(table))[0]]):
            fitting = {path: each for path, each in fitting.items() if not held_out_names(each.split("/"))} or fitting
        if len(fitting) > 1:
            raise Unclear(
                f"the files that {table} lists could be in any of {sorted(fitting.values())}",
                *({"path": table, "root": path} for path in sorted(fitting)),
            )
        if fitting:
            return next(iter(fitting.values())), dropped
    return None


def _folders_near(root: str) -> Iterator[str]:
    """Beside the table's folder lie other datasets, unless its name says that it holds only tables."""
    waiting = ["."]
    if os.path.basename(root).lower() in _FOLDERS_OF_TABLES:
        waiting.append("..")
    for count, folder in enumerate(waiting):
        yield folder
        if count < _MOST_FOLDERS_TRIED and folder.count("/") < 3 and is_folder(f"{root}/{folder}"):
            inner = sorted(
                entry.name for entry in list_folder(f"{root}/{folder}") if entry.is_dir() and not is_litter(entry.name)
            )
            waiting += [f"{folder}/{name}" for name in inner[: max(0, _MOST_FOLDERS_TRIED - len(waiting))]]
    if ".." not in waiting:
        yield ".."
