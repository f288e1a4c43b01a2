"""A folder tree of images with caption files -> an index."""

from __future__ import annotations

import os

from loaders.errors import DatasetError
from loaders.sources.index import Index, PathColumn
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, existing_folder, warn_of_skipped
from loaders.sources.pairing import NO_CAPTION, UNCAPTIONED_HINT, pair_files


def open_folder(folder: str | os.PathLike[str], keep_uncaptioned: bool = False) -> Index:
    root = existing_folder(folder)
    listing = Listing(root, IMAGE_EXTENSIONS)
    pairs, unpaired = pair_files(listing.samples, listing.captions)
    if keep_uncaptioned:
        pairs.update((path, "") for path, reason in unpaired if reason == NO_CAPTION)
        unpaired = [file for file in unpaired if file.reason != NO_CAPTION]
    skipped = tuple(sorted(listing.skipped + unpaired))
    if not pairs:
        raise DatasetError(
            f"no image-caption pairs in {root}: found {len(listing.samples)} images, {len(listing.captions)} captions "
            f"and {len(listing.skipped)} other files. An image such as cat.jpg needs a caption file named cat.txt"
            + (UNCAPTIONED_HINT if listing.samples and not keep_uncaptioned else "")
        )
    warn_of_skipped(root, len(pairs), skipped)
    keys = sorted(pairs)
    return Index(root, {"image": PathColumn(keys)}, PathColumn(pairs[key] for key in keys), skipped)
