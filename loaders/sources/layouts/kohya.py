"""kohya's folders: `10_sks dog` repeats its images ten times, and captions those that have no caption file."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections import Counter
from typing import Any

import numpy as np

from loaders.sources.index import Index, Skipped
from loaders.sources.layouts.manifest import open_manifest
from loaders.sources.layouts.records import USUAL_FILE_COLUMNS
from loaders.sources.layouts.sidecar import index_with_fallback
from loaders.sources.listing import Listing, existing_folder
from loaders.sources.pairing import CAPTION_EXTENSIONS, pair_files
from loaders.sources.patterns import with_patterns
from loaders.sources.request import Request
from loaders.sources.tables.read import read_table
from loaders.sources.tables.table import Table
from loaders.storage.paths import normal_path, relative_path

_NAME = re.compile(r"([0-9]{1,9})_(.*)", re.DOTALL)
_LEAST_YEAR = 1000
_REGULARISATION = re.compile(r"(?i)(?:^|/)reg(?:ulari[sz]ation)?(?:[-_ ]?(?:images?|imgs?|data))?/")


def doubt_about_kohya(listing: Listing, request: Request) -> str | None:
    """None if the folders are kohya's, "" if they are nothing like it, and else why their numbers are not repeats."""
    named = {folder: match for folder in sorted(listing.samples_per_folder) if (match := _match(folder))}
    if not named:
        own = _match(listing.root) if "" in listing.samples_per_folder and request.rules > 1 else None
        if not own or not 1 < int(own[1]) <= _LEAST_YEAR or own[1][0] == "0":
            return ""
        # Without caption files, the folder's name is the only caption that there is.
        has_text = listing.captions or listing.others or request.keep_uncaptioned
        return (
            f'the folder\'s own name is not applied; layout="kohya" would read it as {own[1]} repeats'
            if has_text
            else None
        )
    numbers = sorted(int(match[1]) for match in named.values())
    _, _, from_afar = pair_files(listing.samples, listing.captions)
    doubts = {
        "most images lie in other folders": 2 * sum(map(listing.samples_per_folder.__getitem__, named))
        < len(listing.samples),
        "the numbers look like dates or serial numbers": (
            numbers[-1] >= _LEAST_YEAR if request.rules == 1 else _are_dates(numbers)
        )
        or any(match[1] != str(int(match[1])) for match in named.values())
        or (len(numbers) > 2 and numbers[0] < 2 and numbers == list(range(numbers[0], numbers[-1] + 1))),
        "the captions lie in a tree of their own": 2 * len(from_afar) > len(listing.samples),
    }
    folder = max(named, key=lambda folder: int(named[folder][1]))
    meaning = f'layout="kohya" would read {folder!r} as {numbers[-1]:,} repeats; it was not chosen because'
    return next((f"{meaning} {doubt}" for doubt, holds in doubts.items() if holds), None)


def _are_dates(numbers: list[int]) -> bool:
    """A round count such as 1,000 or 2,000 is repeats, if small counts lie beside it."""
    large = [number for number in numbers if number >= _LEAST_YEAR]
    return bool(large) and (
        len(large) == len(numbers) or any(number % 100 or number > 10 * _LEAST_YEAR for number in large)
    )


def open_kohya(listing: Listing, request: Request) -> Index:
    matches = {folder: _match(folder or os.path.basename(listing.root)) for folder in listing.samples_per_folder}
    named = {folder: match for folder, match in sorted(matches.items()) if match and int(match[1])}
    repeats, skipped = {}, listing.leftovers()
    for path in listing.samples:
        folder = posixpath.dirname(path)
        if folder in named:
            repeats[path] = float(named[folder][1])
        else:
            reason = "its folder has 0 repeats" if matches[folder] else "not directly in a folder named like 10_name"
            skipped.append(Skipped(path, reason))
    index, inferred = index_with_fallback(
        listing, request, repeats, lambda path: named[posixpath.dirname(path)][2], listing.captions, skipped
    )
    uncaptioned = Counter(map(posixpath.dirname, inferred))
    notes = tuple(
        f"{folder or '.'!r}: {listing.samples_per_folder[folder]:,} images x {int(match[1]):,} repeats"
        + f", {uncaptioned[folder]:,} captioned {match[2]!r} from the folder's name" * bool(uncaptioned[folder])
        for folder, match in named.items()
    )
    index = dataclasses.replace(index, notes=(*notes, *index.notes), lines="first")
    return _with_regularisation(index) if request.rules > 1 else index


def _with_regularisation(index: Index) -> Index:
    """The pictures under reg/ keep their folders' own repeats. kohya would repeat them to match the others."""
    is_reg = np.array([bool(_REGULARISATION.search(key)) for key in index.keys])
    if is_reg.all() or not is_reg.any():
        return index
    note = (
        f"{is_reg.sum():,} regularisation pictures, such as {index.keys[int(is_reg.argmax())]!r}, never get a trigger, "
        'and columns=["is_reg"] marks them. To have as many of them as of the others, give a dataset TOML'
    )
    table = Table(index.root, "image").filled(({"is_reg": each}, row) for row, each in enumerate(is_reg.tolist()))
    rows = frozenset(np.flatnonzero(is_reg).tolist())
    return dataclasses.replace(index, regularising=rows, records=table, notes=(*index.notes, note))


def open_kohya_with_flat_folders(root: str, request: Request) -> Index | None:
    """kohya keeps all masks in one folder, whichever numbered folders their images are in."""
    (first, place), *others = request.places.items()
    folders = {name: normal_path(root, each) for name, each in others}
    if not others or request.text or request.arrays or root in folders.values():
        return None
    if any(set(Listing(folder).samples_per_folder) != {""} for folder in folders.values()):
        return None
    top = normal_path(root, place)
    listing = Listing(top, elsewhere=set(folders.values()), rules=request.rules)
    if "" in listing.samples_per_folder or doubt_about_kohya(listing, request) is not None:
        return None
    index = open_kohya(listing, request)
    patterns = {name: f"{relative_path(folder, top)}/{{stem}}.*" for name, folder in folders.items()}
    index = dataclasses.replace(index, files={first: index.keys}, layout="kohya")
    return with_patterns(index, dataclasses.replace(request, patterns=patterns))


def _match(folder: str) -> re.Match[str] | None:
    return _NAME.fullmatch(posixpath.basename(folder))


def open_subset(folder: str, ending: str | None, class_tokens: str | None) -> Index:
    """One `image_dir` of a dataset TOML. As in kohya, its subfolders are not read."""
    endings = [ending.rpartition(".")[2].lower()] if ending else CAPTION_EXTENSIONS
    listing = Listing(existing_folder(folder), recursive=False, caption_extensions=endings)
    index, inferred = index_with_fallback(
        listing,
        Request(rules=1),
        dict.fromkeys(listing.samples, 1.0),
        lambda _: class_tokens or "",
        listing.captions,
        listing.leftovers(),
    )
    instead = f"are captioned {class_tokens!r}" if class_tokens else "there are no class_tokens, so they get no caption"
    notes = [f"{len(inferred):,} images have no {ending or 'caption'} file, and {instead}"] * bool(inferred)
    if (
        ending
        and inferred
        and (others := [path for path in listing.others if path.lower().endswith((".txt", ".caption"))])
    ):
        notes.append(f"caption_extension passes over {len(others):,} files, such as {min(others)!r}")
    return dataclasses.replace(index, layout="kohya", notes=(*notes, *index.notes), repeats=None)


def open_metadata_subset(path: str, folder: str | None, separator: str) -> Index:
    """A `metadata_file` of a dataset TOML. A sample's tags follow its caption."""
    table = read_table(path, USUAL_FILE_COLUMNS)
    cells = [table.columns.get(name) or [None] * len(table) for name in ("caption", "tags")]
    texts = [separator.join(filter(None, map(_text, parts))).split("\n") for parts in zip(*cells)]
    table.columns["caption"] = texts
    request = Request(text="caption", root=folder and existing_folder(folder), keep_uncaptioned=True)
    return dataclasses.replace(open_manifest(table, request), layout="kohya")


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else ""
