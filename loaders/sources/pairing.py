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
    """Returns a name with its accents joined to their letters, which macOS keeps apart."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


class Files:
    """A set of paths, in which neither an accent's form nor an extension's letter case counts.

    With a `root`, a folder there is listed when a path in it is first looked for.

    An *ending* is what follows a stem, such as ".txt" or "_caption.txt".
    """

    def __init__(self, paths: Iterable[str] = (), root: str | None = None) -> None:
        self._root = root
        self._listed_folders: set[str] = set()
        self._paths: dict[str, str] = {}  # each spelling -> the real one
        self._extensions: set[str] = set()  # in lower case
        self._has_inner_dots = False  # as in a.jpg.txt
        self._add(list(paths))

    @classmethod
    def of(cls, listing: Listing) -> Files:
        """Returns a listing's files that are no pictures, among which captions and columns are looked for."""
        files = cls(listing.others(), listing.root)
        files._listed_folders = set(listing.folders)
        return files

    def first(self, stems: Sequence[str] | Strings, endings: Iterable[str]) -> list[str]:
        """Returns, for each stem, its file with the first of the endings that it has, or ""."""
        paths = [""] * len(stems)
        for with_ending in self._by_ending(stems, endings):
            paths = filled_in(paths, with_ending)
        return paths

    def beside(self, names: Sequence[str] | Strings, endings: Sequence[str]) -> list[str]:
        """Returns each picture's file in the same folder, or "". `a.jpg.txt` comes before `a.txt`."""
        by_stem = self.first(list(map(stem_of, names)), endings)
        if not self._has_inner_dots:
            return by_stem
        return filled_in(self.first(names, endings), by_stem)

    def every(self, stems: Sequence[str], endings: Iterable[str]) -> list[list[str]]:
        """Returns, for each stem, all its files with any of the endings, sorted."""
        blanks = [""] * len(stems)  # They give each stem a row, even if no file has any of the endings.
        rows = zip(blanks, *self._by_ending(stems, endings))
        return [sorted(filter(None, paths)) for paths in rows]

    def matching(self, pattern: str, firsts: Sequence[str], extensions: Collection[str]) -> list[list[str]]:
        """Returns, for each sample's first file, the other files that a pattern finds from it, in natural order.

        A star matches only files with one of the `extensions`.
        """
        if "/" not in pattern:
            pattern = f"{{folder}}/{pattern}"
        targets = [_filled_pattern(pattern, first) for first in firsts]
        stem, _, extension = pattern.rpartition(".")
        if "*" in stem or (extension != "*" and "*" in extension):
            matches = self._match_stars(targets, extensions)
        elif PATTERN_FIELD.search(extension):  # It ends in {name}, which brings its own extension.
            matches = [self.every([stem_of(path)], endings_of([extension_of(path)]))[0] for path in targets]
        else:
            endings = endings_of(extensions if extension == "*" else [extension])
            matches = self.every(list(map(stem_of, targets)), endings)
        return [[path for path in paths if path != first] for first, paths in zip(firsts, matches)]

    def _add(self, paths: list[str]) -> None:
        """Adds paths under their real spellings, and under their normal ones where those differ."""
        self._paths.update(zip(paths, paths))
        joined = "/".join(paths)  # One test of this string stands for millions of tests of paths.
        self._has_inner_dots |= bool(_TWO_DOTS.search(joined))
        spelled_extensions = {path.rpartition(".")[2] for path in paths}
        self._extensions.update(map(str.lower, spelled_extensions))
        are_normal = spelled_extensions <= self._extensions and joined.isascii()
        if not are_normal:
            for path in sorted(paths):
                self._paths.setdefault(f"{one_form(stem_of(path))}.{extension_of(path)}", path)

    def _list_folders_of(self, paths: Iterable[str]) -> None:
        """Adds the files in the folders of these paths, unless that was done before."""
        if not self._root:
            return
        for folder in set(map(folder_of, paths)) - self._listed_folders:
            self._listed_folders.add(folder)
            full_path = os.path.join(self._root, folder)
            if is_folder(full_path):
                self._add([posixpath.join(folder, entry.name) for entry in list_folder(full_path) if entry.is_file()])

    def _by_ending(self, stems: Iterable[str], endings: Iterable[str]) -> Iterator[list[str]]:
        """Yields a list for each ending that any file has. It holds each stem's file with that ending, or ""."""
        self._list_folders_of(stems)
        get = self._paths.get
        for ending in endings:
            if extension_of(ending) in self._extensions:
                ending = f"{stem_of(ending)}.{extension_of(ending)}"
                # This runs for every sample, so only a stem with accents is looked up again, in its normal form.
                yield [
                    get(stem + ending) or ("" if stem.isascii() else get(one_form(stem) + ending, "")) for stem in stems
                ]

    def _match_stars(self, targets: Sequence[str], extensions: Collection[str]) -> list[list[str]]:
        """Returns the files that match each target, whose stars stand for any part of a name that has no dot.

        Trying each file on each target would take quadratic time. So the targets are cut into pieces at their stars,
        and indexed by the piece that differs most between them. A file is tried only on those whose piece it holds.
        """
        self._list_folders_of(targets)
        pieces_by_row = [_comparable(target).rpartition("/")[2].split(_STAR) for target in targets]
        variety = [len(set(same_position)) for same_position in zip(*pieces_by_row)]
        key_position = variety.index(max(variety))
        rows_by_key = defaultdict(list)
        for row, target in enumerate(targets):
            rows_by_key[one_form(folder_of(target)), pieces_by_row[row][key_position]].append(row)
        key_lengths = {len(piece) for _, piece in rows_by_key}

        candidates = {path for path in self._paths.values() if extension_of(path) in extensions}
        matches: list[list[str]] = [[] for _ in targets]
        for path in sorted(candidates, key=_natural_order):
            folder, _, name = _comparable(path).rpartition("/")
            starts = range(len(name)) if key_position else [0]  # The first piece can only be at the start.
            for piece in {name[start : start + length] for start in starts for length in key_lengths}:
                for row in rows_by_key.get((folder, piece), ()):
                    if _fits(name, pieces_by_row[row]):
                        matches[row].append(path)
        return matches


def endings_of(extensions: Iterable[str]) -> list[str]:
    """Returns the extensions, each after a dot."""
    return [f".{extension}" for extension in extensions]


def filled_in(values: Iterable[str], fallbacks: Iterable[str]) -> list[str]:
    """Returns the values, with each blank one replaced by its fallback."""
    return [value or fallback for value, fallback in zip(values, fallbacks)]


def _filled_pattern(pattern: str, first: str) -> str:
    """Returns the path that a pattern gives for a sample's first file. Its stars become `_STAR`."""
    folder, name = posixpath.split(first)
    fields = {"folder": folder or ".", "name": name, "stem": stem_of(name)}
    path = PATTERN_FIELD.sub(lambda field: fields[field[1]], pattern.replace("*", _STAR))
    return posixpath.normpath(path)


def _comparable(path: str) -> str:
    """Returns a path with its accents in one form, and any extension in lower case."""
    stem, dot, extension = one_form(path).rpartition(".")
    if not dot:
        return extension
    return f"{stem}.{extension.lower()}"


def _fits(name: str, pieces: Sequence[str]) -> bool:
    """Whether a name is these pieces, with text that has no dot between them."""
    if name.count(".") != "".join(pieces).count(".") or not name.startswith(pieces[0]):
        return False
    position = len(pieces[0])
    for piece in pieces[1:-1]:
        start = name.find(piece, position)
        if start < 0:
            return False
        position = start + len(piece)
    return name.endswith(pieces[-1], position)


def _natural_order(name: str) -> list[str]:
    """Returns a sort key that puts 9 before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def stems_of(path: str, marks: str = ".") -> list[str]:
    """Returns the path cut at each of the `marks` in its file's name, the longest first.

    A mark that starts the name does not count.
    """
    name_start = path.rfind("/") + 1
    return [path[:end] for end in range(len(path) - 1, name_start, -1) if path[end] in marks]


def add_partners(table: SampleTable, entry: str, found: Sequence[Sequence[str]], request: Request) -> None:
    """Gives an entry the files that were found for each row, and loses the rows that have too few or too many."""
    place = request.patterns.get(entry) or request.places[entry]
    is_unaligned = entry in request.unaligned
    most_files = MOST_SLOTS if is_unaligned else 1
    for row, paths in enumerate(found):
        if not paths and entry not in request.optional:
            table.lose([row], Reason(account.NO_PARTNER, place))
        elif len(paths) > most_files:
            table.lose([row], Reason(account.SEVERAL_PARTNERS, f"{len(paths)} match {place}"))
    is_list = is_unaligned and "*" in stem_of(place)
    table.put_files(entry, found, is_list)


def add_patterns(table: SampleTable, files: Files, request: Request) -> set[str]:
    """Adds the entries that patterns name. Returns every file that they found, none of which is a sample."""
    names = list(table.names)
    partners: set[str] = set()
    for entry, pattern in request.patterns.items():
        matches = files.matching(pattern, names, request.extensions(entry))
        add_partners(table, entry, matches, request)
        partners.update(*matches)
    return partners
