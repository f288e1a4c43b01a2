"""Finds the files that a table means, where it spells their names or their folder in another way."""

from __future__ import annotations

import functools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from typing import Collection, Iterable, Iterator, Sequence

from loaders import system
from loaders.errors import DatasetError
from loaders.sources.litter import litter_name
from loaders.sources.splits import is_held_out, is_split_folder
from loaders.storage.files import list_folder
from loaders.storage.paths import is_folder, normal_path, real_path

_NAMES_TRIED, _MOST_FOLDERS_TRIED = 20, 200
_FOLDERS_OF_TABLES = ("annotations", "annotation", "captions", "labels", "meta", "metadata", "text", "texts", "splits")


def one_form(name: str) -> str:
    """macOS keeps an accent apart from its letter, and other systems join them."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _loosely(name: str) -> str:
    return re.sub(r"\.jpeg$", ".jpg", one_form(name).lower())


def _top_of(path: str) -> str:
    """What an absolute path starts from: a slash, after any drive or network share."""
    return f"{os.path.splitdrive(path)[0]}/" if path.startswith(system.ROOTS) else ""


def spelled_otherwise(paths: Iterable[str], root: str) -> set[str]:
    """Relative paths that open only because this system ignores letter case. Their keys must be as on any other."""

    @functools.lru_cache(maxsize=None)
    def names_in(folder: str) -> set[str]:
        return {"", ".", "..", *(entry.name for entry in list_folder(f"{root}/{folder}"))}

    def is_exact(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in names_in(folder) and (not folder or is_exact(folder))

    return {path for path in paths if not (path.startswith(system.ROOTS) or is_exact(path))}


class Finder:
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
        """As the disk spells it, if only one file fits."""
        top = _top_of(path)
        folder, parts = top or root, []
        for part in filter(None, path[len(top) :].split("/")):
            names = self._names_in(folder)
            found = [part] if part in (".", "..", *names.get(part, ())) else names.get(_loosely(part), ())
            if len(found) != 1:
                return None
            folder = posixpath.join(folder, found[0])
            parts.append(found[0])
        is_file = parts and parts[-1].rpartition(".")[2].lower() in self._extensions and not is_folder(folder)
        return top + "/".join(parts) if is_file and os.path.exists(folder) else None


def relocated(paths: Sequence[str], root: str, table: str, finder: Finder) -> tuple[str, int] | None:
    """For files that are not where their table says: their folder, and how many parts of each path to drop."""
    named = list(filter(None, paths))
    tried = [path.strip("/").split("/") for path in named[:: max(1, len(named) // _NAMES_TRIED)]]
    folders = list(_folders_near(root))
    for dropped in range(max(map(len, tried), default=0)):
        if dropped and any(is_split_folder(parts[dropped - 1]) for parts in tried if parts[dropped:]):
            break  # Another split may well use the same names.
        counts = {
            folder: sum(
                bool(parts[dropped:] and finder.find(f"{root}/{folder}", "/".join(parts[dropped:]))) for parts in tried
            )
            for folder in folders
            if not (dropped and folder == "..")
        }
        best = {real_path(f"{root}/{each}"): each for each, count in counts.items() if 2 * count > len(tried)}
        if len(best) > 1 and not is_held_out(f"{posixpath.splitext(os.path.basename(table))[0]}/"):
            best = {path: each for path, each in best.items() if not is_held_out(f"{each}/")} or best
        if len(best) > 1:
            raise DatasetError(
                f"the files that {table} lists could be in any of {sorted(best.values())}; choose with root="
            )
        if best:
            return next(iter(best.values())), dropped
    return None


def _folders_near(root: str) -> Iterator[str]:
    """Beside the table's folder lie other datasets, unless its name says that it holds only tables."""
    waiting = [".", *[".."] * (os.path.basename(root).lower() in _FOLDERS_OF_TABLES)]
    for count, folder in enumerate(waiting):
        yield folder
        if count < _MOST_FOLDERS_TRIED and folder.count("/") < 3 and is_folder(f"{root}/{folder}"):
            inner = sorted(
                entry.name
                for entry in list_folder(f"{root}/{folder}")
                if entry.is_dir() and not litter_name(entry.name)
            )
            waiting += [f"{folder}/{name}" for name in inner[: max(0, _MOST_FOLDERS_TRIED - len(waiting))]]
    if ".." not in waiting:
        yield ".."


def one_spelling(paths: Iterable[str], root: str) -> dict[str, str]:
    """Spelling -> the one to use, for files that are listed in several. A split would otherwise take them as two."""
    spellings = defaultdict(list)
    for path in paths:
        spellings[normal_path(root, path)].append(path)
    return {
        path: min(group, key=lambda each: (len(each), each))
        for group in spellings.values()
        if group[1:]
        for path in group
    }
