"""Decodes pictures through Pillow: every format and oddity that nothing faster takes."""

from __future__ import annotations

import contextlib
import io
from typing import Iterator, NamedTuple

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH

from loaders.errors import DamagedContent, MissingDecoder
from loaders.images import deep, png, tiff, webp
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.orientation import (
    ORIENTATION_TAG,
    PNG_END_BYTES,
    UPRIGHT,
    Orientation,
    exif_orientation,
    png_end_orientation,
)
from loaders.images.plugins import open_image
from loaders.images.unencoded import PictureData, as_image, size_of

_TRANSPOSING = (5, 6, 7, 8)  # EXIF's values that swap the height and the width
_REMARK = "\0remark"  # a key of `Image.info` that no text in a file can have
_PNG_BIT_DEPTH = 24  # its offset in the file
_ALPHA_MODES = ("RGBA", "RGBa", "LA", "La", "PA")
_GREY_MODES = ("1", "L", "LA", "La")


class Decoded(NamedTuple):
    """A picture as Pillow has decoded it."""

    pixels: np.ndarray  # (H, W, 3) in sRGB, not yet turned
    orientation: Orientation
    fault: str | None  # what is odd about its colours


class _Stream(io.BytesIO):
    """A file in memory that notes whether it was read past its end."""

    ran_dry = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if not data and size != 0:
            self.ran_dry = True
        return data


def decode(data: PictureData, decoding: Decoding) -> Decoded:
    """Decodes a picture's first frame."""
    if isinstance(data, bytes) and webp.is_webp(data) and (decoded := _decode_plain_webp(data, decoding)):
        return decoded
    with loaded(data, decoding) as (image, orientation):
        conversion = _conversion(image, decoding)
        pixels = rgb_pixels(image, decoding.background, conversion)
        remark = deep.remark_on(image) if deep.is_deep(image) else image.info.get(_REMARK)
        return Decoded(pixels, orientation, remark or conversion.fault)


@contextlib.contextmanager
def loaded(data: PictureData, decoding: Decoding) -> Iterator[tuple[Image.Image, Orientation]]:
    """Gives a picture as a loaded image, with its orientation. While a file is open, failures count as its damage."""
    if not isinstance(data, bytes):
        image = as_image(data, decoding.max_pixels)
        yield image, _orientation(image)
        return
    with _failures_as_damage():
        if deep_tiff := tiff.open_deep(data):
            image, remark = deep_tiff.decode(decoding.max_pixels, _load_grey)
            image.info[_REMARK] = remark
            yield image, UPRIGHT
            return
    data, profile = png.lightened(data)
    stream = _Stream(data)
    with _opened(stream, profile) as image:
        _checked_size(image, decoding)
        orientation = _orientation(image, data)  # before loading, so that it is what the header gave
        _load_whole(image, stream)
        if image.format == "PNG":
            _scale_colour_key(image, data[_PNG_BIT_DEPTH])
        yield image, orientation


def inspect_png(data: bytes, decoding: Decoding) -> tuple[Size, Orientation, Conversion]:
    """Returns what `decode` learns from the chunks before a PNG's pixels. It fails on them just as `decode` does."""
    data, profile = png.lightened(data)
    with _opened(io.BytesIO(data), profile) as image:
        return _checked_size(image, decoding), _orientation(image, data), _conversion(image, decoding)


def read_header(data: PictureData) -> tuple[Size, Orientation]:
    """Returns the size and orientation that `decode` would give, without looking at a file's end."""
    if isinstance(data, Image.Image):
        return size_of(data), _orientation(data)
    if not isinstance(data, bytes):
        return size_of(data), UPRIGHT
    with _failures_as_damage():
        if deep_tiff := tiff.open_deep(data):
            return deep_tiff.size, UPRIGHT
    data, _ = png.lightened(data)
    with _opened(io.BytesIO(data)) as image:
        size = Size(image.height, image.width)
        tiff_tags = getattr(image, "tag_v2", {})
        if tiff_tags.get(ORIENTATION_TAG) in _TRANSPOSING:  # Pillow's releases disagree on when they turn the size.
            size = Size(height=tiff_tags[IMAGEWIDTH], width=tiff_tags[IMAGELENGTH])
        return size, _orientation(image)


def rgb_pixels(
    image: Image.Image, background: tuple[int, int, int] = Decoding.background, conversion: Conversion = UNCHANGED
) -> np.ndarray:
    """Returns an image as writable 8-bit (H, W, 3) pixels, with the background showing through any transparency."""
    if deep.is_deep(image):
        image = deep.as_eight_bits(image)
    if _has_transparency(image):
        image = image.convert("RGBA")
        blended = Image.new("RGB", image.size, background)
        blended.paste(conversion.apply(image), mask=image)
        return np.array(blended)
    image = conversion.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image)


def alpha_of(image: Image.Image) -> np.ndarray | None:
    """Returns an image's opacity as (H, W) levels, or None if it has no transparency."""
    if not _has_transparency(image):
        return None
    if image.mode.startswith("I"):
        image = deep.as_eight_bits(image)
    return np.array(image.convert("RGBA").getchannel("A"))


def _has_transparency(image: Image.Image) -> bool:
    return "transparency" in image.info or image.mode in _ALPHA_MODES


def _checked_size(image: Image.Image, decoding: Decoding) -> Size:
    size = Size(image.height, image.width)
    size.check(decoding.max_pixels)
    return size


def _orientation(image: Image.Image, file: bytes = b"") -> Orientation:
    """Returns the orientation in an image's EXIF. A PNG may have that at the end of its `file`, if this is given.

    Pillow turns TIFFs itself while loading, and gives them no "exif".
    """
    exif = image.info.get("exif")
    orientation = exif_orientation(exif) if isinstance(exif, bytes) else UPRIGHT
    if image.format == "PNG" and orientation == UPRIGHT:
        return png_end_orientation(file[-PNG_END_BYTES:])
    return orientation


def _conversion(image: Image.Image, decoding: Decoding) -> Conversion:
    """Returns the conversion that an image's colour profile calls for."""
    if not decoding.srgb:
        return UNCHANGED
    if image.mode == "CMYK":
        stored_mode = "CMYK"
    elif image.mode in _GREY_MODES or deep.is_deep(image):
        stored_mode = "L"
    else:
        stored_mode = "RGB"
    return conversion_for(image.info.get("icc_profile"), stored_mode)


def _decode_plain_webp(data: bytes, decoding: Decoding) -> Decoded | None:
    """Does the same as `decode` more quickly, if the file has no transparency and no colours to convert."""
    with _opened(io.BytesIO(data)) as image:
        size = _checked_size(image, decoding)
        conversion = _conversion(image, decoding)
        if image.mode != "RGB" or conversion.transform is not None:
            return None
        pixels = webp.decode_opaque(data, size)
        if pixels is None:
            return None
        return Decoded(pixels, _orientation(image), conversion.fault)


def _load_grey(data: bytes) -> np.ndarray:
    """Returns the pixels of an 8-bit grey TIFF of any size."""
    stream = _Stream(data)
    with _opened(stream) as image:
        _load_whole(image, stream)
        return np.asarray(image)


def _load_whole(image: Image.Image, stream: _Stream) -> None:
    """Loads all of an image's pixels or raises, whatever Pillow's process-wide settings are."""
    tiff_tags = getattr(image, "tag_v2", None)
    pillows_limit = Image.MAX_IMAGE_PIXELS or np.inf
    if tiff_tags and image.height * image.width > pillows_limit:
        # The TIFF reader applies that limit when it allocates, so allocate for it.
        image.im = Image.new(image.mode, (tiff_tags[IMAGEWIDTH], tiff_tags[IMAGELENGTH])).im
    stream.ran_dry = False
    image.load()
    if ImageFile.LOAD_TRUNCATED_IMAGES:  # Many training scripts set this, and Pillow then hides the damage.
        if stream.ran_dry:
            raise DamagedContent("image file is truncated")
        if image.format == "PNG":
            open_image(io.BytesIO(stream.getvalue())).verify()


def _scale_colour_key(image: Image.Image, bit_depth: int) -> None:
    """Scales to 8 bits the colour that stands for transparency in a PNG.

    Pillow scales the pixels, but not always that colour.
    """
    key = image.info.get("transparency")
    highest = (1 << bit_depth) - 1
    if image.mode == "L" and isinstance(key, int) and key <= highest:
        image.info["transparency"] = key * 255 // highest
    elif image.mode == "RGB" and isinstance(key, tuple) and bit_depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)


@contextlib.contextmanager
def _opened(stream: io.BytesIO, profile: bytes | None = None) -> Iterator[Image.Image]:
    """Gives the image in a stream, not yet loaded. `profile` is one that `png.lightened` took out of it."""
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
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types on bad bytes.
        raise DamagedContent(str(error).strip() or type(error).__name__) from error
