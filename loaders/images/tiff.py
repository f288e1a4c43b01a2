"""TIFFs whose samples Pillow refuses or misreads: floats, and most other kinds of more than 8 bits.

Pillow can still decompress them. A plane's strips or tiles are stacked and presented to it as an 8-bit grey TIFF, with
a pixel for each byte. NumPy then makes samples of those bytes. As in TIFF's specification, a sample here is one
channel of one pixel.
"""

from __future__ import annotations

import io
import math
import struct
from typing import Callable

import numpy as np
from PIL import Image, TiffTags
from PIL import TiffImagePlugin as tag

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.deep import Range
from loaders.images.orientation import BY_EXIF_VALUE, ORIENTATION_TAG, UPRIGHT

# Each signature starts with the byte order, which is "II" for little-endian.
_CLASSIC = b"II*\0"
_BIG_TIFF = b"II+\0"
_BIG_ENDIAN_BIG_TIFF = b"MM\0+"
_SIGNATURES = (_CLASSIC, b"MM\0*", _BIG_TIFF, _BIG_ENDIAN_BIG_TIFF)

# Photometric interpretations say what the channels mean.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_CMYK = 5
_MODES = {_WHITE_IS_ZERO: "L", _BLACK_IS_ZERO: "L", _RGB: "RGB", _CMYK: "CMYK"}
_OTHER_COLOURS = {3: "palette", 6: "YCbCr", 8: "Lab", 32803: "raw sensor", 32844: "LogL", 32845: "LogLuv"}

# A predictor stores differences along each row.
_NO_PREDICTOR = 1
_SAMPLE_DIFFERENCES = 2
_BYTE_DIFFERENCES = 3

_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
_SEPARATE_PLANES = 2  # the planar configuration in which each channel has its own blocks
_KINDS = {1: "u", 2: "i", 3: "f"}  # NumPy's letter for each sample format
_UNCOMPRESSED = 1
_COMPRESSIONS = {1: "plain", 5: "LZW", 8: "deflate", 32773: "PackBits", 32946: "deflate", 34925: "LZMA", 50000: "zstd"}
_MOST_CHANNELS = 8
_LARGEST_SPARE_TILE = 1 << 22  # pixels; a small picture may have a tile that is larger than itself

_GreyLoader = Callable[[bytes], np.ndarray]  # It decodes an ordinary 8-bit grey TIFF.


def open_deep(data: bytes) -> DeepTiff | None:
    """Returns a file's first picture, or None unless it is a TIFF of this kind."""
    if not data.startswith(_SIGNATURES):
        return None
    try:
        tags = _read_tags(data)
        if not _is_deep(tags, data):
            return None
    except Exception:  # Pillow will name the fault.
        return None
    return DeepTiff(data, tags)


def _read_tags(data: bytes) -> tag.ImageFileDirectory_v2:
    """Returns the tags of a TIFF's first picture."""
    header = data[:8]
    if data.startswith((_BIG_TIFF, _BIG_ENDIAN_BIG_TIFF)):
        # Pillow knows BigTIFF only by its little-endian signature, but takes the byte order apart from that.
        header = _BIG_TIFF + data[4:16]
    tags = tag.ImageFileDirectory_v2(header, prefix=data[:2])
    stream = io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    return tags


def _is_deep(tags: tag.ImageFileDirectory_v2, data: bytes) -> bool:
    """Whether a TIFF's samples have 16 bits or more, and are not of a kind that Pillow gets right."""
    bits = tags.get(tag.BITSPERSAMPLE, (1,))[0]
    if bits < 16:
        return False
    kind = _KINDS.get(tags.get(tag.SAMPLEFORMAT, (1,))[0])
    is_uint16 = kind == "u" and bits == 16
    photometric = tags.get(tag.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
    is_uncompressed = tags.get(tag.COMPRESSION, _UNCOMPRESSED) == _UNCOMPRESSED
    if (_has_separate_planes(tags) and is_uncompressed) or data.startswith(_BIG_ENDIAN_BIG_TIFF):
        return True
    if photometric in (_RGB, _CMYK):
        return not is_uint16
    is_grey = photometric in _MODES and tags.get(tag.SAMPLESPERPIXEL, 1) <= 1
    if not is_grey:
        return True
    if data.startswith(b"MM"):
        return not is_uint16
    return kind not in ("u", "i") or bits not in (16, 32)


def _has_separate_planes(tags: tag.ImageFileDirectory_v2) -> bool:
    return tags.get(tag.PLANAR_CONFIGURATION) == _SEPARATE_PLANES


def _sample_type(tags: tag.ImageFileDirectory_v2) -> np.dtype:
    """Returns the one type that all of a TIFF's channels must have."""
    bits = tags[tag.BITSPERSAMPLE]
    formats = tags.get(tag.SAMPLEFORMAT, (1,))
    _require(len(set(bits)) == len(set(formats)) == 1, "channels of different types")
    _require(formats[0] in _KINDS, "complex or untyped samples")
    _require(bits[0] in (16, 32, 64), f"{bits[0]}-bit samples")
    return np.dtype(f"{_KINDS[formats[0]]}{bits[0] // 8}")


class DeepTiff:
    """A file whose tags have been read and checked. A block is one of its strips or tiles."""

    def __init__(self, data: bytes, tags: tag.ImageFileDirectory_v2) -> None:
        self._data = data
        self._tags = tags

        _require(tag.IMAGELENGTH in tags and tag.IMAGEWIDTH in tags, "no stated size")
        self._stored_size = Size(int(tags[tag.IMAGELENGTH]), int(tags[tag.IMAGEWIDTH]))
        self._orientation = BY_EXIF_VALUE.get(tags.get(ORIENTATION_TAG, 1), UPRIGHT)
        self.size = self._orientation.turn(self._stored_size)  # upright, as Pillow gives other TIFFs

        self._photometric = tags.get(tag.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
        colours = _OTHER_COLOURS.get(self._photometric, f"type {self._photometric}")
        _require(self._photometric in _MODES, f"deep {colours} colours")
        self._mode = _MODES[self._photometric]  # It has a letter for each channel of colour.
        self._channels = tags.get(tag.SAMPLESPERPIXEL, 1)
        most_channels = 2 if self._mode == "L" else _MOST_CHANNELS  # More bands may or may not be colours.
        _require(len(self._mode) <= self._channels <= most_channels, f"{self._channels} bands in mode {self._mode}")
        self._type = _sample_type(tags)

        self._compression = tags.get(tag.COMPRESSION, _UNCOMPRESSED)
        _require(self._compression in _COMPRESSIONS, f"deep samples and compression {self._compression}")
        self._predictor = tags.get(tag.PREDICTOR, _NO_PREDICTOR)
        _require(self._predictor <= _BYTE_DIFFERENCES, f"predictor {self._predictor}")

    def decode(self, max_pixels: int, load_grey: _GreyLoader) -> tuple[Image.Image, str | None]:
        """Returns the picture as an upright 8-bit image, and what is odd about its values."""
        self.size.check(max_pixels)
        samples = self._orientation.upright(self._samples(max_pixels, load_grey))
        colours = samples[..., : len(self._mode)]
        colour_range = Range.of(colours)
        levels = colour_range.levels(colours)
        if self._photometric == _WHITE_IS_ZERO:
            levels = 255 - levels

        alpha_letter = self._alpha_letter()
        if alpha_letter:
            alpha = samples[..., len(self._mode)]
            levels = np.dstack((levels, Range.of_alpha(alpha).levels(alpha)))
        image = Image.frombytes(self._mode + alpha_letter, self.size[::-1], levels.tobytes())
        if alpha_letter == "a":
            image = image.convert(self._mode + "A")
        image.info["icc_profile"] = self._tags.get(tag.ICCPROFILE)
        return image, colour_range.remark(colours)

    def _alpha_letter(self) -> str:
        """Returns Pillow's letter for the channel after the colours: "A", "a" if it is premultiplied, or ""."""
        if self._channels == len(self._mode) or self._mode == "CMYK":
            return ""
        meanings = self._tags.get(tag.EXTRASAMPLES) or (_STRAIGHT_ALPHA,)  # OpenCV does not state it.
        return {_STRAIGHT_ALPHA: "A", _PREMULTIPLIED_ALPHA: "a"}.get(meanings[0], "")

    def _samples(self, max_pixels: int, load_grey: _GreyLoader) -> np.ndarray:
        """Returns the values as they are stored, as (H, W, C)."""
        height, width = self._stored_size
        block, offsets, lengths = self._blocks()
        down = math.ceil(height / block.height)
        across = math.ceil(width / block.width)
        blocks_in_plane = down * across
        plane_count = self._channels if _has_separate_planes(self._tags) else 1
        channels_in_plane = self._channels // plane_count

        # A tile is whole even at the picture's edge, while the last strip may be short.
        stack_height = blocks_in_plane * block.height if tag.TILEWIDTH in self._tags else height
        stack_size = Size(stack_height, block.width * channels_in_plane * self._type.itemsize)
        _require(
            stack_height * block.width <= 4 * max_pixels + _LARGEST_SPARE_TILE, "tiles far larger than the picture"
        )
        self._check_blocks(offsets, lengths, blocks_in_plane * plane_count)

        planes = []
        for first in range(0, len(offsets), blocks_in_plane):
            in_plane = slice(first, first + blocks_in_plane)
            try:
                stack = load_grey(self._as_grey(stack_size, block.height, offsets[in_plane], lengths[in_plane]))
            except DamagedContent as damage:
                codec = _COMPRESSIONS[self._compression]
                raise DamagedContent(f"its {codec} data is damaged, or Pillow lacks that codec ({damage})") from None
            plane = self._unpredicted(stack, channels_in_plane)
            if across > 1:  # The stacked tiles go side by side again.
                plane = plane.reshape(down, across, *block, channels_in_plane).swapaxes(1, 2)
            planes.append(plane.reshape(-1, across * block.width, channels_in_plane)[:height, :width])
        return np.dstack(planes)

    def _blocks(self) -> tuple[Size, tuple[int, ...], tuple[int, ...]]:
        """Returns the size of a block, and each one's offset and length in the file."""
        tags = self._tags
        if tag.TILEWIDTH in tags:
            block = Size(tags.get(tag.TILELENGTH, 0), tags[tag.TILEWIDTH])
            offsets = tags.get(tag.TILEOFFSETS, ())
            lengths = tags.get(tag.TILEBYTECOUNTS, ())
        else:
            height, width = self._stored_size
            block = Size(min(height, tags.get(tag.ROWSPERSTRIP, height)), width)
            offsets = tags.get(tag.STRIPOFFSETS, ())
            lengths = tags.get(tag.STRIPBYTECOUNTS, ())
        _require(min(block) > 0, "empty strips or tiles")
        return block, offsets, lengths

    def _check_blocks(self, offsets: tuple[int, ...], lengths: tuple[int, ...], count: int) -> None:
        """Raises DamagedContent unless there are `count` blocks, which all lie within the file."""
        _require(len(offsets) == len(lengths) == count and all(lengths), "missing strips or tiles")
        if any(offset + length > len(self._data) for offset, length in zip(offsets, lengths)):
            raise DamagedContent("image file is truncated")

    def _as_grey(self, size: Size, block_height: int, offsets: tuple[int, ...], lengths: tuple[int, ...]) -> bytes:
        """Returns an 8-bit grey TIFF with these blocks as its strips.

        It has a header, the list of offsets, the list of lengths, the tags, and then all of this file.
        """
        count = len(offsets)
        tag_count = 9
        offsets_start = 8
        lengths_start = offsets_start + 4 * count
        tags_start = lengths_start + 4 * count
        file_start = tags_start + 2 + 12 * tag_count + 4
        moved_offsets = [file_start + offset for offset in offsets]
        grey_tags = [  # Each has a name, a count, and its one value or else the offset of its list.
            (tag.IMAGEWIDTH, 1, size.width),
            (tag.IMAGELENGTH, 1, size.height),
            (tag.BITSPERSAMPLE, 1, 8),
            (tag.COMPRESSION, 1, self._compression),
            (tag.PHOTOMETRIC_INTERPRETATION, 1, _BLACK_IS_ZERO),
            (tag.FILLORDER, 1, self._tags.get(tag.FILLORDER, 1)),
            (tag.STRIPOFFSETS, count, moved_offsets[0] if count == 1 else offsets_start),
            (tag.ROWSPERSTRIP, 1, block_height),
            (tag.STRIPBYTECOUNTS, count, lengths[0] if count == 1 else lengths_start),
        ]
        before_tags = struct.pack(f"<4sI{2 * count}IH", _CLASSIC, tags_start, *moved_offsets, *lengths, tag_count)
        packed_tags = [struct.pack("<HHII", name, TiffTags.LONG, *values) for name, *values in grey_tags]
        no_next_picture = bytes(4)
        return b"".join([before_tags, *packed_tags, no_next_picture, self._data])

    def _unpredicted(self, rows: np.ndarray, channels: int) -> np.ndarray:
        """Returns rows of bytes as (rows, pixels, channels) samples, with the predictor's differences summed."""
        height = len(rows)
        sample_bytes = self._type.itemsize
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
