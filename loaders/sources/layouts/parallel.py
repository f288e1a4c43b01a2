"""Folders whose files line up by name, one folder for each entry of a sample -> an index."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Collection, Iterator

from loaders import system
from loaders.errors import DatasetError, NoCaptions
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.listing import Listing, existing_folder
from loaders.sources.names import one_form
from loaders.sources.pairing import caption_beside, preferred_captions, without_extension
from loaders.sources.reasons import NO_CAPTION, NO_PARTNER, SEVERAL_PARTNERS, UNCAPTIONED_HINT, UNUSED_CAPTION
from loaders.sources.request import Request
from loaders.storage.paths import normal_path


def open_parallel(folder: str | os.PathLike[str], request: Request, recursive: bool = True) -> Index:
    """Captions lie in the request's subfolder of text, or else beside a sample's files."""
    root, text = existing_folder(folder), request.text and normal_path(request.text)
    subfolders = {name: normal_path(place) for name, place in request.places.items()}
    places = {
        sub: existing_folder(system.slashed(os.path.join(root, sub)))
        for sub in (*subfolders.values(), *filter(None, [text]))
    }
    kinds = {
        sub: {ending for name in subfolders if subfolders[name] == sub for ending in request.extensions(name)}
        for sub in places
    }
    listings = {
        sub: Listing(place, kinds[sub] or request.extensions(), recursive, set(places.values()), rules=request.rules)
        for sub, place in places.items()
    }
    found = {sub: _Subfolder(sub, listings[sub], request.extensions()) for sub in places}
    members = [
        _Subfolder(sub, listings[sub], request.extensions(name), name in request.optional)
        for name, sub in subfolders.items()
    ]
    for member in members[1:] if request.rules > 1 else ():
        member.spell_like(members[0])
    caption_holders = [found[text]] if text else members
    skipped = [file for each in found.values() for file in each.skipped]

    rows, unused_captions = [], {path for each in found.values() for path in each.caption_paths}
    complete = 0
    for stem in sorted({stem for member in members for stem in member.files}):
        paths = [member.prefix + path for member in members for path in member.files.get(stem, ())]
        reason = next(_faults(stem, members), None)
        if reason is None:
            complete += 1
            names = [member.files[stem][0] for member in members if stem in member.files]
            caption = next(filter(None, (each.caption(name) for each in caption_holders for name in names)), "")
            if caption or request.keep_uncaptioned:
                files = (member.prefix + member.files[stem][0] if stem in member.files else "" for member in members)
                rows.append((*files, caption))
                unused_captions.discard(caption)
                continue
        skipped += [Skipped(path, reason or NO_CAPTION) for path in set(paths)]
    skipped += [Skipped(path, UNUSED_CAPTION) for path in unused_captions]
    if text and text not in subfolders.values():
        spare = (path for paths in found[text].files.values() for path in paths)
        skipped += [Skipped(found[text].prefix + path, "in the folder of captions") for path in spare]

    if not rows:
        counts = ", ".join(f"{sum(map(len, member.files.values()))} files in {member.name}" for member in members)
        cause = "no name is in every folder"
        if complete:
            cause = f"none has a caption file; Source(text=...) names the captions' folder{UNCAPTIONED_HINT}"
        raise (NoCaptions if complete else DatasetError)(f"no samples in {root}: found {counts}, but {cause}")
    skipped.sort()
    *columns, captions = map(PathColumn, zip(*rows))
    return Index(root, dict(zip(subfolders, columns)), captions, tuple(skipped))


class _Subfolder:
    def __init__(self, name: str, listing: Listing, extensions: Collection[str], is_optional: bool = False) -> None:
        self.name, self.is_optional = name, is_optional
        self.prefix = "" if name == "." else f"{name}/"
        self.skipped = [Skipped(self.prefix + path, reason) for path, reason in listing.leftovers()]
        self.caption_paths = [self.prefix + path for path in listing.captions]
        self._captions = preferred_captions(listing.captions)
        self._other_forms = {one_form(stem): path for stem, path in self._captions.items() if not stem.isascii()}
        self.files: dict[str, list[str]] = defaultdict(list)
        for path in listing.samples:
            if path.rpartition(".")[2].lower() in extensions:
                self.files[without_extension(path)].append(path)

    def spell_like(self, other: _Subfolder) -> None:
        """For names whose accents are stored in another form."""
        forms = {one_form(stem): stem for stem in other.files if stem not in self.files}
        for stem in [stem for stem in self.files if forms and stem not in other.files and one_form(stem) in forms]:
            self.files[forms[one_form(stem)]] += self.files.pop(stem)

    def caption(self, sample_path: str) -> str | None:
        caption = caption_beside(sample_path, self._captions) or caption_beside(
            one_form(sample_path), self._other_forms
        )
        return caption and self.prefix + caption


def _faults(stem: str, members: list[_Subfolder]) -> Iterator[str]:
    for member in members:
        count = len(member.files.get(stem, ()))
        if count > 1 or not (count or member.is_optional):
            yield f"{SEVERAL_PARTNERS if count else NO_PARTNER} in {member.name}"
