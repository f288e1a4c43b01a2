"""Images with caption files, beside them or in a parallel tree."""

from __future__ import annotations

import json
import os
from typing import Callable, Iterable, Mapping

import numpy as np

from loaders.errors import DatasetError, NoCaptions
from loaders.sources.caption_files import find_captions
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.listing import Listing
from loaders.sources.reasons import ARCHIVE, NO_CAPTION, UNCAPTIONED_HINT, UNUSED_CAPTION, summarize
from loaders.sources.request import Request


def open_sidecar(listing: Listing, request: Request) -> Index:
    files, texts, metadata, unpaired, notes = find_captions(listing, listing.samples, listing.captions, request)
    leftovers, keys = listing.leftovers(metadata), [*files, *texts]
    if request.keep_uncaptioned:
        unpaired = [
            file
            for file in unpaired
            if file.reason == UNUSED_CAPTION or (file.reason != NO_CAPTION and request.reads_text)
        ]
        keys = list(set(listing.samples).difference(path for path, _ in unpaired))
    if not keys:
        archives = [file for file in leftovers if file.reason == ARCHIVE]
        hint = f'{UNCAPTIONED_HINT}; to take captions from file names, layout="everydream"'
        raise (NoCaptions if listing.samples and 2 * len(listing.captions) < len(listing.samples) else DatasetError)(
            f"no image-caption pairs in {listing.root}: found {len(listing.samples)} images, {len(listing.captions)} "
            f"captions and {len(leftovers)} other files{f', among them {summarize(archives)}' * bool(archives)}. "
            "An image such as cat.jpg needs a caption file named cat.txt; for a manifest, give that file's path"
            + hint * bool(listing.samples and not request.keep_uncaptioned)
            + "".join(f". Also, {note}" for note in notes)
        )
    keys.sort()
    return Index(
        listing.root,
        {next(iter(request.places)): PathColumn(keys)},
        PathColumn([files.get(key, "") for key in keys]),
        tuple(sorted(leftovers + unpaired)),
        PathColumn(texts.get(key, "[]") for key in keys) if texts else None,
        notes=tuple(notes),
        metadata=tuple(metadata),
    )


def index_with_fallback(
    listing: Listing,
    request: Request,
    repeats: Mapping[str, float],
    fallback: Callable[[str], str],
    caption_files: list[str],
    skipped: Iterable[Skipped],
) -> tuple[Index, dict[str, str]]:
    """Images in `repeats` take their caption file, else `fallback`. Returns those fallbacks too."""
    skipped = list(skipped)
    if not repeats:
        found = summarize(skipped) or "nothing"
        raise DatasetError(f"no images to use in {listing.root}: found {found}")
    keys = sorted(repeats)
    files, texts, metadata, _, notes = find_captions(listing, keys, caption_files, request, near=True)
    unused = set(caption_files).difference(files.values())
    if request.rules > 1 and request.reads_text and not (files or texts or notes):
        _refuse_if_passed_over(listing, keys, unused)
    inferred = {key: _name_as_text(fallback(key)).strip() for key in keys if key not in files and key not in texts}
    read = set(metadata)
    index = Index(
        listing.root,
        {"image": PathColumn(keys)},
        PathColumn([files.get(key, "") for key in keys]),
        tuple(
            sorted(
                [
                    *(file for file in skipped if file.path not in read),
                    *(Skipped(path, UNUSED_CAPTION) for path in unused),
                ]
            )
        ),
        texts=PathColumn(json.dumps([inferred[key]]) if inferred.get(key) else texts.get(key, "[]") for key in keys),
        repeats=np.array([repeats[key] for key in keys], np.float64),
        notes=tuple(notes),
        metadata=tuple(metadata),
    )
    return index, inferred


def _refuse_if_passed_over(listing: Listing, images: list[str], unused: set[str]) -> None:
    """A README or two are no captions, and nor are those of images that are left out."""
    stems = {path.rpartition(".")[0] for path in listing.samples}
    orphans = [path for path in unused if path.rpartition(".")[0] not in stems]
    if len(orphans) > 1 and 2 * len(orphans) > len(images):
        raise DatasetError(
            f"{listing.root} has {len(orphans):,} caption files, such as {min(orphans)!r}, but none is named after an "
            f"image, such as {images[0]!r}. Rename them, or choose a caption with Source(caption=)"
        )


def _name_as_text(name: str) -> str:
    """A file's name is bytes, and those that Python could not decode would stop a tokenizer."""
    try:
        return os.fsencode(name).decode("utf-8")
    except UnicodeDecodeError:
        return os.fsencode(name).decode("cp1252", "replace")
