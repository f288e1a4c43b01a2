"""Unpacks a plain 8-bit PNG for the kernel. Anything irregular is left to Pillow, which judges it.

After its signature, a PNG is a series of chunks. Each has a length, a name, a body and a checksum.
"""

from __future__ import annotations

import re
import struct
from typing import Iterator, NamedTuple

from zlib_ng import zlib_ng

from loaders.images.crop import Size
from loaders.images.orientation import PNG_END_BYTES

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_START = SIGNATURE + b"\0\0\0\x0dIHDR"  # The header must be the first chunk.
_LENGTH_AND_NAME = struct.Struct(">I4s")
_EMPTY_CHUNK_BYTES = 12
# The width, height, bit depth, colour type, and the methods of compression, filtering and interlacing.
_HEADER = struct.Struct(">IIBBBBB")

_PALETTE = 3  # a colour type
_PIXEL_BYTES = {0: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}  # by colour type
_BIT_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), _PALETTE: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}  # by colour type

_ANIMATION = (b"acTL", b"fcTL", b"fdAT")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_COMPRESSED = (b"zTXt", b"iTXt", b"iCCP")
_AFTER_PIXELS = (b"tEXt", b"tIME", b"eXIf", b"IEND")  # No content of these makes Pillow fail.
# Pillow keeps texts among its own notes on a file, so one with such a keyword changes how it decodes.
_PILLOWS_NOTES = (b"transparency", b"icc_profile", b"interlace", b"bbox", b"default_image")
# The names and bodies of chunks that neither turn a picture nor make Pillow fail.
_HARMLESS = re.compile(
    rb"(?s)gAMA.{4}|cHRM.{32}|sRGB.|pHYs.{9}|PLTE.{3,768}|(?:bKGD|sBIT|tIME).*|tRNS.{6,256}"
    rb"|tEXt(?!exif).*|iTXt[^\0]*\0\0.*|iCCP[^\0]+\0\0.*"
)

_PILLOWS_LARGEST_TEXT = 1 << 20  # bytes
_LARGEST_PROFILE = 1 << 24
_BEST_COMPRESSION = 1100  # Deflate shrinks nothing by more.


class UnusualPng(Exception):
    """The file is not for the kernel, but Pillow may read it."""


class PngRows(NamedTuple):
    """A PNG as the kernel takes it."""

    rows: bytes  # inflated, but each still has its filter
    size: Size
    colour_type: int
    palette: bytes  # red, green, blue and alpha
    background: tuple[int, int, int]


def read_rows(data: bytes, size: Size, background: tuple[int, int, int]) -> PngRows:
    """Unpacks a plain PNG. Pillow must have accepted the chunks before the pixels, and found this `size` in them."""
    _require(data.startswith(_START))
    compressed, bodies = _split(data)
    _, _, bit_depth, colour_type, *methods = _HEADER.unpack_from(data, len(_START))
    _require(bit_depth == 8 and colour_type in _PIXEL_BYTES and not any(methods))
    if colour_type == _PALETTE:
        palette = _with_alpha(bodies.get(b"PLTE", b""), bodies.get(b"tRNS", b""))
    else:
        _require(b"tRNS" not in bodies)  # It would name a colour that stands for transparency.
        palette = b""
    row_bytes = 1 + size.width * _PIXEL_BYTES[colour_type]
    return PngRows(_inflate(compressed, size.height * row_bytes), size, colour_type, palette, background)


def plain_size(data: bytes) -> tuple[int, int] | None:
    """Returns the height and width of an upright PNG whose header Pillow would surely accept, or else None."""
    if not data.startswith(_START) or len(data) < len(_START) + _HEADER.size:
        return None
    width, height, bit_depth, colour_type, _, filter_method, _ = _HEADER.unpack_from(data, len(_START))
    if not width or not height or filter_method or bit_depth not in _BIT_DEPTHS.get(colour_type, ()):
        return None
    for name, start, end in _chunks(data):
        if name == b"IDAT":
            may_be_turned = data.rfind(b"eXIf", -PNG_END_BYTES) >= 0
            return None if may_be_turned else (height, width)
        if end + _EMPTY_CHUNK_BYTES > _PILLOWS_LARGEST_TEXT or not _is_intact(data, start, end):
            return None
        is_header = start == len(SIGNATURE)
        if not is_header and not _HARMLESS.fullmatch(data, start + 4, end - 4):
            return None
    return None


def lightened(data: bytes) -> tuple[bytes, bytes | None]:
    """Returns a PNG without the compressed texts and profile that are too large for Pillow, and that profile apart.

    Any other file, and one that is cut off or damaged, is left to be judged as it is.
    """
    if not data.startswith(SIGNATURE):
        return data, None
    parts = []
    part_start = 0
    profile = None
    for name, start, end in _chunks(data):
        if name not in _COMPRESSED or end > len(data):
            continue
        content = _content_if_too_large(name, data[start + 8 : end - 4])
        if content:
            parts.append(data[part_start:start])
            part_start = end
            if name == b"iCCP":
                profile = content
    if parts:
        data = b"".join([*parts, data[part_start:]])
    return data, profile


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's name, start and end, unchecked. The last may end beyond a file that is cut off."""
    start = len(SIGNATURE)
    while start + _EMPTY_CHUNK_BYTES <= len(data):
        length, name = _LENGTH_AND_NAME.unpack_from(data, start)
        end = start + _EMPTY_CHUNK_BYTES + length
        yield name, start, end
        start = end


def _is_intact(data: bytes, start: int, end: int) -> bool:
    """Whether a chunk is all there, and its name and body match its checksum."""
    checksum = zlib_ng.crc32(memoryview(data)[start + 4 : end - 4])
    return checksum.to_bytes(4, "big") == data[end - 4 : end]


def _split(data: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """Returns a plain PNG's compressed pixels, and the bodies of its other chunks by name, apart from texts.

    A plain file's chunks are intact and in order, and none of them can make Pillow fail or decode it differently.
    """
    view = memoryview(data)
    compressed: list[memoryview] = []
    bodies: dict[bytes, bytes] = {}
    text_bytes = 0
    previous_name = b""
    for name, start, end in _chunks(data):
        _require(_is_intact(data, start, end))
        if name == b"IEND":
            return b"".join(compressed), bodies
        body = view[start + 8 : end - 4]
        if name == b"IDAT":
            _require(not compressed or previous_name == b"IDAT")
            compressed.append(body)
        elif compressed:
            _require(name in _AFTER_PIXELS)
        elif name not in _TEXT:
            _require(name not in _ANIMATION and name not in bodies)
            bodies[name] = bytes(body)
        if name in _TEXT:
            keyword = bytes(body[:16]).partition(b"\0")[0]
            text_bytes += len(body)
            _require(keyword not in _PILLOWS_NOTES and text_bytes < _PILLOWS_LARGEST_TEXT)
        previous_name = name
    raise UnusualPng


def _content_if_too_large(name: bytes, body: bytes) -> bytes | None:
    """Returns what a compressed chunk holds, up to a limit, if that is more than Pillow takes."""
    if len(body) * _BEST_COMPRESSION <= _PILLOWS_LARGEST_TEXT:
        return None
    after_keyword = body.partition(b"\0")[2]
    compressed = after_keyword[1:]  # The first byte names the method.
    if name == b"iTXt":  # It has one more byte, then a language and a translated keyword.
        compressed = compressed[1:].split(b"\0", 2)[-1]
    limit = _LARGEST_PROFILE if name == b"iCCP" else _PILLOWS_LARGEST_TEXT
    try:
        content = zlib_ng.decompressobj().decompress(compressed, limit)
    except zlib_ng.error:  # type: ignore[misc,unused-ignore]
        return None
    return content if len(content) >= _PILLOWS_LARGEST_TEXT else None


def _with_alpha(colours: bytes, alphas: bytes) -> bytes:
    """Returns a palette with four bytes for each colour. Those beyond the last of `alphas` are opaque."""
    count, rest = divmod(len(colours), 3)
    _require(not rest and len(alphas) <= count <= 256)
    palette = bytearray(4 * count)
    for channel in range(3):
        palette[channel::4] = colours[channel::3]
    palette[3::4] = alphas.ljust(count, b"\xff")
    return bytes(palette)


def _inflate(compressed: bytes, length: int) -> bytes:
    """Returns the rows in a stream, which must hold just `length` bytes.

    Faster libraries take some streams that Pillow's zlib refuses, so damage would depend on the kernel.
    """
    inflater = zlib_ng.decompressobj()
    try:
        rows = inflater.decompress(compressed, length + 1)  # The limit keeps a small file from filling the memory.
    except zlib_ng.error as error:  # type: ignore[misc,unused-ignore]  # Its stub calls the class an instance.
        raise UnusualPng from error
    _require(len(rows) == length and inflater.eof and not inflater.unused_data)
    return rows


def _require(condition: bool) -> None:
    if not condition:
        raise UnusualPng
