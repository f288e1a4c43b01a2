"""`OpenedMany`: many pictures that are open, as arrays, so that no Python runs for each of them."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from loaders import native
from loaders.images import jpeg
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Size
from loaders.images.decode import Content, Opened
from loaders.images.decoding import Decoding
from loaders.images.orientation import Orientation, orientations_of, stored_boxes, transposed

# Reduced decoding blurs and aliases a little. Leaving the resize at least this factor hides it (docs/performance.md).
_RESIZE_MARGIN = 1.75
# Below this, two of libjpeg's scales can give the same size, and it may pick the other one.
_SMALLEST_REDUCIBLE_SIDE = 64
_REDUCTIONS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])  # by the whole factor that a crop can spare

# These are the columns that the kernel's `read_headers` gives.
_SIZE = slice(0, 2)
_AREA = 2  # It is 0 unless the file is a plain JPEG.
_EXIF_VALUE = 3
_COLOURS = slice(4, 7)  # the number of components, and the profile's start and end


class OpenedMany(NamedTuple):
    """Many open pictures, with a column for each field of `Opened`."""

    contents: list[Content]
    sizes: np.ndarray
    orientations: np.ndarray
    colours: list[Conversion]
    files: list[bytes]
    decodings: list[Decoding]
    reductions: list[int]

    @classmethod
    def of(cls, pictures: Sequence[Opened]) -> OpenedMany:
        """Returns these pictures as columns."""
        columns = zip(*pictures)
        contents, sizes, orientations, *others = map(list, columns)
        return cls(contents, np.array(sizes, np.int64), np.array(orientations), *others)

    def one(self, index: int) -> Opened:
        """Returns one of the pictures."""
        cells: list[Any] = [column[index] for column in self]
        content, size, orientation, *others = cells
        return Opened(content, Size(*size.tolist()), Orientation(*orientation.tolist()), *others)

    @property
    def upright_sizes(self) -> np.ndarray:
        if self._are_upright():
            return self.sizes
        return transposed(self.sizes, self.orientations)

    def reduced_for(self, boxes: np.ndarray, outputs: np.ndarray, interpolations: Sequence[str]) -> OpenedMany:
        """Returns the same pictures, with JPEGs set to be decoded no larger than their crops need.

        Those for "nearest" stay at full size, since a reduction would blend the pixels that it picks from.
        """
        spare_by_side = boxes[:, 2:] / outputs / _RESIZE_MARGIN
        spare = np.minimum(spare_by_side[:, 0], spare_by_side[:, 1])
        if max(spare.tolist()) < 2:
            return self
        may_shrink = [
            type(content) is bytes and interpolation != "nearest"
            for content, interpolation in zip(self.contents, interpolations)
        ]
        is_large = self.sizes.min(axis=1) >= _SMALLEST_REDUCIBLE_SIDE
        factors = np.where(is_large & may_shrink, spare, 1).astype(np.int64)
        return self._replace(reductions=_REDUCTIONS.take(factors, mode="clip").tolist())

    def stored_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Returns where these boxes of the upright pictures lie in the decoded pixels."""
        if not self._are_upright():
            boxes = stored_boxes(boxes, self.sizes, self.orientations)
        if max(self.reductions) > 1:
            boxes = boxes / np.array(self.reductions)[:, None]
        return boxes

    def release(self) -> None:
        """Lets go of the files and pixels."""
        self.contents.clear()
        self.files.clear()

    def _are_upright(self) -> bool:
        return not np.count_nonzero(self.orientations)


def open_plain_jpegs(files: list[Any], decoding: Decoding) -> tuple[list[int], OpenedMany | None]:
    """Opens, in one call, those files that `open_picture` would find to be whole JPEGs with nothing unusual.

    Returns their indices in the list, and those pictures. The list may also hold what is no file, such as None.
    """
    if native.pictures is None:
        return [], None
    headers = np.frombuffer(native.pictures.read_headers(files), np.int64).reshape(-1, _COLOURS.stop)
    areas = headers[:, _AREA].tolist()
    indices = [index for index, area in enumerate(areas) if 0 < area <= decoding.max_pixels]
    if not indices:
        return [], None
    if len(indices) < len(files):  # A list as an index gives up the GIL, so it is used only if it has to be.
        headers = headers[indices]
    jpegs = [files[index] for index in indices]

    colours = [UNCHANGED] * len(jpegs)
    for index, (components, start, end) in enumerate(headers[:, _COLOURS].tolist()):
        if end and decoding.srgb:
            colours[index] = conversion_for(jpegs[index][start:end], jpeg.MODES[components])
    return indices, OpenedMany(
        contents=jpegs,
        sizes=headers[:, _SIZE],
        orientations=orientations_of(headers[:, _EXIF_VALUE].tolist()),
        colours=colours,
        files=jpegs.copy(),
        decodings=[decoding] * len(jpegs),
        reductions=[1] * len(jpegs),
    )
