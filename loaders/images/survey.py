"""Learns samples' shapes from their files' headers."""

from __future__ import annotations

import functools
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
    shapes: list[Any]
    skipped: list[Skipped]
    numbers: np.ndarray | None = None  # if given, `shapes` are the distinct ones, and these say which each row has

    def each_shape(self) -> list[Any]:
        return self.shapes if self.numbers is None else list(map(self.shapes.__getitem__, self.numbers.tolist()))


def survey_images(index: Index, rows: np.ndarray, workers: int, decoding: Decoding = Decoding()) -> Survey:
    """Shapes are the first image's upright (height, width)."""
    if not index.is_loose:
        return _survey_shards(index, rows, decoding)
    found = _survey(index, rows, {next(iter(index.files)): ("image", read_size)}, workers)
    kept, sizes, skipped = [], [], found.skipped
    for row, (size,) in zip(found.rows.tolist(), found.shapes):
        try:
            decoding.check_size(Size(*size))
        except DamagedContent as damage:
            skipped.append(Skipped(index.keys[row], f"{UNREADABLE_HEADER}: {damage}"))
        else:
            turn = lost_orientation(index, row)
            kept.append(row)
            sizes.append(turn.turn(Size(*size)) if turn else size)
    return Survey(np.array(kept, np.int64), sizes, skipped)


def _survey_shards(index: Any, rows: np.ndarray, decoding: Decoding) -> Survey:
    sizes, numbers = index.sizes()
    numbers, faults = numbers[rows], {}
    for number, size in enumerate(sizes):
        try:
            decoding.check_size(Size(*size))
        except DamagedContent as damage:
            faults[number], sizes[number] = f"{UNREADABLE_HEADER}: {damage}", (1, 1)
    if not faults:
        return Survey(rows, sizes, [], numbers)
    bad = np.isin(numbers, list(faults))
    skipped = [
        Skipped(index.keys[row], faults[number]) for row, number in zip(rows[bad].tolist(), numbers[bad].tolist())
    ]
    return Survey(rows[~bad], sizes, skipped, numbers[~bad])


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
    columns, skipped = [], []
    readable = np.ones(len(rows), bool)
    for name, (kind, read) in readers.items():
        paths = [index.files[name][row] for row in rows.tolist()]
        columns.append(read_headers(index.root, paths, kind, read, workers))
        for place, (path, header) in enumerate(zip(paths, columns[-1])):
            if isinstance(header, DamagedContent):
                readable[place] = False
                skipped.append(Skipped(path, f"{UNREADABLE_HEADER}: {header}"))
    shapes = [tuple(map(tuple, headers)) for headers, usable in zip(zip(*columns), readable) if usable]
    return Survey(rows[readable], shapes, skipped)
