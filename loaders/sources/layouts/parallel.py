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
from loaders.sources.caption_cells import give_caption_files
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.layouts import kohya
from loaders.sources.layouts.caption_files import CAPTION_ENDINGS
from loaders.sources.layouts.paired import read_paired
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.layouts.unlisted import compacted, picture_table
from loaders.sources.listing import Listing, existing_folder, extension_of, prefix_of, stem_of
from loaders.sources.pairing import Files, add_partners, add_patterns, endings_of, filled_in
from loaders.sources.request import Request
from loaders.sources.table import SampleTable
from loaders.storage.paths import is_folder, normal_path, relative_path


def _top(place: str) -> str:
    """Returns a subfolder as `Listing` spells it."""
    top = normal_path(place)
    return "" if top == "." else top


def names_subfolders(root: str, request: Request) -> bool:
    """Whether the request's places are subfolders, and not columns. If it names none for files, its text's counts."""
    places = list(filter(None, request.places.values()))
    if not places and request.text:
        places = [request.text]
    return bool(places) and all(is_folder(os.path.join(root, place)) for place in places)


def list_subfolders(root: str, request: Request, recursive: bool = True) -> Listing:
    """Lists the subfolders that a request names. It raises if one for pictures or arrays is missing."""
    tops = list(map(_top, request.places.values()))
    for top in tops:
        existing_folder(normal_path(root, top))
    if request.text and is_folder(os.path.join(root, request.text)):
        tops.append(_top(request.text))
    extensions = {extension for entry in request.places for extension in request.extensions(entry)}
    return Listing(root, extensions, list(dict.fromkeys(tops)), recursive)


def read_parallel(listing: Listing, request: Request) -> Reading:
    """Returns a sample for each file of the first entry's subfolder, with the files of the same stem in the others."""
    tops = {entry: _top(place) for entry, place in request.places.items()}
    members = {entry: _files_under(listing, top, request.extensions(entry)) for entry, top in tops.items()}
    table = _line_up(listing, tops, members, request)
    has_complete_sample = table.count > 0

    paths = _caption_files(table, listing, tops, request)
    sureness = Sureness.BARE_PICTURES
    if paths is not None:
        give_caption_files(table, paths, request.keep_uncaptioned)
        if paths and sum(map(bool, paths)) >= len(paths) / 2:
            sureness = Sureness.USUAL
    refusal = None if table.count else _refusal(listing, request, members, has_complete_sample)
    return Reading(compacted(table), sureness, {"layout": "parallel"}, refusal)


def _files_under(listing: Listing, top: str, extensions: Collection[str]) -> list[str]:
    """Returns the paths, from a subfolder, of its files that have one of the extensions.

    Another of the listing's tops may lie inside it. That one's files are left out.
    """
    prefix = prefix_of(top)
    inner_tops = tuple(f"{other}/" for other in listing.tops if other != top and other.startswith(prefix))
    paths = (path for path in listing.pictures if path.startswith(prefix) and not path.startswith(inner_tops))
    return [path[len(prefix) :] for path in paths if extension_of(path) in extensions]


def _line_up(listing: Listing, tops: dict[str, str], members: dict[str, list[str]], request: Request) -> SampleTable:
    """Returns the table of files. It takes each entry's subfolder, and the `members` of that by their paths there."""
    first, *other_entries = tops
    names = sorted(members[first], key=stem_of)
    table = picture_table(listing, [posixpath.join(tops[first], name) for name in names], first)
    table.layout = "parallel"
    stems = list(map(stem_of, names))
    uses = Counter(stems)
    twins = [row for row, stem in enumerate(stems) if uses[stem] > 1]
    table.lose(twins, Reason(account.SEVERAL_PARTNERS, tops[first] or "."))

    pictures = Files(listing.pictures)
    for entry in other_entries:
        top = tops[entry]
        partners = pictures.every([posixpath.join(top, stem) for stem in stems], endings_of(request.extensions(entry)))
        add_partners(table, entry, partners, request)
        if entry not in request.optional:
            paths = {posixpath.join(top, name) for name in members[entry]}
            table.account.skip(paths.difference(*partners), account.NO_FIRST_FILE)
    return table


def _caption_files(table: SampleTable, listing: Listing, tops: dict[str, str], request: Request) -> list[str] | None:
    """Returns each row's caption file or "", or None if `select` is to make the captions.

    They lie in the request's subfolder of text, or else beside any of a sample's files.
    """
    if not request.reads_text:
        return None
    text_top = None
    if request.text is not None:
        text_top = _top(request.text)
        if not request.text or text_top not in listing.tops:  # It names no subfolder.
            return None
    files = Files.of(listing)
    paths = [""] * len(table)
    for entry, top in tops.items():
        start = len(prefix_of(top))
        folder = top if text_top is None else text_top
        names = [posixpath.join(folder, name[start:]) if name else "" for name in table.files[entry]]
        paths = filled_in(paths, files.beside(names, CAPTION_ENDINGS))
    return paths


def _refusal(
    listing: Listing, request: Request, members: dict[str, list[str]], has_complete_sample: bool
) -> DatasetError:
    """Returns the error for subfolders that give no usable sample."""
    counts = ", ".join(f"{len(members[entry])} files in {place or '.'}" for entry, place in request.places.items())
    problem = f"no samples in {listing.root}: found {counts}"
    if not has_complete_sample:
        return DatasetError(f"{problem}, but no name is in every folder")
    return NoCaptions(f"{problem}, but none has a caption file; Source(text=) names the captions' folder", NO_CAPTIONS)


def read_kohya_with_flat_folders(listing: Listing, request: Request) -> SampleTable | None:
    """Returns kohya's table if the first entry's subfolder is in its layout, and the other subfolders are flat.

    kohya keeps all masks in one folder, whichever numbered folders their images are in.
    """
    first_top, *other_tops = listing.tops
    are_flat = all(top and top in listing.counts for top in other_tops)
    if not other_tops or not are_flat or request.text or request.arrays:
        return None
    root = normal_path(listing.root, first_top)
    folders = {entry: relative_path(normal_path(listing.root, place), root) for entry, place in request.places.items()}
    del folders[request.first]
    images = Listing(root, request.extensions(request.first), elsewhere=folders.values())
    if "" in images.counts or not kohya.has_counted_folders(images) or kohya.doubt(images, captioned=1, from_afar=0):
        return None
    table = read_paired(images, request, "kohya").table
    assert table is not None
    patterns = {entry: f"{folder}/{{stem}}.*" for entry, folder in folders.items()}
    add_patterns(table, Files(root=root), dataclasses.replace(request, patterns=patterns))
    return table
