"""Tells a whole JPEG that lacks its end marker from one that was cut off. Either may end in padding.

A decoder makes pixels of any bytes, padding included, so a file that decodes need not be whole. A scan is one pass over
the picture. The file is whole if it has all its scans, and the last one ends before the padding starts.
"""

from __future__ import annotations

import itertools
import re
import struct
from typing import Iterable, Iterator, NamedTuple

from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.unencoded import PictureData

# These are markers. That of a frame also tells its kind.
_END_OF_IMAGE = 0xD9
_FIRST_NOTE = 0xE0  # From here up, segments have no part in the pixels.
_PROGRESSIVE = 0xC2
_FIRST_ARITHMETIC = 0xC9

_COEFFICIENTS = 64  # of each component
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_AFTER_SCAN = re.compile(rb"\xff(?![\0\xd0-\xd7\xff])")  # A scan has only stuffed zeros and restart markers.
_STUFFED_FF = b"\xff\0"  # how a scan spells the byte 0xFF
_TEXT = re.compile(rb"[\t\n\r -~]{12}")  # A scan hardly ever ends in so many letters.
# It changes the pixels of a scan that is not over, whichever restart marker is due.
_NOISE = b"".join(bytes([*range(101, 255, 7), 0xFF, marker]) for marker in range(0xD0, 0xD8))
_CUT_OFF = "Premature end of JPEG file"  # libjpeg's words


def with_end_marker(data: PictureData, decoding: Decoding) -> PictureData:
    """Returns a JPEG with an end marker in place of its padding, if it has none. Anything else is returned as it is.

    Raises DamagedContent if pixels are missing too.
    """
    if not isinstance(data, bytes) or data.endswith(jpeg.END) or not data.startswith(jpeg.SIGNATURE):
        return data
    scan = _last_scan(data, decoding)
    if scan is None:
        return data
    next_marker = _AFTER_SCAN.search(data, scan.start)
    end = next_marker.start() if next_marker else len(data)
    if data.startswith(jpeg.END, end):
        return data
    scan.size.check(decoding.max_pixels)
    padded = data[scan.start : end]
    length = scan.length_in(padded)
    if length is None or _is_like_padding(padded, length) or scan.has_false_last_byte(padded, length):
        raise DamagedContent(_CUT_OFF)
    return data[: scan.start + length] + jpeg.END


class _LastScan(NamedTuple):
    """The scan that completes a picture. Its methods try out bytes as its coded pixels."""

    start: int  # of its coded pixels in the file
    before: bytes  # the file up to there, without the notes and stray bytes that libjpeg might complain of
    size: Size
    frame_kind: int
    decoding: Decoding

    def length_in(self, padded: bytes) -> int | None:
        """Returns how many of these bytes the scan needs, found by bisection. None if all of them are too few."""
        if self.frame_kind >= _FIRST_ARITHMETIC:  # Such a scan may stop early, so a cut would not show.
            return None
        unpadded = len(padded.rstrip(padded[-1:]))
        guesses = (unpadded, unpadded - 1, unpadded + 1)  # They spare most files the search.
        too_few = 0
        enough = len(padded) + 1
        while enough - too_few > 1:
            open_guesses = (guess for guess in guesses if too_few < guess < enough)
            count = next(open_guesses, (too_few + enough) // 2)
            if self._is_complete(padded[:count]):
                enough = count
            else:
                too_few = count
        return enough if enough <= len(padded) else None

    def has_false_last_byte(self, padded: bytes, length: int) -> bool:
        """Whether the scan ends in a byte that no encoder wrote.

        An encoder fills that byte's spare bits with ones. So each zero bit in a true one has a part in the pixels.
        """
        coded = padded[:length]
        last = coded[-1]
        if last == 0xFF or coded.endswith(_STUFFED_FF):
            return False
        # One bit does not always show, least of all in a progressive file, so only a doubtful end is put to the test.
        padding_bytes = set(padded[length:])
        is_doubtful = len(padding_bytes) > 1 or last in padding_bytes
        if last != 0 and (self.frame_kind == _PROGRESSIVE or not is_doubtful):
            return False
        with_lowest_zero_set = bytes([last | (last + 1)]).replace(b"\xff", _STUFFED_FF)
        changed = coded[:-1] + with_lowest_zero_set
        return self._is_complete(changed) and self._pixels(changed) == self._pixels(coded)

    def _is_complete(self, coded: bytes) -> bool:
        """Whether these bytes are enough for all of the scan."""
        try:
            jpeg.decode(self.before + coded + jpeg.END, self.size, reduction=8)
        except DamagedContent:
            return False
        except jpeg.UnusualJpeg:  # libjpeg stops at its first complaint, however harmless, such as one of spare bytes.
            return self._pixels(coded) == self._pixels(coded + _NOISE)
        return True

    def _pixels(self, coded: bytes) -> bytes:
        """Returns what Pillow makes of these bytes. It paints whatever is missing."""
        with pillow.loaded(self.before + coded + jpeg.END, self.decoding) as (image, _):
            return image.tobytes()


def _last_scan(data: bytes, decoding: Decoding) -> _LastScan | None:
    """Returns the scan that completes the picture, or None if the decoders can judge the file as it is.

    Raises DamagedContent if the file is cut before that scan, since the earlier ones would decode with no complaint.
    """
    header = [jpeg.START]  # the segments before the first scan that have a part in the pixels
    frame = b""
    first_scan = 0  # where it starts, once there is one
    finished: set[tuple[int, int]] = set()
    for marker, start, end in _segments(data):
        if marker == _END_OF_IMAGE:
            return None
        segment = data[start:end]
        is_long_enough = len(segment) >= jpeg.SHORTEST_HEADER
        if marker in jpeg.START_OF_FRAME and is_long_enough:
            frame = segment
        if marker == jpeg.START_OF_SCAN and is_long_enough and frame:
            first_scan = first_scan or start
            frame_kind, height, width, components = struct.unpack_from(">xB3xHHB", frame)
            finished.update(_finished_by(segment, frame_kind))
            if len(finished) >= _COEFFICIENTS * components:
                before = b"".join(header) + data[first_scan:end]
                return _LastScan(end, before, Size(height, width), frame_kind, decoding)
        elif marker < _FIRST_NOTE and not first_scan:
            header.append(segment)
    if first_scan:
        raise DamagedContent(_CUT_OFF)
    return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields each segment's marker, start and end. Coded pixels and stray bytes are passed over."""
    end = 0
    while match := _SEGMENT.search(data, end):
        length = int.from_bytes(data[match.end() : match.end() + 2], "big")
        end = match.end() + length
        yield ord(match[1]), match.start(), end


def _finished_by(scan_header: bytes, frame_kind: int) -> Iterable[tuple[int, int]]:
    """Returns each (component, coefficient) whose lowest bit is in this scan."""
    components = scan_header[5:-3:2]
    if frame_kind != _PROGRESSIVE:
        return itertools.product(components, range(_COEFFICIENTS))
    first, last, bit_range = scan_header[-3:]
    lowest_bit = bit_range & 15
    if lowest_bit > 0:
        return ()
    return itertools.product(components, range(first, last + 1))


def _is_like_padding(padded: bytes, length: int) -> bool:
    """Whether the scan's last bytes are like those after it: they are repeated there, or they are text."""
    if not 1 < length < len(padded):
        return False
    across_the_end = padded[length - 2 : length + 1]
    return across_the_end in padded[length - 1 :] or bool(_TEXT.fullmatch(padded, length - 11, length + 1))
