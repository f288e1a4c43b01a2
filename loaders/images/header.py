"""A picture's upright size, from as little of its file as its format allows."""

from __future__ import annotations

import contextlib
import zlib

from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow
from loaders.images.crop import Size
from loaders.images.decode import MAX_IMAGE_BYTES
from loaders.images.orientation import UPRIGHT, Orientation, exif_orientation
from loaders.storage.files import read_end, read_file, read_start

_START_BYTES = (1 << 12, 1 << 17, 1 << 21)  # cameras put thumbnails and profiles before the size
_END_BYTES = 1 << 17
_PNG = b"\x89PNG"
_PNG_END = b"IEND\xaeB`\x82"
_SIZE_AT_START = (_PNG, b"BM", b"GIF8")


def read_size(path: str) -> Size:
    size, orientation = read_header(path)
    return orientation.turn(size)


def read_header(path: str) -> tuple[Size, Orientation]:
    return _from_start(path) or pillow.read_header(read_file(path, MAX_IMAGE_BYTES))


def ends_as_it_should(path: str) -> bool:
    """A quick sign that a JPEG or PNG is whole. Other files, and those that fail this, need decoding to tell."""
    end = read_end(path, len(_PNG_END))
    return end.endswith(b"\xff\xd9") or end == _PNG_END


def _from_start(path: str) -> tuple[Size, Orientation] | None:
    for count in _START_BYTES:
        start = read_start(path, count)
        if not start:
            raise DamagedContent("the file is empty")
        with contextlib.suppress(jpeg.UnusualJpeg, DamagedContent):  # the header may only be longer
            if start.startswith(jpeg.SIGNATURE):
                return jpeg.read_header(start)[:2]
            if not start.startswith(_SIZE_AT_START):
                break
            size, orientation = pillow.read_header(start)
            return size, _png_end_orientation(path) if start.startswith(
                _PNG
            ) and orientation == UPRIGHT else orientation
    return None


def _png_end_orientation(path: str) -> Orientation:
    """A PNG's EXIF chunk may follow its pixels. The checksum tells it from pixels that spell its name."""
    end = read_end(path, _END_BYTES)
    at = end.rfind(b"eXIf")
    if at < 4:
        return UPRIGHT
    after = at + 4 + int.from_bytes(end[at - 4 : at], "big")
    genuine = zlib.crc32(end[at:after]).to_bytes(4, "big") == end[after : after + 4]
    return exif_orientation(end[at + 4 : after]) if genuine else UPRIGHT
