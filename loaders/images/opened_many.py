"""`OpenedMany`: many pictures that are open, as arrays, so that no Python runs for each of them."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from loaders import native
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Size
from loaders.images.decode import Opened
from loaders.images.decoding import Decoding
from loaders.images.orientation import Orientation, stored_boxes, transposed, turns_of

# Reduced decoding blurs and aliases a little. Leaving the resize at least this factor hides it (docs/performance.md).
_RESIZE_MARGIN = 1.75
# Below this, two of libjpeg's scales can give the same size, and it may pick the other one.
_SMALLEST_REDUCIBLE_SIDE = 64
_REDUCTIONS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])  # by the whole factor that a crop can spare
_HEADER_COLUMNS = 7
_MODES = {1: "L", 3: "RGB"}  # by the number of components


class OpenedMany(NamedTuple):
    """It has a column for each field of `Opened`."""

    contents: list[Any]
    sizes: np.ndarray
    turns: np.ndarray
    colours: list[Conversion]
    files: list[bytes]
    decodings: list[Decoding]
    reductions: list[int]

    @classmethod
    def of(cls, pictures: Sequence[Opened]) -> OpenedMany:
        contents, sizes, turns, colours, files, decodings, reductions = map(list, zip(*pictures))
        return cls(contents, np.array(sizes, np.int64), np.array(turns), colours, files, decodings, reductions)

    def one(self, number: int) -> Opened:
        cells: list[Any] = [column[number] for column in self]
        content, size, turn, colour, file, decoding, reduction = cells
        return Opened(content, Size(*size.tolist()), Orientation(*turn.tolist()), colour, file, decoding, reduction)

    @property
    def upright_sizes(self) -> np.ndarray:
        return transposed(self.sizes, self.turns) if self.has_turns else self.sizes

    @property
    def has_turns(self) -> bool:
        return bool(np.count_nonzero(self.turns))

    def reduced_for(self, boxes: np.ndarray, outputs: np.ndarray, interpolations: Sequence[str]) -> OpenedMany:
        """Has JPEGs decoded no larger than their crops need, unless that would blend what "nearest" picks."""
        spare = boxes[:, 2:] / outputs / _RESIZE_MARGIN
        spare = np.minimum(spare[:, 0], spare[:, 1])
        if max(spare.tolist()) < 2:
            return self
        may_shrink = [
            type(content) is bytes and way != "nearest" for content, way in zip(self.contents, interpolations)
        ]
        spare *= (self.sizes.min(axis=1) >= _SMALLEST_REDUCIBLE_SIDE) & may_shrink
        return self._replace(reductions=_REDUCTIONS.take(spare.astype(np.int64), mode="clip").tolist())

    def stored_boxes(self, upright: np.ndarray) -> np.ndarray:
        """Returns where parts of the upright pictures lie in the decoded pixels."""
        boxes = stored_boxes(upright, self.sizes, self.turns) if self.has_turns else upright
        if max(self.reductions) > 1:
            boxes = boxes / np.array(self.reductions)[:, None]
        return boxes

    def release(self) -> None:
        """Lets go of the files and pixels."""
        self.contents.clear()
        self.files.clear()


def open_plain_jpegs(files: list[Any], decoding: Decoding) -> tuple[list[int], OpenedMany | None]:
    """Opens, in one call, those files that `open_picture` would find to be whole JPEGs with nothing unusual.

    Returns their places in the list, and those pictures.
    """
    if native.pictures is None:
        return [], None
    headers = np.frombuffer(native.pictures.read_headers(files), np.int64).reshape(-1, _HEADER_COLUMNS)
    places = [place for place, area in enumerate(headers[:, 2].tolist()) if 0 < area <= decoding.max_pixels]
    if not places:
        return [], None
    if len(places) < len(files):
        headers = headers[places]
    files = [files[place] for place in places]
    colours = [
        conversion_for(file[start:end], _MODES[components]) if end and decoding.srgb else UNCHANGED
        for file, (components, start, end) in zip(files, headers[:, 4:].tolist())
    ]
    turns = turns_of(headers[:, 3].tolist())
    count = len(files)
    return places, OpenedMany(files, headers[:, :2], turns, colours, files.copy(), [decoding] * count, [1] * count)
