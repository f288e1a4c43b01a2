"""Learns samples' shapes from their files' headers."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.header import read_header, read_size
from loaders.images.latent import read_latent_header
from loaders.images.orientation import BY_EXIF_VALUE, UPRIGHT, Orientation
from loaders.sources.index import Index, Skipped
from loaders.sources.reasons import UNREADABLE_HEADER
from loaders.storage.headers import read_headers


class Survey(NamedTuple):
    rows: np.ndarray  # those whose headers could be read
    shapes: list[Any]  # the distinct ones
    numbers: np.ndarray  # which of them each row has
    skipped: list[Skipped]

    def each_shape(self) -> list[Any]:
        return list(map(self.shapes.__getitem__, self.numbers.tolist()))


def survey_images(index: Any, rows: np.ndarray, workers: int, decoding: Decoding = Decoding()) -> Survey:
    """Shapes are the first image's upright (height, width)."""
    if index.is_loose:
        found = _survey(index, rows, {next(iter(index.files)): ("image", read_size)}, workers)
        rows, sizes, numbers, skipped = found.rows, [size for (size,) in found.shapes], found.numbers, found.skipped
        for place in np.flatnonzero(np.isin(rows, list(index.orientations))).tolist():
            if (turn := lost_orientation(index, rows.item(place))) and turn.transpose:
                sizes.append(sizes[numbers[place]][::-1])
                numbers[place] = len(sizes) - 1
    else:
        sizes, numbers = index.sizes()
        numbers, skipped = numbers[rows], []
    faults = {}
    for number, size in enumerate(sizes):
        try:
            Size(*size).check(decoding.max_pixels)
        except DamagedContent as damage:
            faults[number], sizes[number] = f"{UNREADABLE_HEADER}: {damage}", (1, 1)
    if not faults:
        return Survey(rows, sizes, numbers, skipped)
    bad = np.isin(numbers, list(faults))
    skipped += [Skipped(index.keys[row], faults[each]) for row, each in zip(rows[bad].tolist(), numbers[bad].tolist())]
    return Survey(rows[~bad], sizes, numbers[~bad], skipped)


def lost_orientation(index: Index, row: int) -> Orientation | None:
    """What the dataset's records say of an image that has no orientation of its own."""
    if row in index.orientations and (not index.is_loose or read_header(index.key_path(row))[1] == UPRIGHT):
        return BY_EXIF_VALUE[index.orientations[row]]
    return None


def survey_latents(index: Index, rows: np.ndarray, workers: int) -> Survey:
    """Shapes hold each entry's header."""
    readers = {name: (f"latent {name}", functools.partial(read_latent_header, name=name)) for name in index.files}
    return _survey(index, rows, dict(readers), workers)


def _survey(
    index: Index, rows: np.ndarray, readers: dict[str, tuple[str, Callable[[str], Sequence[int]]]], workers: int
) -> Survey:
    columns: list[Any] = []
    skipped, readable = [], np.ones(len(rows), bool)
    for name, (kind, read) in readers.items():
        paths = index.files[name].take(rows)
        headers = read_headers(index.root, paths, kind, read, workers)
        for place in [place for place, header in enumerate(headers) if isinstance(header, DamagedContent)]:
            skipped.append(Skipped(paths[place], f"{UNREADABLE_HEADER}: {headers[place]}"))
            readable[place] = False
        columns.append(headers)
    distinct: dict[Any, int] = {}
    numbers = [distinct.setdefault(shape, len(distinct)) for shape in itertools.compress(zip(*columns), readable)]
    return Survey(rows[readable], list(distinct), np.array(numbers, np.int64), skipped)
