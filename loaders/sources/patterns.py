"""Finds the files whose names follow from a sample's first file, as "{stem}-mask.png" does."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import posixpath
import re
from typing import Callable, Collection, Sequence

import numpy as np

from loaders.errors import DatasetError
from loaders.sources import reasons
from loaders.sources.index import MOST_SLOTS, SLOT_MARK, Index, PathColumn, Skipped
from loaders.sources.picture import PATTERN_FIELD
from loaders.sources.request import Request
from loaders.storage.files import list_folder
from loaders.storage.paths import is_folder

NamesIn = Callable[[str], Sequence[str]]  # a folder -> its files' names, sorted


def matches(pattern: str, first: str, names_in: NamesIn, extensions: Collection[str]) -> list[str]:
    """In natural order. A star stands for any part of a name that has no dot."""
    folder, name = posixpath.split(first)
    fields = {"folder": folder or ".", "name": name, "stem": name.rpartition(".")[0]}
    place, wanted = posixpath.split(pattern)

    def filled(text: str) -> str:
        return PATTERN_FIELD.sub(lambda found: fields[found[1]], text)

    folder = posixpath.normpath(filled(place)) if place else folder
    folder, parts = "" if folder == "." else folder, list(map(filled, wanted.split("*")))
    names, found = names_in(folder), []
    # The ending's letter case does not count, so the search starts from the part before it.
    start, _, ending = parts[0].rpartition(".") if len(parts) == 1 else (parts[0], "", "")
    for other in map(names.__getitem__, range(bisect.bisect_left(names, start + "." * bool(ending)), len(names))):
        if not other.startswith(start + "." * bool(ending)):
            break
        if len(parts) == 1:
            fits = other[len(start) + 1 :].lower() == ending.lower()
        else:
            fits = other.rpartition(".")[2].lower() in extensions and bool(
                _starred(tuple(parts[1:])).fullmatch(other, len(start))
            )
        if fits and posixpath.join(folder, other) != first:
            found.append(posixpath.join(folder, other))
    return sorted(found, key=_natural) if len(found) > 1 else found


@functools.lru_cache(maxsize=64)
def _starred(parts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("".join(f"[^.]*{re.escape(part)}" for part in parts), re.IGNORECASE)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def fault_in(found: Sequence[str], entry: str, pattern: str, request: Request) -> str | None:
    if not found and entry not in request.optional:
        return f"{reasons.NO_PARTNER}: {pattern}"
    if len(found) > (MOST_SLOTS if entry in request.unaligned else 1):
        return f"{reasons.SEVERAL_PARTNERS}: {len(found)} match {pattern}"
    return None


def slots_of(entry: str, pattern: str, request: Request, count: int) -> list[str]:
    is_list = entry in request.unaligned and "*" in pattern.rpartition(".")[0]
    return [f"{entry}{SLOT_MARK}{number}" for number in range(max(1, count))] if is_list else [entry]


def with_patterns(index: Index, request: Request) -> Index:
    """For loose files. A file that a pattern finds is no sample of its own."""

    @functools.lru_cache(maxsize=None)
    def names_in(folder: str) -> list[str]:
        path = index.locate(folder)
        return sorted(entry.name for entry in list_folder(path) if not entry.is_dir()) if is_folder(path) else []

    keys, files, taken = list(index.keys), dict(index.files), set()
    faults: dict[int, Skipped] = {}
    for entry, pattern in request.patterns.items():
        found = [matches(pattern, key, names_in, request.extensions(entry)) for key in keys]
        if not any(found):
            raise DatasetError(f"no file in {index.root} fits {pattern!r}, for {keys[0]!r} or any other sample")
        for row, paths in enumerate(found):
            taken.update(paths)
            if fault := fault_in(paths, entry, pattern, request):
                faults.setdefault(row, Skipped(keys[row], fault))
        for number, slot in enumerate(slots_of(entry, pattern, request, min(MOST_SLOTS, max(map(len, found))))):
            files[slot] = PathColumn(paths[number] if number < len(paths) else "" for paths in found)
    faults = {row: fault for row, fault in faults.items() if keys[row] not in taken and row not in index.unusable}
    kept = np.array([key not in taken for key in keys])
    skipped = (*(file for file in index.skipped if file.path not in taken), *faults.values())
    changes = {"files": files, "skipped": skipped, "unusable": {**index.unusable, **faults}}
    return dataclasses.replace(index, **changes).keeping(kept)  # type: ignore[arg-type]
