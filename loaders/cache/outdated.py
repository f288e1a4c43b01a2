"""Tells the files whose pixels were once made wrongly, so that entries from that time are made again.

Those are some masks and deep TIFFs. Today's keys for such files are marked, and an unmarked entry is served only if its
files prove to be of another kind.
"""

from __future__ import annotations

from typing import Any

from loaders.errors import DamagedContent
from loaders.images import pillow
from loaders.images.decoding import Decoding
from loaders.images.masks import open_faint_mask
from loaders.images.tiff import open_deep

REVISED = " revised"  # It is in the keys of today's entries for painted masks and TIFFs.


def is_tiff(name: str) -> bool:
    return name[-5:].lower().endswith((".tif", ".tiff"))


def is_outdated(content: Any, is_mask: bool, version: int) -> bool:
    """Whether an entry of this format version that lacks `REVISED` may hold other pixels than a new one would."""
    if isinstance(content, bytes) and open_deep(content):
        return True
    if content is None or not is_mask:
        return False
    try:
        return _is_outdated_mask(content, version)
    except DamagedContent:
        return True


def _is_outdated_mask(content: Any, version: int) -> bool:
    decoding = Decoding().for_masks()
    with pillow.loaded(content, decoding) as (image, _):
        alpha = pillow.alpha_of(image)
        peak = pillow.rgb_pixels(image, decoding.background).max()
    if alpha is not None and alpha.min() < 255:
        return True
    if version > 1 and peak == 1:  # Version 2 has always been right for masks of zeros and ones.
        return False
    return open_faint_mask(content, decoding) is not None
