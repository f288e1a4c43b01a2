"""TIFFs whose samples Pillow refuses or misreads: floats, and most other kinds of more than 8 bits.

Pillow can still decompress them. A plane's strips or tiles are stacked and presented to it as an 8-bit grey TIFF, with
a pixel for each byte. NumPy then makes samples of those bytes.
"""

from __future__ import annotations

import io
import struct
from typing import Any, Callable

import numpy as np
from PIL import Image, TiffTags
from PIL import TiffImagePlugin as tag

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.deep import Range
from loaders.images.orientation import BY_EXIF_VALUE, UPRIGHT

_CLASSIC, _BIG = (b"II*\0", b"MM\0*"), (b"II+\0", b"MM\0+")
_ORIENTATION = 274
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5
_MODES = {_WHITE_IS_ZERO: "L", _BLACK_IS_ZERO: "L", _RGB: "RGB", _CMYK: "CMYK"}
_OTHER_COLOURS = {3: "palette", 6: "YCbCr", 8: "Lab", 32803: "raw sensor", 32844: "LogL", 32845: "LogLuv"}
_KINDS = {1: "u", 2: "i", 3: "f"}  # NumPy's letter for each sample format
_UNCOMPRESSED = 1
_COMPRESSIONS = {1: "plain", 5: "LZW", 8: "deflate", 32773: "PackBits", 32946: "deflate", 34925: "LZMA", 50000: "zstd"}
_NO_PREDICTOR, _SAMPLE_DIFFERENCES, _BYTE_DIFFERENCES = 1, 2, 3
_PREMULTIPLIED, _STRAIGHT = 1, 2  # kinds of alpha
_MOST_CHANNELS = 8
_LARGEST_SPARE_TILE = 1 << 22  # pixels; a small picture may have a tile that is larger than itself


def open_deep(data: bytes) -> DeepTiff | None:
    """The file's first picture, or None unless it is a TIFF of this kind."""
    if not data.startswith(_CLASSIC + _BIG):
        return None
    try:
        tags = _read_tags(data)
        is_deep = _is_deep(tags, data[:4])
    except Exception:  # Pillow will name the fault.
        return None
    return DeepTiff(data, tags) if is_deep else None


def _read_tags(data: bytes) -> Any:
    # Pillow knows BigTIFF only by its little-endian signature, but takes the byte order apart from that.
    header = _BIG[0] + data[4:16] if data.startswith(_BIG) else data[:8]
    tags = tag.ImageFileDirectory_v2(header, prefix=data[:2])
    stream = io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    return tags


def _is_deep(tags: Any, signature: bytes) -> bool:
    """Whether its samples have 16 bits or more, and are not of a kind that Pillow gets right."""
    bits = tags.get(tag.BITSPERSAMPLE, (1,))[0]
    sample_type = _KINDS.get(tags.get(tag.SAMPLEFORMAT, (1,))[0]), bits
    photometric = tags.get(tag.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
    if bits < 16:
        return False
    has_plain_planes = tags.get(tag.PLANAR_CONFIGURATION) == 2 and tags.get(tag.COMPRESSION, 1) == _UNCOMPRESSED
    if has_plain_planes or signature == _BIG[1]:
        return True
    if photometric in (_RGB, _CMYK):
        return sample_type != ("u", 16)
    if photometric not in _MODES or tags.get(tag.SAMPLESPERPIXEL, 1) > 1:
        return True
    if signature.startswith(b"MM"):
        return sample_type != ("u", 16)
    return sample_type not in (("u", 16), ("i", 16), ("u", 32), ("i", 32))


class DeepTiff:
    """A file whose tags have been read and checked. A block is one of its strips or tiles."""

    def __init__(self, data: bytes, tags: Any) -> None:
        self._data, self._tags = data, tags
        _require(tag.IMAGELENGTH in tags and tag.IMAGEWIDTH in tags, "no stated size")
        self._stored_size = Size(int(tags[tag.IMAGELENGTH]), int(tags[tag.IMAGEWIDTH]))
        self._orientation = BY_EXIF_VALUE.get(tags.get(_ORIENTATION), UPRIGHT)
        self.size = self._orientation.turn(self._stored_size)  # upright, as Pillow gives other TIFFs

        self._photometric = tags.get(tag.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
        colours = _OTHER_COLOURS.get(self._photometric, f"type {self._photometric}")
        _require(self._photometric in _MODES, f"deep {colours} colours")
        self._mode = _MODES[self._photometric]
        self._channels = tags.get(tag.SAMPLESPERPIXEL, 1)
        most_channels = 2 if self._mode == "L" else _MOST_CHANNELS  # More bands may or may not be colours.
        _require(len(self._mode) <= self._channels <= most_channels, f"{self._channels} bands in mode {self._mode}")

        bits, formats = tags[tag.BITSPERSAMPLE], tags.get(tag.SAMPLEFORMAT, (1,))
        _require(len(set(bits)) == len(set(formats)) == 1, "channels of different types")
        _require(formats[0] in _KINDS, "complex or untyped samples")
        _require(bits[0] in (16, 32, 64), f"{bits[0]}-bit samples")
        self._type = np.dtype(f"{_KINDS[formats[0]]}{bits[0] // 8}")

        self._compression = tags.get(tag.COMPRESSION, _UNCOMPRESSED)
        _require(self._compression in _COMPRESSIONS, f"deep samples and compression {self._compression}")
        self._predictor = tags.get(tag.PREDICTOR, _NO_PREDICTOR)
        _require(self._predictor <= _BYTE_DIFFERENCES, f"predictor {self._predictor}")

    def decode(self, max_pixels: int, load_grey: Callable[[bytes], np.ndarray]) -> tuple[Image.Image, str | None]:
        """An upright 8-bit image, and what is odd about its values. `load_grey` decodes an ordinary grey TIFF."""
        self.size.check(max_pixels)
        samples = self._orientation.upright(self._samples(max_pixels, load_grey))
        mode, colours = self._mode, samples[..., : len(self._mode)]
        scale = Range.of(colours)
        levels = scale.levels(colours)
        if self._photometric == _WHITE_IS_ZERO:
            levels = 255 - levels
        alpha_kind = (self._tags.get(tag.EXTRASAMPLES) or (_STRAIGHT,))[0]  # OpenCV does not state it.
        if self._channels > len(mode) and mode != "CMYK" and alpha_kind in (_PREMULTIPLIED, _STRAIGHT):
            alpha = samples[..., len(mode)]
            levels = np.dstack((levels, Range.of_alpha(alpha).levels(alpha)))
            mode += "a" if alpha_kind == _PREMULTIPLIED else "A"
        image = Image.frombytes(mode, self.size[::-1], levels.tobytes())
        if mode.endswith("a"):
            image = image.convert(mode.upper())
        image.info["icc_profile"] = self._tags.get(tag.ICCPROFILE)
        return image, scale.remark(colours)

    def _samples(self, max_pixels: int, load_grey: Callable[[bytes], np.ndarray]) -> np.ndarray:
        """(H, W, C) values, as they are stored."""
        height, width = self._stored_size
        block, offsets, lengths = self._blocks()
        down, across = -(-height // block.height), -(-width // block.width)
        count = down * across
        # A tile is whole even at the picture's edge, while the last strip may be short.
        rows = count * block.height if tag.TILEWIDTH in self._tags else height
        _require(rows * block.width <= 4 * max_pixels + _LARGEST_SPARE_TILE, "tiles far larger than the picture")
        plane_count = self._channels if self._tags.get(tag.PLANAR_CONFIGURATION) == 2 else 1
        channels = self._channels // plane_count
        _require(len(offsets) == len(lengths) == count * plane_count and all(lengths), "missing strips or tiles")
        if any(offset + length > len(self._data) for offset, length in zip(offsets, lengths)):
            raise DamagedContent("image file is truncated")
        in_bytes = Size(rows, block.width * channels * self._type.itemsize)
        planes = []
        for first in range(0, len(offsets), count):
            own = slice(first, first + count)
            try:
                stack = load_grey(self._as_grey(in_bytes, block.height, offsets[own], lengths[own]))
            except DamagedContent as damage:
                codec = _COMPRESSIONS[self._compression]
                raise DamagedContent(f"its {codec} data is damaged, or Pillow lacks that codec ({damage})") from None
            plane = self._unpredicted(stack, channels)
            if across > 1:
                plane = plane.reshape(down, across, *block, channels).swapaxes(1, 2)
            planes.append(plane.reshape(-1, across * block.width, channels)[:height, :width])
        return np.dstack(planes)

    def _blocks(self) -> tuple[Size, tuple[int, ...], tuple[int, ...]]:
        """A block's size, and each one's offset and length in the file."""
        tags, (height, width) = self._tags, self._stored_size
        if tag.TILEWIDTH in tags:
            block = Size(tags.get(tag.TILELENGTH, 0), tags[tag.TILEWIDTH])
            places = tags.get(tag.TILEOFFSETS, ()), tags.get(tag.TILEBYTECOUNTS, ())
        else:
            block = Size(min(height, tags.get(tag.ROWSPERSTRIP, height)), width)
            places = tags.get(tag.STRIPOFFSETS, ()), tags.get(tag.STRIPBYTECOUNTS, ())
        _require(min(block) > 0, "empty strips or tiles")
        return (block, *places)

    def _as_grey(self, size: Size, block_height: int, offsets: tuple[int, ...], lengths: tuple[int, ...]) -> bytes:
        """An 8-bit grey TIFF with these blocks as its strips: a header, two lists, the tags, and then this file."""
        count, tag_count = len(offsets), 9
        offsets_at, lengths_at, tags_at = 8, 8 + 4 * count, 8 + 8 * count
        file_at = tags_at + 2 + 12 * tag_count + 4
        moved = [file_at + offset for offset in offsets]
        entries = [  # Each has a tag, a count, and its one value or else the place of its list.
            (tag.IMAGEWIDTH, 1, size.width),
            (tag.IMAGELENGTH, 1, size.height),
            (tag.BITSPERSAMPLE, 1, 8),
            (tag.COMPRESSION, 1, self._compression),
            (tag.PHOTOMETRIC_INTERPRETATION, 1, _BLACK_IS_ZERO),
            (tag.FILLORDER, 1, self._tags.get(tag.FILLORDER, 1)),
            (tag.STRIPOFFSETS, count, moved[0] if count == 1 else offsets_at),
            (tag.ROWSPERSTRIP, 1, block_height),
            (tag.STRIPBYTECOUNTS, count, lengths[0] if count == 1 else lengths_at),
        ]
        start = struct.pack(f"<4sI{2 * count}IH", _CLASSIC[0], tags_at, *moved, *lengths, tag_count)
        table = [struct.pack("<HHII", name, TiffTags.LONG, *values) for name, *values in entries]
        return b"".join([start, *table, bytes(4), self._data])

    def _unpredicted(self, rows: np.ndarray, channels: int) -> np.ndarray:
        """Rows of bytes -> (rows, pixels, channels) samples. A predictor stores differences along each row."""
        height, sample_bytes = len(rows), self._type.itemsize
        if self._predictor == _BYTE_DIFFERENCES:  # A row has its samples' highest bytes first, then the next highest.
            summed = rows.reshape(height, -1, channels).cumsum(axis=1, dtype=np.uint8)
            by_sample = np.ascontiguousarray(summed.reshape(height, sample_bytes, -1).swapaxes(1, 2))
            return by_sample.view(self._type.newbyteorder(">")).reshape(height, -1, channels)
        order = "<" if self._data.startswith(b"II") else ">"
        words = rows.view(f"{order}u{sample_bytes}").reshape(height, -1, channels).astype(f"u{sample_bytes}")
        if self._predictor == _SAMPLE_DIFFERENCES:
            words = words.cumsum(axis=1, dtype=words.dtype)
        return words.view(self._type)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise DamagedContent(f"a TIFF with {otherwise} cannot be read; save it again as plain RGB")
