"""Opens the masks that are not simply painted in grey: those in an alpha channel, and those of small numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from loaders.images import jpeg, pillow
from loaders.images.crop import Size
from loaders.images.decode import Opened, open_picture
from loaders.images.decoding import Decoding
from loaders.images.jpeg_end import with_end_marker
from loaders.images.orientation import Orientation

HIGHEST_LABEL = 25  # A file with no brighter level is all but black, so its levels must number its objects.


def open_alpha(data: Any, decoding: Decoding, turn: Orientation | None = None) -> Opened:
    """Returns a picture's transparency as a grey picture, which is all white if it has none."""
    if isinstance(data, bytes) and data.startswith(jpeg.SIGNATURE):
        return Opened(None, open_picture(data, decoding, turn).upright_size)
    with pillow.loaded(data, decoding) as (image, orientation):
        alpha = pillow.alpha_of(image)
        size = Size(image.height, image.width)
    if alpha is None:
        return Opened(None, size, turn or orientation)
    return _grey(alpha, turn or orientation)


def open_faint_mask(data: Any, decoding: Decoding, turn: Orientation | None = None) -> Opened | None:
    """Returns a mask at full strength if its whole file looks black, but holds labels or a shape in its alpha."""
    if isinstance(data, bytes):
        data = with_end_marker(data, decoding)
    with pillow.loaded(data, decoding) as (image, orientation):
        levels = pillow.rgb_pixels(image, decoding.background).max(axis=2)
        if levels.max() > HIGHEST_LABEL:
            return None
        if not levels.any() and _may_hide_labels(image):
            levels = np.asarray(image)
        alpha = pillow.alpha_of(image)
    if (levels > 0).any():
        return _grey((levels > 0) * np.uint8(255), turn or orientation)
    if alpha is not None and alpha.min() < 255:
        return _grey(alpha, turn or orientation)
    return None


def _may_hide_labels(image: Image.Image) -> bool:
    """Whether black may stand for several numbers: small 16-bit ones round to 0, and a palette may be all black."""
    background = (image.getpalette() or [0])[:3]
    return len(image.getbands()) == 1 and "transparency" not in image.info and not any(background)


def _grey(levels: np.ndarray, orientation: Orientation) -> Opened:
    return Opened(np.dstack([levels] * 3), Size(*levels.shape), orientation)
