"""EveryDream's layout: captions beside images or in their names, and a multiply.txt for each folder."""

from __future__ import annotations

import json
import logging
import os
import posixpath
from fractions import Fraction

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.captions import CaptionReader
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, existing_folder, warn_of_skipped
from loaders.sources.pairing import UNUSED_CAPTION, caption_beside, preferred_captions, without_extension

log = logging.getLogger("loaders")

_MOST_REPEATS = 1_000_000


def open_everydream(folder: str | os.PathLike[str]) -> tuple[Index, list[Fraction]]:
    """The index, and how often each of its samples is repeated."""
    root = existing_folder(folder)
    listing = Listing(root, IMAGE_EXTENSIONS)
    controls = {path for path in listing.captions if posixpath.basename(path).lower() == "multiply.txt"}
    factors = {posixpath.dirname(path): _factor(f"{root}/{path}") for path in sorted(controls)}
    repeats = {path: factors.get(posixpath.dirname(path), Fraction(1)) for path in sorted(listing.samples)}
    preferred = preferred_captions([path for path in listing.captions if path not in controls])
    captions = {path: caption_beside(path, preferred) or "" for path in repeats}
    keys = [path for path in repeats if repeats[path]]
    if not keys:
        raise DatasetError(f"no images to use in {root}: found {len(repeats)}, and {len(listing.captions)} text files")

    skipped = listing.skipped + [Skipped(path, "its multiply.txt is 0") for path in repeats if not repeats[path]]
    skipped += [Skipped(path, UNUSED_CAPTION) for path in set(listing.captions) - controls - set(captions.values())]
    skipped.sort()
    warn_of_skipped(root, len(keys), skipped)
    names = (without_extension(posixpath.basename(path)).partition("_")[0].strip() for path in keys)
    texts = PathColumn(json.dumps([name] if name else []) for name in names)
    index = Index(root, {"image": PathColumn(keys)}, PathColumn(map(captions.__getitem__, keys)), tuple(skipped), texts)
    return index, [repeats[path] for path in keys]


def _factor(path: str) -> Fraction:
    try:
        factor = float(CaptionReader().text(path))
        if 0 <= factor <= _MOST_REPEATS:
            return Fraction(str(factor))
    except (ValueError, DamagedContent):
        pass
    log.warning("%s does not hold one number from 0 to %d, such as 2.5; using 1", path, _MOST_REPEATS)
    return Fraction(1)
