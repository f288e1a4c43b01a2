"""Subfolders whose files line up by name, one for each entry of a sample."""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections import Counter
from typing import Collection

from loaders.errors import DatasetError, NoCaptions
from loaders.sources import account
from loaders.sources.account import Reason
from loaders.sources.caption_cells import Texts, give_captions
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.layouts.caption_files import CAPTION_ENDINGS
from loaders.sources.layouts.named import doubt_about_kohya
from loaders.sources.layouts.paired import compacted, picture_table, read_paired
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, existing_folder, extension_of, stem_of
from loaders.sources.pairing import Files, add_partners, add_patterns
from loaders.sources.request import Request
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.storage.paths import is_folder, normal_path, relative_path


def _top(place: str) -> str:
    """Returns a subfolder as `Listing` spells it."""
    return "" if normal_path(place) == "." else normal_path(place)


def names_subfolders(root: str, request: Request) -> bool:
    """Whether the request's places are subfolders, and not columns."""
    places = [*filter(None, request.places.values())] or filter(None, [request.text])
    return {is_folder(os.path.join(root, place)) for place in places} == {True}


def list_subfolders(root: str, request: Request, recursive: bool = True) -> Listing:
    tops = [_top(place) for place in request.places.values()]
    for top in tops:
        existing_folder(normal_path(root, top))
    if request.text and is_folder(os.path.join(root, request.text)):
        tops.append(_top(request.text))
    extensions = {extension for entry in request.places for extension in request.extensions(entry)}
    return Listing(root, extensions, list(dict.fromkeys(tops)), recursive)


def read_parallel(listing: Listing, request: Request) -> Reading:
    """Captions lie in the request's subfolder of text, or else beside any of a sample's files."""
    tops = {entry: _top(place) for entry, place in request.places.items()}
    text = _top(request.text) if request.text and _top(request.text) in listing.tops else None
    members = {entry: _under(listing, top, request.extensions(entry)) for entry, top in tops.items()}
    inner = sorted(members[request.first], key=stem_of)
    table = picture_table(listing, [posixpath.join(tops[request.first], name) for name in inner], request.first)
    table.layout = "parallel"
    uses = Counter(map(stem_of, inner))
    twins = (row for row, name in enumerate(inner) if uses[stem_of(name)] > 1)
    table.lose(twins, Reason(account.SEVERAL_PARTNERS, tops[request.first] or "."))

    pictures = Files(listing.pictures)
    for entry, top in list(tops.items())[1:]:
        stems = [posixpath.join(top, stem_of(name)) for name in inner]
        found = pictures.every(stems, [f".{extension}" for extension in request.extensions(entry)])
        add_partners(table, entry, found, request)
        lone = {posixpath.join(top, name) for name in members[entry]}.difference(*found)
        table.account.skip(lone if entry not in request.optional else (), account.NO_FIRST_FILE)
    complete = table.count

    paths = [""] * len(table)
    if request.reads_text and (request.text is None or text is not None):
        others = Files.of(listing)
        for entry, top in tops.items():
            start = len(top and f"{top}/")
            names = [
                name and posixpath.join(top if text is None else text, name[start:]) for name in table.files[entry]
            ]
            paths = [earlier or path for earlier, path in zip(paths, others.beside(names, CAPTION_ENDINGS))]
        table.caption_files = Strings(paths)
        give_captions(table, Texts([""] * len(table), {}), request.keep_uncaptioned)
    refusal = None if table.count else _refusal(listing, request, members, complete)
    sureness = Sureness.USUAL if 2 * sum(map(bool, paths)) >= len(paths) > 0 else Sureness.BARE_PICTURES
    return Reading(compacted(table), sureness, {"layout": "parallel"}, refusal)


def _under(listing: Listing, top: str, extensions: Collection[str]) -> list[str]:
    """Returns the paths, from a subfolder, of its files that have one of the extensions."""
    prefix = top and f"{top}/"
    deeper = tuple(f"{other}/" for other in listing.tops if other != top and other.startswith(prefix))
    paths = (path for path in listing.pictures if path.startswith(prefix) and not path.startswith(deeper))
    return [path[len(prefix) :] for path in paths if extension_of(path) in extensions]


def _refusal(listing: Listing, request: Request, members: dict[str, list[str]], complete: int) -> DatasetError:
    counts = ", ".join(f"{len(members[entry])} files in {place or '.'}" for entry, place in request.places.items())
    start = f"no samples in {listing.root}: found {counts}"
    if not complete:
        return DatasetError(f"{start}, but no name is in every folder")
    return NoCaptions(f"{start}, but none has a caption file; Source(text=) names the captions' folder", NO_CAPTIONS)


def read_kohya_with_flat_folders(listing: Listing, request: Request) -> SampleTable | None:
    """kohya keeps all masks in one folder, whichever numbered folders their images are in."""
    first, *others = listing.tops
    if not others or request.text or request.arrays or "" in others or not listing.counts.keys() >= {*others}:
        return None
    root = normal_path(listing.root, first)
    folders = {entry: relative_path(normal_path(listing.root, place), root) for entry, place in request.places.items()}
    del folders[request.first]
    numbered = Listing(root, elsewhere=folders.values())
    if "" in numbered.counts or doubt_about_kohya(numbered, 1, 0) is not None:
        return None
    table = read_paired(numbered, request, "kohya").table
    assert table is not None
    patterns = {entry: f"{folder}/{{stem}}.*" for entry, folder in folders.items()}
    add_patterns(table, Files(root=root), dataclasses.replace(request, patterns=patterns))
    return table
