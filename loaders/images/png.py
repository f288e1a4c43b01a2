"""Unpacks a plain 8-bit PNG for the kernel. Anything irregular is left to Pillow, which judges it."""

from __future__ import annotations

import re
import struct
from typing import Iterator, NamedTuple

from zlib_ng import zlib_ng

from loaders.images.crop import Size
from loaders.images.orientation import PNG_END_BYTES

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE = 3
_PIXEL_BYTES = {0: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}  # by colour type
_ANIMATION = (b"acTL", b"fcTL", b"fdAT")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
# Pillow keeps texts among its own notes on a file, so one with such a name changes how it decodes.
_PILLOWS_NOTES = (b"transparency", b"icc_profile", b"interlace", b"bbox", b"default_image")
_AFTER_PIXELS = (b"tEXt", b"tIME", b"eXIf", b"IEND")  # no content of these makes Pillow fail
_MOST_TEXT_BYTES = _PILLOWS_LARGEST_TEXT = 1 << 20
_COMPRESSED = (b"zTXt", b"iTXt", b"iCCP")
_BEST_COMPRESSION, _LARGEST_PROFILE = 1100, 1 << 24
_START = SIGNATURE + b"\0\0\0\x0dIHDR"
_CHUNK = struct.Struct(">I4s")  # a length and a name
_WORD = struct.Struct(">I")
_SIZE = struct.Struct(">II")
_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), _PALETTE: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}  # by colour type
# The names and bodies of chunks that neither turn a picture nor make Pillow fail.
_HARMLESS = re.compile(
    rb"(?s)gAMA.{4}|cHRM.{32}|sRGB.|pHYs.{9}|PLTE.{3,768}|(?:bKGD|sBIT|tIME).*|tRNS.{6,256}"
    rb"|tEXt(?!exif).*|iTXt[^\0]*\0\0.*|iCCP[^\0]+\0\0.*"
)


class UnusualPng(Exception):
    """Not for the kernel, but Pillow may read it."""


class PngRows(NamedTuple):
    rows: bytes  # inflated, but each still has its filter
    size: Size
    colour_type: int
    palette: bytes  # red, green, blue and alpha
    background: tuple[int, int, int]


def read_rows(data: bytes, size: Size, background: tuple[int, int, int]) -> PngRows:
    """Pillow must have accepted the chunks before the pixels, and found this `size` in them."""
    compressed: list[memoryview] = []
    others: dict[bytes, memoryview] = {}
    text_bytes, previous = 0, b""
    for name, body in _chunks(data):
        if name == b"IDAT" and (not compressed or previous == name):
            compressed.append(body)
        elif name in _TEXT and (name == b"tEXt" or not compressed):
            text_bytes += len(body)
            _require(bytes(body[:16]).partition(b"\0")[0] not in _PILLOWS_NOTES and text_bytes < _MOST_TEXT_BYTES)
        else:
            _require(name in _AFTER_PIXELS if compressed else name not in _ANIMATION and name not in others)
            others[name] = body
        _require(previous != b"" or name == b"IHDR")
        previous = name
    header = bytes(others[b"IHDR"])
    _require(len(header) == 13 and header[8] == 8 and header[9] in _PIXEL_BYTES and header[10:] == b"\0\0\0")
    colour_type, alphas = header[9], bytes(others.get(b"tRNS", b""))
    _require(colour_type == _PALETTE or b"tRNS" not in others)
    palette = _with_alpha(bytes(others.get(b"PLTE", b"")), alphas) if colour_type == _PALETTE else b""
    rows = _inflate(b"".join(compressed), size.height * (1 + size.width * _PIXEL_BYTES[colour_type]))
    return PngRows(rows, size, colour_type, palette, background)


def plain_size(data: bytes) -> tuple[int, int] | None:
    """The height and width of an upright PNG whose header Pillow would surely accept. None for any other file."""
    if not data.startswith(_START) or len(data) < 33:
        return None
    width, height = _SIZE.unpack_from(data, 16)
    depth, colour_type, _, filter_method = data[24:28]
    if not width or not height or filter_method or depth not in _DEPTHS.get(colour_type, ()):
        return None
    at, last = len(SIGNATURE), min(len(data), _MOST_TEXT_BYTES) - 12
    while at <= last:
        length, name = _CHUNK.unpack_from(data, at)
        if name == b"IDAT":
            may_be_turned = data.rfind(b"eXIf", -PNG_END_BYTES) >= 0
            return None if may_be_turned else (height, width)
        end = at + 8 + length
        if end > last or zlib_ng.crc32(data[at + 4 : end]) != _WORD.unpack_from(data, end)[0]:
            return None
        if at > len(SIGNATURE) and not _HARMLESS.fullmatch(data, at + 4, end):
            return None
        at = end + 4
    return None


def lightened(data: bytes) -> tuple[bytes, bytes | None]:
    """Without the compressed texts and profile that are too large for Pillow, and that profile apart.

    Any other file, and one that is cut off or damaged, is left to be judged as it is.
    """
    kept, profile, start, at = [], None, 0, len(SIGNATURE)
    while data.startswith(SIGNATURE) and at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 12 + length
        if name in _COMPRESSED and length > _PILLOWS_LARGEST_TEXT // _BEST_COMPRESSION and end <= len(data):
            content = _unpacked(name, data[at + 8 : end - 4])
            if len(content) >= _PILLOWS_LARGEST_TEXT:
                kept.append(data[start:at])
                start, profile = end, content if name == b"iCCP" else profile
        at = end
    return b"".join([*kept, data[start:]]) if kept else data, profile


def _unpacked(name: bytes, body: bytes) -> bytes:
    packed = body.partition(b"\0")[2]
    packed = packed[2:].split(b"\0", 2)[-1] if name == b"iTXt" else packed[1:]
    try:
        return zlib_ng.decompressobj().decompress(
            packed, _LARGEST_PROFILE if name == b"iCCP" else _PILLOWS_LARGEST_TEXT
        )
    except zlib_ng.error:  # type: ignore[misc,unused-ignore]
        return b""


def _require(condition: bool) -> None:
    if not condition:
        raise UnusualPng


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each one's name and body, up to the last."""
    view, at, name = memoryview(data), len(SIGNATURE), b""
    while name != b"IEND":
        _require(at + 12 <= len(data))
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        _require(zlib_ng.crc32(view[at + 4 : end]).to_bytes(4, "big") == data[end : end + 4])
        yield name, view[at + 8 : end]
        at = end + 4


def _with_alpha(colours: bytes, alphas: bytes) -> bytes:
    count, rest = divmod(len(colours), 3)
    _require(not rest and len(alphas) <= count <= 256)
    palette = bytearray(4 * count)
    for channel, levels in enumerate((colours[0::3], colours[1::3], colours[2::3], alphas.ljust(count, b"\xff"))):
        palette[channel::4] = levels
    return bytes(palette)


def _inflate(compressed: bytes, length: int) -> bytes:
    """Faster libraries take some streams that Pillow's zlib refuses, so damage would depend on the kernel."""
    inflater = zlib_ng.decompressobj()
    try:
        rows = inflater.decompress(compressed, length + 1)  # the limit keeps a small file from filling the memory
    except zlib_ng.error as error:  # type: ignore[misc,unused-ignore]  # its stub calls the class an instance
        raise UnusualPng from error
    _require(len(rows) == length and inflater.eof and not inflater.unused_data)
    return rows
