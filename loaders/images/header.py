"""Finds a picture's upright size, from as little of its file as its format allows."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable

from loaders import native
from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow, png
from loaders.images.crop import Size
from loaders.images.orientation import PNG_END_BYTES, UPRIGHT, Orientation, png_end_orientation
from loaders.images.unencoded import PictureData
from loaders.storage.files import MAX_IMAGE_BYTES, read_end, read_file, read_start

_START_BYTES = (1 << 12, 1 << 17, 1 << 21)  # Cameras put thumbnails and profiles before the size.
_SIZE_AT_START = (png.SIGNATURE, b"BM", b"GIF8")  # formats whose size Pillow finds in the start of a file
_PNG_END = b"IEND\xaeB`\x82"


def read_size(path: str) -> Size:
    """Returns the upright size of the picture in a file."""
    size, orientation = read_header(path)
    return orientation.turn(size)


def read_header(path: str) -> tuple[Size, Orientation]:
    """Returns the stored size and the orientation of the picture in a file."""
    get_start = functools.partial(read_start, path)
    get_end = functools.partial(read_end, path, PNG_END_BYTES)
    return _from_start(get_start, get_end) or _through_pillow(read_file(path, MAX_IMAGE_BYTES), get_end)


def record_size(get_start: Callable[[int], bytes | None], get_all: Callable[[], PictureData]) -> Size:
    """Returns the upright size of a picture that is no file of its own.

    `get_start` gives so many of its first bytes, or None if those are no quicker to get than all.
    """
    start = get_start(len(jpeg.SIGNATURE))
    header = None
    if start and start.startswith(jpeg.SIGNATURE):
        header = _from_start(get_start, get_end=bytes)  # A JPEG's end is not needed.
    if header is None:
        data = get_all()
        if isinstance(data, bytes):
            return Size(*measure_picture(data)[:2])
        header = pillow.read_header(data)
    size, orientation = header
    return orientation.turn(size)


def measure_picture(data: bytes) -> tuple[int, int, bool]:
    """Returns the upright height and width of a whole file in memory, and whether its picture has to be turned."""
    if native.pictures and (measured := native.pictures.measure_jpeg(data)):
        return measured
    if not data:
        raise DamagedContent("the file is empty")
    if plain_size := png.plain_size(data):
        return (*plain_size, False)
    try:
        size, orientation = jpeg.read_header(data)[:2]
    except jpeg.UnusualJpeg:
        size, orientation = _through_pillow(data, lambda: data[-PNG_END_BYTES:])
    return (*orientation.turn(size), orientation != UPRIGHT)


def ends_as_it_should(path: str) -> bool:
    """Whether a file ends as a JPEG or a PNG does, which is a quick sign that it is whole.

    Other formats, and files that fail this, need decoding to tell.
    """
    return read_end(path, len(_PNG_END)).endswith((jpeg.END, _PNG_END))


def _from_start(
    get_start: Callable[[int], bytes | None], get_end: Callable[[], bytes]
) -> tuple[Size, Orientation] | None:
    """Reads more and more of a file's start, and returns its size and orientation. None if that takes all of it."""
    for count in _START_BYTES:
        start = get_start(count)
        if not start:
            raise DamagedContent("the file is empty")
        with contextlib.suppress(jpeg.UnusualJpeg, DamagedContent):  # The header may only be longer.
            if start.startswith(jpeg.SIGNATURE):
                return jpeg.read_header(start)[:2]
            if start.startswith(_SIZE_AT_START):
                return _through_pillow(start, get_end)
            break
    return None


def _through_pillow(start: bytes, get_end: Callable[[], bytes]) -> tuple[Size, Orientation]:
    """Returns a file's size and orientation. A PNG may have the latter at its end."""
    size, orientation = pillow.read_header(start)
    if start.startswith(png.SIGNATURE) and orientation == UPRIGHT:
        orientation = png_end_orientation(get_end())
    return size, orientation
