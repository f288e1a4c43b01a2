"""Opens a picture by its content, and decodes with a library whatever the kernel does not take."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import NamedTuple, Union

import numpy as np

from loaders import native
from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow, png
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.jpeg_end import with_end_marker
from loaders.images.orientation import UPRIGHT, Orientation
from loaders.images.unencoded import PictureData

# A JPEG file; a PNG's rows; (H, W, 3 or 4) pixels, contiguous uint8 or float32 in 0..1; or None, for all white.
Content = Union[bytes, png.PngRows, np.ndarray, None]


class Opened(NamedTuple):
    """A picture whose size is known. Until its content is pixels, it may still prove to be damaged."""

    content: Content
    size: Size  # as stored, and before any reduction
    orientation: Orientation = UPRIGHT
    colour: Conversion = UNCHANGED  # what is still to be done
    file: bytes = b""  # kept until it is decoded, in case the kernel declines it
    decoding: Decoding = Decoding()
    reduction: int = 1  # a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> Opened:
        """Returns a picture that has these upright pixels."""
        if pixels.dtype == np.uint8:
            pixels = np.ascontiguousarray(pixels)
        return cls(pixels, Size(*pixels.shape[:2]))

    @property
    def upright_size(self) -> Size:
        return self.orientation.turn(self.size)

    @property
    def is_jpeg(self) -> bool:
        """Whether it is a JPEG that has yet to be decoded."""
        return isinstance(self.content, bytes)

    @property
    def pixels(self) -> np.ndarray:
        """The content of a picture that has been decoded."""
        assert isinstance(self.content, np.ndarray), "it has yet to be decoded"
        return self.content

    def oriented(self, orientation: Orientation | None) -> Opened:
        """Returns the same picture with another orientation, if one is given."""
        return self if orientation is None else self._replace(orientation=orientation)

    def without_profile(self) -> Opened:
        """Returns the same picture with its colours left as they are stored, whichever decoder takes it."""
        return self._replace(colour=UNCHANGED, decoding=dataclasses.replace(self.decoding, srgb=False))

    def finish(self, pixels: np.ndarray) -> np.ndarray:
        """Returns any part of its pixels upright and in sRGB, as (H, W, 3)."""
        return self.orientation.upright(self.colour.apply_to_pixels(pixels))[..., :3]


def open_picture(data: PictureData, decoding: Decoding, orientation: Orientation | None = None) -> Opened:
    """Opens a picture, and leaves as much as it can to the kernel. `orientation` stands in for one that it has lost."""
    return _open(data, decoding, unpacks_png=native.pictures is not None).oriented(orientation)


def decode_with_library(picture: Opened) -> Opened:
    """Returns the picture with pixels for its content. libjpeg-turbo and Pillow alone decide what is damaged."""
    if not picture.file:
        return picture
    if picture.is_jpeg:
        with contextlib.suppress(jpeg.UnusualJpeg):
            return picture._replace(content=jpeg.decode(picture.file, picture.size, picture.reduction), file=b"")
    decoded = _through_pillow(picture.file, picture.decoding)
    if decoded.size != picture.size:
        raise DamagedContent("its headers disagree about its size")
    return decoded.oriented(picture.orientation)


def upright_pixels(
    data: PictureData, decoding: Decoding, orientation: Orientation | None = None
) -> tuple[np.ndarray, Conversion]:
    """Returns a whole picture in sRGB as (H, W, 3), just as the libraries decode it, and the conversion that it had."""
    decoded = decode_with_library(_open(data, decoding, unpacks_png=False)).oriented(orientation)
    return decoded.finish(decoded.pixels), decoded.colour


def _open(data: PictureData, decoding: Decoding, unpacks_png: bool) -> Opened:
    """Reads a JPEG's header, or unpacks a PNG for the kernel. Pillow decodes any other picture at once."""
    data = with_end_marker(data, decoding)
    if isinstance(data, bytes):
        if not data:
            raise DamagedContent("the file is empty")
        with contextlib.suppress(jpeg.UnusualJpeg, png.UnusualPng):
            if data.startswith(jpeg.SIGNATURE):
                return _open_jpeg(data, decoding)
            if unpacks_png and data.startswith(png.SIGNATURE):
                return _open_png(data, decoding)
    return _through_pillow(data, decoding)


def _open_jpeg(data: bytes, decoding: Decoding) -> Opened:
    size, orientation, stored_mode, profile = jpeg.read_header(data)
    size.check(decoding.max_pixels)
    if stored_mode == "CMYK":
        jpeg.decode(data, size, reduction=8)  # libjpeg notices lost pixels that Pillow would paint over.
        raise jpeg.UnusualJpeg
    colour = conversion_for(profile, stored_mode) if decoding.srgb else UNCHANGED
    return Opened(data, size, orientation, colour, data, decoding)


def _open_png(data: bytes, decoding: Decoding) -> Opened:
    size, orientation, colour = pillow.inspect_png(data, decoding)
    if colour.needs_littlecms:  # Pillow applies it before it blends transparent pixels.
        raise png.UnusualPng
    return Opened(png.read_rows(data, size, decoding.background), size, orientation, colour, data, decoding)


def _through_pillow(data: PictureData, decoding: Decoding) -> Opened:
    pixels, orientation, fault = pillow.decode(data, decoding)
    return Opened(pixels, Size(*pixels.shape[:2]), orientation, Conversion(fault=fault))
