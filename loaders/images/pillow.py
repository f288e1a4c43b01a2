"""Every format but plain JPEG, through Pillow."""

from __future__ import annotations

import contextlib
import io
from typing import Callable, Iterator

import numpy as np
from PIL import Image, UnidentifiedImageError

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.orientation import Orientation, exif_orientation

WHITE, BLACK = 255, 0
_TIFF_ORIENTATION = 274


def decode(data: bytes, check_size: Callable[[Size], None], background: int) -> tuple[np.ndarray, Orientation]:
    """The first frame's pixels as stored, and how to turn them."""
    with _opened(data) as image:
        check_size(Size(image.height, image.width))
        image.load()
        return rgb_pixels(image, background), _orientation(image)


def read_header(data: bytes) -> tuple[Size, Orientation]:
    """The size and orientation that `decode` would give."""
    with _opened(data) as image:
        if getattr(image, "tag_v2", {}).get(_TIFF_ORIENTATION, 1) > 4:
            image.load()  # Pillow's releases disagree on whether a TIFF's size is turned before this
        return Size(image.height, image.width), _orientation(image)


def _orientation(image: Image.Image) -> Orientation:
    # Pillow turns TIFFs itself while loading; they have no "exif" entry.
    return exif_orientation(image.info.get("exif") or b"")


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data)) as image:
            yield image
    except UnidentifiedImageError as error:
        raise DamagedContent("not an image in a format that the installed Pillow reads") from error
    except (DamagedContent, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types on bad bytes
        raise DamagedContent(str(error) or type(error).__name__) from error


def rgb_pixels(image: Image.Image, background: int = WHITE) -> np.ndarray:
    """Writable 8-bit (H, W, 3) pixels, with transparency blended on the grey level `background`."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey instead of scaling it.
        deep = np.asarray(image).clip(0, 65535).astype(np.uint32)
        grey = ((deep + 128) // 257).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = background
        image = Image.fromarray(grey)
    elif "transparency" in image.info or image.mode in ("RGBA", "RGBa", "LA", "PA"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
