"""Opens the masks that are not simply painted in grey: those in an alpha channel, and those of small numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from loaders.errors import DamagedContent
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


def open_binary_mask(data: Any, decoding: Decoding, turn: Orientation | None = None) -> Opened:
    """Returns a mask in which every pixel that is not 0 counts in full."""
    with pillow.loaded(_ended(data, decoding), decoding) as (image, orientation):
        levels, _ = _levels(image, decoding)
    return _in_full(levels, turn or orientation)


def open_faint_mask(data: Any, decoding: Decoding, turn: Orientation | None = None) -> Opened | None:
    """Returns a mask at full strength if its whole file looks black, but holds one label or a shape in its alpha.

    Raises DamagedContent if it holds several, since they may be objects that all count, or classes.
    """
    with pillow.loaded(_ended(data, decoding), decoding) as (image, orientation):
        levels, peak = _levels(image, decoding)
        is_deep = image.mode.startswith(("I", "F"))
        alpha = pillow.alpha_of(image)
    if peak > HIGHEST_LABEL or (is_deep and peak > 1):  # A depth map may be dark, but holds no labels.
        return None
    labels = np.unique(levels[levels > 0])
    if len(labels) > 1:
        raise DamagedContent(
            f"is all but black, with levels from {labels[0]} to {labels[-1]}. Picture(binary=True) counts them all in "
            "full, and Picture(binary=False) keeps them as they are"
        )
    if len(labels):
        return _in_full(levels, turn or orientation)
    if alpha is not None and alpha.min() < 255:
        return _grey(alpha, turn or orientation)
    return None


def _ended(data: Any, decoding: Decoding) -> Any:
    return with_end_marker(data, decoding) if isinstance(data, bytes) else data


def _levels(image: Image.Image, decoding: Decoding) -> tuple[np.ndarray, int]:
    """Returns each pixel's brightest channel, or the file's own numbers if those look black, and the 8-bit peak."""
    levels = pillow.rgb_pixels(image, decoding.background).max(axis=2)
    peak = int(levels.max())
    return np.asarray(image) if not peak and _may_hide_labels(image) else levels, peak


def _may_hide_labels(image: Image.Image) -> bool:
    """Whether black may stand for several numbers: small 16-bit ones round to 0, and a palette may be all black."""
    background = (image.getpalette() or [0])[:3]
    return len(image.getbands()) == 1 and "transparency" not in image.info and not any(background)


def _in_full(levels: np.ndarray, orientation: Orientation) -> Opened:
    """Returns a mask that is white wherever a level is not 0."""
    return _grey((levels > 0) * np.uint8(255), orientation)


def _grey(levels: np.ndarray, orientation: Orientation) -> Opened:
    return Opened(np.dstack([levels] * 3), Size(*levels.shape), orientation)
