"""Pictures through Pillow: every format and oddity that nothing faster takes."""

from __future__ import annotations

import contextlib
import io
from typing import Any, Iterator

import numpy as np
from PIL import Image, ImageFile

from loaders.errors import DamagedContent, MissingDecoder
from loaders.images import png, tiff, webp
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.deep import Range
from loaders.images.orientation import PNG_END_BYTES, UPRIGHT, Orientation, exif_orientation, png_end_orientation
from loaders.images.plugins import open_image
from loaders.images.unencoded import as_image, size_of

_TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_ORIENTATION = 256, 257, 274
_REMARK = "\0remark"  # a key of `Image.info` that no text in a file can have
_PNG_BIT_DEPTH = 24  # its place in the file
_WITH_ALPHA = ("RGBA", "RGBa", "LA", "La", "PA")
_GREY = ("1", "L", "LA", "La", "I", "F")


class _Stream(io.BytesIO):
    ran_dry = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.ran_dry |= not data and size != 0
        return data


def decode(data: Any, decoding: Decoding) -> tuple[np.ndarray, Orientation, str | None]:
    """The first frame's sRGB pixels as stored, how to turn them, and what is odd about their colours."""
    if webp.is_webp(data) and (decoded := _decode_plain_webp(data, decoding)):
        return decoded
    with loaded(data, decoding) as (image, orientation):
        conversion = _conversion(image, decoding)
        return rgb_pixels(image, decoding.background, conversion), orientation, _deep_remark(image) or conversion.fault


@contextlib.contextmanager
def loaded(data: Any, decoding: Decoding) -> Iterator[tuple[Image.Image, Orientation]]:
    """`data` is a file's bytes, a PIL image or an array."""
    if not isinstance(data, bytes):
        image = as_image(data, decoding.max_pixels)
        yield image, _orientation(image)
        return
    with _failures_as_damage():
        if deep := tiff.open_deep(data):
            image, remark = deep.decode(decoding.max_pixels, _load_grey)
            image.info[_REMARK] = remark
            yield image, UPRIGHT
            return
    data, profile = png.lightened(data)
    stream = _Stream(data)
    with _opened(stream, profile) as image:
        Size(image.height, image.width).check(decoding.max_pixels)
        orientation = _orientation(image)  # before loading, so that it is what the header gave
        _load_whole(image, stream)
        if image.format == "PNG":
            _scale_colour_key(image, data)
            orientation = _png_orientation(orientation, data)
        yield image, orientation


def alpha_of(image: Image.Image) -> np.ndarray | None:
    if "transparency" not in image.info and image.mode not in _WITH_ALPHA:
        return None
    return np.array((_eight_bit_grey(image) if image.mode.startswith("I") else image).convert("RGBA").getchannel("A"))


def inspect_png(data: bytes, decoding: Decoding) -> tuple[Size, Orientation, Conversion]:
    """What `decode` learns from the chunks before the pixels. It fails on them just as `decode` does."""
    data, profile = png.lightened(data)
    with _opened(io.BytesIO(data), profile) as image:
        size = Size(image.height, image.width)
        size.check(decoding.max_pixels)
        return size, _png_orientation(_orientation(image), data), _conversion(image, decoding)


def read_header(data: Any) -> tuple[Size, Orientation]:
    """The size and orientation that `decode` would give."""
    if not isinstance(data, bytes):
        return size_of(data), _orientation(data) if isinstance(data, Image.Image) else UPRIGHT
    with _failures_as_damage():
        if deep := tiff.open_deep(data):
            return deep.size, UPRIGHT
    with _opened(io.BytesIO(png.lightened(data)[0])) as image:
        tags = getattr(image, "tag_v2", {})
        if tags.get(_TIFF_ORIENTATION) in (5, 6, 7, 8):  # Pillow's releases disagree on when they turn the size
            return Size(tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT]), _orientation(image)
        return Size(image.height, image.width), _orientation(image)


def rgb_pixels(
    image: Image.Image, background: tuple[int, int, int] = Decoding.background, conversion: Conversion = UNCHANGED
) -> np.ndarray:
    """Writable 8-bit (H, W, 3) pixels."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit_grey(image)
    if "transparency" in image.info or image.mode in _WITH_ALPHA:
        image = image.convert("RGBA")
        blended = Image.new("RGB", image.size, background)
        blended.paste(conversion.apply(image), mask=image)
        return np.array(blended)
    image = conversion.apply(image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_plain_webp(data: bytes, decoding: Decoding) -> tuple[np.ndarray, Orientation, str | None] | None:
    """Does the same as `decode` more quickly, if the file has no transparency and no colours to convert."""
    with _opened(io.BytesIO(data)) as image:
        size = Size(image.height, image.width)
        size.check(decoding.max_pixels)
        conversion = _conversion(image, decoding)
        is_plain = image.mode == "RGB" and conversion.transform is None
        pixels = webp.decode_opaque(data, size) if is_plain else None
        return None if pixels is None else (pixels, _orientation(image), conversion.fault)


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    values = _deep_values(image)
    grey = Range.of(values).levels(values)
    if "transparency" in image.info:
        grey = np.dstack((grey, (values != image.info["transparency"]) * np.uint8(255)))
    return Image.fromarray(grey)


def _deep_values(image: Image.Image) -> np.ndarray:
    """Older releases of Pillow widen a 16-bit PNG to 32 bits."""
    values = np.asarray(image)
    return values.astype(np.uint16) if image.format == "PNG" else values


def _deep_remark(image: Image.Image) -> str | None:
    if image.mode != "F" and not image.mode.startswith("I"):
        return image.info.get(_REMARK)
    values = _deep_values(image)
    return Range.of(values).remark(values)


def _load_grey(data: bytes) -> np.ndarray:
    stream = _Stream(data)
    with _opened(stream) as image:
        _load_whole(image, stream)
        return np.asarray(image)


def _scale_colour_key(image: Image.Image, data: bytes) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not always the colour that stands for transparency."""
    key, depth = image.info.get("transparency"), data[_PNG_BIT_DEPTH]
    if image.mode == "L" and isinstance(key, int) and key < 1 << depth:
        image.info["transparency"] = key * 255 // ((1 << depth) - 1)
    elif image.mode == "RGB" and isinstance(key, tuple) and depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)


def _load_whole(image: Any, stream: _Stream) -> None:
    tags = getattr(image, "tag_v2", None)
    if tags and image.height * image.width > (Image.MAX_IMAGE_PIXELS or np.inf):
        # The TIFF reader applies Pillow's limit when it allocates, so do that for it.
        image.im = Image.new(image.mode, (tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT])).im
    stream.ran_dry = False
    image.load()
    if ImageFile.LOAD_TRUNCATED_IMAGES:  # many training scripts set this, and Pillow then hides the damage
        if stream.ran_dry:
            raise DamagedContent("image file is truncated")
        if image.format == "PNG":
            open_image(io.BytesIO(stream.getvalue())).verify()


def _conversion(image: Image.Image, decoding: Decoding) -> Conversion:
    stored_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode.partition(";")[0] in _GREY else "RGB"
    return conversion_for(image.info.get("icc_profile"), stored_mode) if decoding.srgb else UNCHANGED


def _png_orientation(from_header: Orientation, data: bytes) -> Orientation:
    return png_end_orientation(data[-PNG_END_BYTES:]) if from_header == UPRIGHT else from_header


def _orientation(image: Image.Image) -> Orientation:
    # Pillow turns TIFFs itself while loading; they have no "exif" entry.
    exif = image.info.get("exif")
    return exif_orientation(exif if isinstance(exif, bytes) else b"")


@contextlib.contextmanager
def _opened(stream: io.BytesIO, profile: bytes | None = None) -> Iterator[Image.Image]:
    with _failures_as_damage(), open_image(stream) as image:
        if profile:
            image.info["icc_profile"] = profile
        yield image


@contextlib.contextmanager
def _failures_as_damage() -> Iterator[None]:
    try:
        yield
    except (DamagedContent, MissingDecoder, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types on bad bytes
        raise DamagedContent(str(error).strip() or type(error).__name__) from error
