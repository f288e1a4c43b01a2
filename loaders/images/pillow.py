"""Every format but plain JPEG, through Pillow."""

from __future__ import annotations

import io
from typing import Callable

import numpy as np
from PIL import Image, UnidentifiedImageError

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.orientation import Orientation, exif_orientation


def decode(data: bytes, check_size: Callable[[Size], None]) -> tuple[np.ndarray, Orientation]:
    """The first frame's pixels as stored, and how to turn them."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            check_size(Size(image.height, image.width))
            image.load()
            # Pillow turns TIFFs itself while loading; they have no "exif" entry.
            return rgb_pixels(image), exif_orientation(image.info.get("exif") or b"")
    except UnidentifiedImageError as error:
        raise DamagedContent("not an image in a format that the installed Pillow reads") from error
    except (DamagedContent, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types on bad bytes
        raise DamagedContent(str(error) or type(error).__name__) from error


def rgb_pixels(image: Image.Image) -> np.ndarray:
    """Writable 8-bit (H, W, 3) pixels, with transparency blended on white."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey instead of scaling it.
        deep = np.asarray(image).clip(0, 65535).astype(np.uint32)
        grey = ((deep + 128) // 257).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif "transparency" in image.info or image.mode in ("RGBA", "RGBa", "LA", "PA"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
