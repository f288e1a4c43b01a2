"""Opens the masks that are not simply painted in grey: those in an alpha channel, and those of small numbers.

As in `open_picture`, an `orientation` stands in for one that the file has lost.
"""

from __future__ import annotations

import numpy as np
from PIL import Image

from loaders.errors import DamagedContent
from loaders.images import deep, jpeg, pillow
from loaders.images.crop import Size
from loaders.images.decode import Opened, open_picture
from loaders.images.decoding import Decoding
from loaders.images.jpeg_end import with_end_marker
from loaders.images.orientation import Orientation
from loaders.images.unencoded import PictureData

HIGHEST_LABEL = 25  # A file with no brighter level is all but black, so its levels must number its objects.


def open_alpha(data: PictureData, decoding: Decoding, orientation: Orientation | None = None) -> Opened:
    """Returns a picture's transparency as a grey picture, which is all white if it has none."""
    if isinstance(data, bytes) and data.startswith(jpeg.SIGNATURE):
        return Opened(None, open_picture(data, decoding, orientation).upright_size)
    with pillow.loaded(data, decoding) as (image, stored_orientation):
        alpha = pillow.alpha_of(image)
    orientation = orientation or stored_orientation
    if alpha is None:
        return Opened(None, Size(image.height, image.width), orientation)
    return _grey(alpha, orientation)


def open_binary_mask(data: PictureData, decoding: Decoding, orientation: Orientation | None = None) -> Opened:
    """Returns a mask in which every pixel that is not 0 counts in full."""
    with pillow.loaded(with_end_marker(data, decoding), decoding) as (image, stored_orientation):
        levels, _ = _levels(image, decoding)
    return _in_full(levels, orientation or stored_orientation)


def open_faint_mask(data: PictureData, decoding: Decoding, orientation: Orientation | None = None) -> Opened | None:
    """Returns a mask at full strength if its whole file looks black, but holds one label or a shape in its alpha.

    Raises DamagedContent if it holds several labels, since they may be objects that all count, or classes.
    """
    with pillow.loaded(with_end_marker(data, decoding), decoding) as (image, stored_orientation):
        levels, peak = _levels(image, decoding)
        alpha = pillow.alpha_of(image)
    is_depth_map = deep.is_deep(image) and peak > 1  # It may be dark, but holds no labels.
    if peak > HIGHEST_LABEL or is_depth_map:
        return None
    labels = np.unique(levels[levels > 0])
    if len(labels) > 1:
        raise DamagedContent(
            f"is all but black, with levels from {labels[0]} to {labels[-1]}. Picture(binary=True) counts them all in "
            "full, and Picture(binary=False) keeps them as they are"
        )
    orientation = orientation or stored_orientation
    if len(labels) == 1:
        return _in_full(levels, orientation)
    if alpha is not None and alpha.min() < 255:
        return _grey(alpha, orientation)
    return None


def _levels(image: Image.Image, decoding: Decoding) -> tuple[np.ndarray, int]:
    """Returns each pixel's brightest channel, or the file's own numbers if those look black, and the 8-bit peak."""
    levels = pillow.rgb_pixels(image, decoding.background).max(axis=2)
    peak = int(levels.max())
    if peak == 0 and _may_hide_labels(image):
        levels = np.asarray(image)
    return levels, peak


def _may_hide_labels(image: Image.Image) -> bool:
    """Whether black may stand for several numbers: small 16-bit ones round to 0, and a palette may be all black."""
    palette = image.getpalette() or []
    zero_is_black = not any(palette[:3])
    return len(image.getbands()) == 1 and "transparency" not in image.info and zero_is_black


def _in_full(levels: np.ndarray, orientation: Orientation) -> Opened:
    """Returns a mask that is white wherever a level is above 0."""
    return _grey(np.where(levels > 0, np.uint8(255), np.uint8(0)), orientation)


def _grey(levels: np.ndarray, orientation: Orientation) -> Opened:
    return Opened(np.dstack([levels] * 3), Size(*levels.shape), orientation)
