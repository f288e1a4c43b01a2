"""Opens a picture by its content, and decodes with a library whatever the kernel does not take."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from loaders import native
from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow, png
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.jpeg_end import with_end_marker
from loaders.images.orientation import UPRIGHT, Orientation


class Opened(NamedTuple):
    """A picture whose size is known. Until its content is pixels, it may still prove to be damaged."""

    # A JPEG file; a PNG's rows; (H, W, 3 or 4) pixels, contiguous uint8 or float32 in 0..1; or None, for all white.
    content: bytes | png.PngRows | np.ndarray | None
    size: Size  # as stored, and before any reduction
    orientation: Orientation = UPRIGHT
    colour: Conversion = UNCHANGED  # what is still to be done
    file: bytes = b""  # kept until it is decoded, in case the kernel declines it
    decoding: Decoding = Decoding()
    reduction: int = 1  # a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> Opened:
        """Takes upright pixels."""
        content = np.ascontiguousarray(pixels) if pixels.dtype == np.uint8 else pixels
        return cls(content, Size(*pixels.shape[:2]))

    @property
    def upright_size(self) -> Size:
        return self.orientation.turn(self.size)

    @property
    def is_jpeg(self) -> bool:
        """Whether it is one that has yet to be decoded."""
        return isinstance(self.content, bytes)

    @property
    def pixels(self) -> np.ndarray:
        assert isinstance(self.content, np.ndarray), "it has yet to be decoded"
        return self.content

    def without_profile(self) -> Opened:
        return self._replace(colour=UNCHANGED, decoding=dataclasses.replace(self.decoding, srgb=False))

    def finish(self, pixels: np.ndarray) -> np.ndarray:
        """Any part of its pixels -> upright sRGB (H, W, 3)."""
        return self.orientation.upright(self.colour.apply_to_pixels(pixels))[..., :3]


def open_picture(data: Any, decoding: Decoding, turn: Orientation | None = None, for_kernel: bool = True) -> Opened:
    """Leaves as much as it can to the kernel. `turn` stands in for an orientation that the file has lost.

    `data` is a file's bytes, a PIL image or an array.
    """
    if not isinstance(data, bytes):
        return _through_pillow(data, decoding, turn)
    if not data:
        raise DamagedContent("the file is empty")
    data = with_end_marker(data, decoding)
    with contextlib.suppress(jpeg.UnusualJpeg, png.UnusualPng):
        if not data.startswith(png.SIGNATURE):
            return _open_jpeg(data, decoding, turn)
        if for_kernel and native.pictures:
            return _open_png(data, decoding, turn)
    return _through_pillow(data, decoding, turn)


def decode_with_library(picture: Opened) -> Opened:
    """The picture with pixels for its content. libjpeg-turbo and Pillow alone decide what is damaged."""
    if not picture.file:
        return picture
    if picture.is_jpeg:
        with contextlib.suppress(jpeg.UnusualJpeg):
            return picture._replace(content=jpeg.decode(picture.file, picture.size, picture.reduction), file=b"")
    decoded = _through_pillow(picture.file, picture.decoding, picture.orientation)
    if decoded.size != picture.size:
        raise DamagedContent("its headers disagree about its size")
    return decoded


def upright_pixels(data: Any, decoding: Decoding, turn: Orientation | None = None) -> tuple[np.ndarray, Conversion]:
    """The whole picture in sRGB as (H, W, 3), just as the libraries decode it, and the conversion that it had."""
    decoded = decode_with_library(open_picture(data, decoding, turn, for_kernel=False))
    return decoded.finish(decoded.pixels), decoded.colour


def _open_jpeg(data: bytes, decoding: Decoding, turn: Orientation | None) -> Opened:
    size, orientation, stored_mode, profile = jpeg.read_header(data)
    size.check(decoding.max_pixels)
    if stored_mode == "CMYK":
        jpeg.decode(data, size, 8)  # libjpeg notices lost pixels that Pillow would paint over
        return _through_pillow(data, decoding, turn)
    colour = conversion_for(profile, stored_mode) if decoding.srgb else UNCHANGED
    return Opened(data, size, turn or orientation, colour, data, decoding)


def _open_png(data: bytes, decoding: Decoding, turn: Orientation | None) -> Opened:
    size, orientation, colour = pillow.inspect_png(data, decoding)
    if colour.needs_littlecms:  # Pillow applies it before it blends transparent pixels
        raise png.UnusualPng
    return Opened(png.read_rows(data, size, decoding.background), size, turn or orientation, colour, data, decoding)


def _through_pillow(data: Any, decoding: Decoding, turn: Orientation | None) -> Opened:
    pixels, orientation, fault = pillow.decode(data, decoding)
    return Opened(pixels, Size(*pixels.shape[:2]), turn or orientation, Conversion(fault=fault))
