"""Folders whose files line up by name, one folder for each entry of a sample -> an index."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Collection, Iterator, Mapping

from loaders.errors import DatasetError
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.listing import Listing, existing_folder
from loaders.sources.pairing import caption_beside, preferred_captions, without_extension
from loaders.sources.reasons import NO_CAPTION, NO_PARTNER, SEVERAL_PARTNERS, UNCAPTIONED_HINT, UNUSED_CAPTION


def open_parallel(
    folder: str | os.PathLike[str],
    subfolders: Mapping[str, str],
    extensions: Collection[str],
    text: str | None = None,
    keep_uncaptioned: bool = False,
    recursive: bool = True,
) -> Index:
    """Captions lie in the subfolder `text`, or else beside a sample's files."""
    root = existing_folder(folder)
    places = {sub: existing_folder(os.path.join(root, sub)) for sub in (*subfolders.values(), *filter(None, [text]))}
    found = {
        sub: _Subfolder(sub, Listing(place, extensions, recursive, set(places.values())))
        for sub, place in places.items()
    }
    members = [found[sub] for sub in subfolders.values()]
    caption_holders = [found[text]] if text else members
    skipped = [file for each in found.values() for file in each.skipped]

    rows, unused_captions = [], {path for each in found.values() for path in each.caption_paths}
    complete = 0
    for stem in sorted({stem for member in members for stem in member.files}):
        paths = [member.prefix + path for member in members for path in member.files.get(stem, ())]
        reason = next(_faults(stem, members), None)
        if reason is None:
            complete += 1
            names = [member.files[stem][0] for member in members]
            caption = next(filter(None, (each.caption(name) for each in caption_holders for name in names)), "")
            if caption or keep_uncaptioned:
                rows.append((*paths, caption))
                unused_captions.discard(caption)
                continue
        skipped += [Skipped(path, reason or NO_CAPTION) for path in set(paths)]
    skipped += [Skipped(path, UNUSED_CAPTION) for path in unused_captions]
    if text and found[text] not in members:
        spare = (path for paths in found[text].files.values() for path in paths)
        skipped += [Skipped(found[text].prefix + path, "in the folder of captions") for path in spare]

    if not rows:
        counts = ", ".join(f"{sum(map(len, member.files.values()))} files in {member.name}" for member in members)
        cause = "no name is in every folder"
        if complete:
            cause = f"none has a caption file; Source(text=...) names the captions' folder{UNCAPTIONED_HINT}"
        raise DatasetError(f"no samples in {root}: found {counts}, but {cause}")
    skipped.sort()
    *files, captions = map(PathColumn, zip(*rows))
    return Index(root, dict(zip(subfolders, files)), captions, tuple(skipped))


class _Subfolder:
    def __init__(self, name: str, listing: Listing) -> None:
        self.name = name
        self.prefix = "" if name == "." else f"{name}/"
        self.skipped = [Skipped(self.prefix + path, reason) for path, reason in listing.leftovers()]
        self.caption_paths = [self.prefix + path for path in listing.captions]
        self._captions = preferred_captions(listing.captions)
        self.files: dict[str, list[str]] = defaultdict(list)
        for path in listing.samples:
            self.files[without_extension(path)].append(path)

    def caption(self, sample_path: str) -> str | None:
        caption = caption_beside(sample_path, self._captions)
        return caption and self.prefix + caption


def _faults(stem: str, members: list[_Subfolder]) -> Iterator[str]:
    for member in members:
        count = len(member.files.get(stem, ()))
        if count != 1:
            yield f"{SEVERAL_PARTNERS if count else NO_PARTNER} in {member.name}"
