"""A picture's upright size, from as little of its file as its format allows."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

from loaders import native
from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow, png
from loaders.images.crop import Size
from loaders.images.orientation import PNG_END_BYTES, UPRIGHT, Orientation, png_end_orientation
from loaders.storage.files import MAX_IMAGE_BYTES, read_end, read_file, read_start

_START_BYTES = (1 << 12, 1 << 17, 1 << 21)  # cameras put thumbnails and profiles before the size
_PNG = b"\x89PNG"
_PNG_END = b"IEND\xaeB`\x82"
_SIZE_AT_START = (_PNG, b"BM", b"GIF8")


def read_size(path: str) -> Size:
    size, orientation = read_header(path)
    return orientation.turn(size)


def record_size(start: Callable[[int], bytes | None], whole: Callable[[], Any]) -> Size:
    """For a picture that is no file of its own."""
    is_jpeg = (start(len(jpeg.SIGNATURE)) or b"").startswith(jpeg.SIGNATURE)
    if is_jpeg and (header := _from_start(lambda count: start(count) or b"", bytes)):
        return header[1].turn(header[0])
    if isinstance(content := whole(), bytes):
        return Size(*measure_picture(content)[:2])
    size, orientation = pillow.read_header(content)
    return orientation.turn(size)


def read_header(path: str) -> tuple[Size, Orientation]:
    end = functools.partial(read_end, path, PNG_END_BYTES)
    return _from_start(functools.partial(read_start, path), end) or _through_pillow(
        read_file(path, MAX_IMAGE_BYTES), end
    )


def measure_picture(data: bytes) -> tuple[int, int, bool]:
    """From a whole file in memory: the upright height and width, and whether it has to be turned."""
    measured: tuple[int, int, bool] | None = native.pictures and native.pictures.measure_jpeg(data)
    if measured:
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
    """A quick sign that a JPEG or PNG is whole. Other files, and those that fail this, need decoding to tell."""
    end = read_end(path, len(_PNG_END))
    return end.endswith(b"\xff\xd9") or end == _PNG_END


def _through_pillow(start: bytes, end: Callable[[], bytes]) -> tuple[Size, Orientation]:
    size, orientation = pillow.read_header(start)
    if start.startswith(_PNG) and orientation == UPRIGHT:
        orientation = png_end_orientation(end())
    return size, orientation


def _from_start(read: Callable[[int], bytes], end: Callable[[], bytes]) -> tuple[Size, Orientation] | None:
    for count in _START_BYTES:
        start = read(count)
        if not start:
            raise DamagedContent("the file is empty")
        with contextlib.suppress(jpeg.UnusualJpeg, DamagedContent):  # the header may only be longer
            if start.startswith(jpeg.SIGNATURE):
                return jpeg.read_header(start)[:2]
            if not start.startswith(_SIZE_AT_START):
                break
            return _through_pillow(start, end)
    return None
