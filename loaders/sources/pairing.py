"""Finds the files that belong to a sample by its name. Folders and tars, captions and columns all pair this way."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from typing import Collection, Iterable, Iterator, Sequence

from loaders.sources import account
from loaders.sources.account import Reason
from loaders.sources.listing import Listing, extension_of, folder_of, stem_of
from loaders.sources.picture import PATTERN_FIELD
from loaders.sources.request import Request
from loaders.sources.strings import Strings
from loaders.sources.table import MOST_SLOTS, SampleTable
from loaders.storage.files import list_folder
from loaders.storage.paths import is_folder

_TWO_DOTS = re.compile(r"\.[^./]*\.")
_STAR = "\x1f"  # stands for a pattern's star, since a name may hold a real one


def one_form(name: str) -> str:
    """Joins accents with their letters, which macOS keeps apart."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


class Files:
    """A set of paths, in which neither an accent's form nor an extension's letter case counts.

    With a `root`, a folder there is listed when a path in it is first looked for.
    """

    def __init__(self, paths: Iterable[str] = (), root: str | None = None) -> None:
        self._root = root
        self._listed: set[str] = set()
        self._paths: dict[str, str] = {}  # each spelling -> the real one
        self.extensions: set[str] = set()
        self._has_inner_dots = False  # as in a.jpg.txt
        self._add(list(paths))

    @classmethod
    def of(cls, listing: Listing) -> Files:
        """Returns a listing's files that are no pictures. It is for captions and columns."""
        files = cls(listing.others(), listing.root)
        files._listed = set(listing.folders)
        return files

    def _add(self, paths: list[str]) -> None:
        self._paths.update(zip(paths, paths))
        joined = "/".join(paths)
        self._has_inner_dots |= bool(_TWO_DOTS.search(joined))
        extensions = {path.rpartition(".")[2] for path in paths}
        self.extensions.update(map(str.lower, extensions))
        if not (extensions <= self.extensions and joined.isascii()):
            for path in sorted(paths):
                self._paths.setdefault(f"{one_form(stem_of(path))}.{extension_of(path)}", path)

    def _list(self, paths: Iterable[str]) -> None:
        """Makes sure that the folders of these paths have been listed."""
        if not self._root:
            return
        for folder in set(map(folder_of, paths)) - self._listed:
            self._listed.add(folder)
            if is_folder(place := os.path.join(self._root, folder)):
                self._add([posixpath.join(folder, entry.name) for entry in list_folder(place) if entry.is_file()])

    def _by_ending(self, stems: Iterable[str], endings: Iterable[str]) -> Iterator[list[str]]:
        """Yields, for each ending that any file has, the path that it makes with each stem, or ""."""
        self._list(stems)
        get = self._paths.get
        for ending in endings:
            if extension_of(ending) in self.extensions:
                ending = f"{stem_of(ending)}.{extension_of(ending)}"
                yield [
                    get(stem + ending) or ("" if stem.isascii() else get(one_form(stem) + ending, "")) for stem in stems
                ]

    def first(self, stems: Sequence[str] | Strings, endings: Iterable[str]) -> list[str]:
        """Returns, for each stem, its file with the first of the endings that it has, or ""."""
        found = [""] * len(stems)
        for paths in self._by_ending(stems, endings):
            found = [earlier or path for earlier, path in zip(found, paths)]
        return found

    def beside(self, names: Sequence[str] | Strings, endings: Sequence[str]) -> list[str]:
        """Returns each picture's file in its own folder, or "". `a.jpg.txt` comes before `a.txt`."""
        by_stem = self.first(list(map(stem_of, names)), endings)
        if not self._has_inner_dots:
            return by_stem
        return [own or shared for own, shared in zip(self.first(names, endings), by_stem)]

    def every(self, stems: Sequence[str], endings: Iterable[str]) -> list[list[str]]:
        """Returns, for each stem, all its files with any of the endings."""
        return [sorted(filter(None, paths)) for paths in zip([""] * len(stems), *self._by_ending(stems, endings))]

    def matching(self, pattern: str, firsts: Sequence[str], extensions: Collection[str]) -> list[list[str]]:
        """Returns, for each of the samples' first files, the others that a pattern finds from it, in natural order."""
        if "/" not in pattern:
            pattern = f"{{folder}}/{pattern}"
        wanted = [_filled(pattern, first) for first in firsts]
        stem, _, extension = pattern.rpartition(".")
        if "*" in stem or (extension != "*" and "*" in extension):
            found = self._starred(wanted, extensions)
        elif PATTERN_FIELD.search(extension):  # It ends in {name}, which brings its own extension.
            found = [self.every([stem_of(path)], [f".{extension_of(path)}"])[0] for path in wanted]
        else:
            endings = extensions if extension == "*" else [extension]
            found = self.every(list(map(stem_of, wanted)), [f".{each}" for each in endings])
        return [[path for path in paths if path != first] for first, paths in zip(firsts, found)]

    def _starred(self, wanted: Sequence[str], extensions: Collection[str]) -> list[list[str]]:
        """Matches patterns whose stars stand for any part of a name that has no dot.

        Trying each file on each pattern would take quadratic time. So a pattern is known by its rarest piece between
        stars, and is tried only on the files that hold this piece.
        """
        self._list(wanted)
        pieces = [_comparable(path).rpartition("/")[2].split(_STAR) for path in wanted]
        rarest = max(range(len(pieces[0])), key=lambda number: len({own[number] for own in pieces}))
        rows = defaultdict(list)
        for row, own in enumerate(pieces):
            rows[one_form(folder_of(wanted[row])), own[rarest]].append(row)
        lengths = {len(piece) for _, piece in rows}
        found: list[list[str]] = [[] for _ in wanted]
        for path in sorted({path for path in self._paths.values() if extension_of(path) in extensions}, key=_natural):
            folder, _, name = _comparable(path).rpartition("/")
            held = {name[start : start + length] for start in range(len(name) if rarest else 1) for length in lengths}
            for row in (row for piece in held for row in rows.get((folder, piece), ())):
                if _fits(name, pieces[row]):
                    found[row].append(path)
        return found


def _filled(pattern: str, first: str) -> str:
    """Returns the path that a pattern gives for a sample. Its stars become `_STAR`."""
    folder, name = posixpath.split(first)
    fields = {"folder": folder or ".", "name": name, "stem": stem_of(name)}
    return posixpath.normpath(PATTERN_FIELD.sub(lambda field: fields[field[1]], pattern.replace("*", _STAR)))


def _comparable(path: str) -> str:
    stem, dot, extension = one_form(path).rpartition(".")
    return stem + dot + (extension.lower() if dot else extension)


def _fits(name: str, pieces: Sequence[str]) -> bool:
    """Whether a name is these pieces, with text that has no dot between them."""
    if name.count(".") != "".join(pieces).count(".") or not name.startswith(pieces[0]):
        return False
    done = len(pieces[0])
    for piece in pieces[1:-1]:
        if (start := name.find(piece, done)) < 0:
            return False
        done = start + len(piece)
    return name.endswith(pieces[-1], done)


def _natural(name: str) -> list[str]:
    """A sort key that puts 9 before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def stems_of(path: str, marks: str = ".") -> list[str]:
    """Returns the path cut at each of the `marks` in its file's name, the longest first."""
    return [path[:end] for end in range(len(path) - 1, path.rfind("/") + 1, -1) if path[end] in marks]


def add_partners(table: SampleTable, entry: str, found: Sequence[Sequence[str]], request: Request) -> None:
    """Gives an entry the files that were found for each row, and loses the rows that have too few or too many."""
    place = request.patterns.get(entry) or request.places[entry]
    is_list = entry in request.unaligned and "*" in stem_of(place)
    for row, paths in enumerate(found):
        if not paths and entry not in request.optional:
            table.lose([row], Reason(account.NO_PARTNER, place))
        elif len(paths) > (MOST_SLOTS if entry in request.unaligned else 1):
            table.lose([row], Reason(account.SEVERAL_PARTNERS, f"{len(paths)} match {place}"))
    table.put_files(entry, found, is_list)


def add_patterns(table: SampleTable, files: Files, request: Request) -> set[str]:
    """Adds the entries that patterns name, and returns every file that they found. None of those is a sample."""
    names = list(table.names)
    taken: set[str] = set()
    for entry, pattern in request.patterns.items():
        found = files.matching(pattern, names, request.extensions(entry))
        add_partners(table, entry, found, request)
        taken.update(*found)
    return taken
