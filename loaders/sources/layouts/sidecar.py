"""Images with caption files, beside them or in a parallel tree."""

from __future__ import annotations

import json
import os
from typing import Callable, Iterable, Mapping

import numpy as np

from loaders.errors import DatasetError, NoCaptions
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.listing import Listing
from loaders.sources.pairing import caption_beside, pair_files, preferred_captions
from loaders.sources.reasons import ARCHIVE, NO_CAPTION, UNCAPTIONED_HINT, UNUSED_CAPTION, summarize
from loaders.sources.request import Request


def open_sidecar(listing: Listing, request: Request) -> Index:
    pairs, unpaired, from_afar = pair_files(listing.samples, listing.captions)
    if request.keep_uncaptioned:
        pairs.update((path, "") for path, reason in unpaired if reason == NO_CAPTION)
        unpaired = [file for file in unpaired if file.reason != NO_CAPTION]
    leftovers = listing.leftovers()
    if not pairs:
        archives = [file for file in leftovers if file.reason == ARCHIVE]
        hint = f'{UNCAPTIONED_HINT}; to take captions from file names, layout="everydream"'
        raise (NoCaptions if listing.samples and not listing.captions else DatasetError)(
            f"no image-caption pairs in {listing.root}: found {len(listing.samples)} images, {len(listing.captions)} "
            f"captions and {len(leftovers)} other files{f', among them {summarize(archives)}' * bool(archives)}. "
            "An image such as cat.jpg needs a caption file named cat.txt; for a manifest, give that file's path"
            + hint
            * bool(listing.samples and not request.keep_uncaptioned)
        )
    notes = []
    if from_afar:
        example = min(from_afar)
        notes.append(f"{len(from_afar):,} captions come from other folders, such as {pairs[example]!r} for {example!r}")
    keys = sorted(pairs)
    files, captions = {"image": PathColumn(keys)}, PathColumn(map(pairs.__getitem__, keys))
    return Index(listing.root, files, captions, tuple(sorted(leftovers + unpaired)), notes=tuple(notes))


def index_with_fallback(
    listing: Listing,
    repeats: Mapping[str, float],
    fallback: Callable[[str], str],
    caption_files: list[str],
    skipped: Iterable[Skipped],
) -> tuple[Index, dict[str, str]]:
    """Images in `repeats` take the caption file beside them, else `fallback`. Returns those fallbacks too."""
    skipped = list(skipped)
    if not repeats:
        found = summarize(skipped) or "nothing"
        raise DatasetError(f"no images to use in {listing.root}: found {found}")
    keys, preferred = sorted(repeats), preferred_captions(caption_files)
    captions = [caption_beside(key, preferred) or "" for key in keys]
    inferred = {key: _name_as_text(fallback(key)).strip() for key, caption in zip(keys, captions) if not caption}
    skipped += [Skipped(path, UNUSED_CAPTION) for path in set(caption_files).difference(captions)]
    index = Index(
        listing.root,
        {"image": PathColumn(keys)},
        PathColumn(captions),
        tuple(sorted(skipped)),
        texts=PathColumn(json.dumps([inferred[key]]) if inferred.get(key) else "[]" for key in keys),
        repeats=np.array([repeats[key] for key in keys], np.float64),
    )
    return index, inferred


def _name_as_text(name: str) -> str:
    """A file's name is bytes, and those that Python could not decode would stop a tokenizer."""
    try:
        return os.fsencode(name).decode("utf-8")
    except UnicodeDecodeError:
        return os.fsencode(name).decode("cp1252", "replace")
