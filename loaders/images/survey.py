"""Learns samples' shapes from their files' headers."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.header import read_header, read_size, record_size
from loaders.images.latent import measure_latent, read_latent_header
from loaders.images.orientation import BY_EXIF_VALUE, UPRIGHT, Orientation
from loaders.parallel.spread import with_progress_bar
from loaders.sources.account import UNREADABLE_HEADER, Reason, Skipped
from loaders.sources.table import SampleTable
from loaders.storage.headers import read_headers


class Survey(NamedTuple):
    rows: np.ndarray  # those whose headers could be read
    shapes: list[Any]  # the distinct ones
    numbers: np.ndarray  # which of them each row has
    skipped: list[Skipped]

    def each_shape(self) -> list[Any]:
        return list(map(self.shapes.__getitem__, self.numbers.tolist()))


def survey_images(
    table: SampleTable, rows: np.ndarray, workers: int, decoding: Decoding = Decoding(), name: str | None = None
) -> Survey:
    """Shapes are the upright (height, width) of the named entry, or else of the first."""
    name = name or next(iter(table.files))
    slot = table.aliases.get(name, name)
    if known := table.reader.headers(slot):
        # The list of shapes is shared with the shards' other entries.
        sizes, numbers, skipped = (
            [size if len(size) == 2 and min(size) else (1, 1) for size in known[0]],
            known[1][rows],
            [],
        )
    else:

        def of_record(row: int) -> Size:
            return record_size(
                functools.partial(table.reader.read_start, row, slot), functools.partial(table.read, row, name)
            )

        found = _survey(table, rows, {name: _Reader("image", read_size, of_record)}, workers)
        rows, sizes, numbers, skipped = found.rows, [size for (size,) in found.shapes], found.numbers, found.skipped
        for place in () if table.reader.turns is None else np.flatnonzero(table.reader.turns[rows]).tolist():
            if (turn := lost_orientation(table, rows.item(place))) and turn.transpose:
                sizes.append(sizes[numbers[place]][::-1])
                numbers[place] = len(sizes) - 1
    faults = {}
    for number, size in enumerate(sizes):
        try:
            Size(*size).check(decoding.max_pixels)
        except DamagedContent as damage:
            faults[number], sizes[number] = Reason(UNREADABLE_HEADER, damage), (1, 1)
    if not faults:
        return Survey(rows, sizes, numbers, skipped)
    bad = np.isin(numbers, list(faults))
    skipped += [Skipped(table.names[row], faults[each]) for row, each in zip(rows[bad].tolist(), numbers[bad].tolist())]
    return Survey(rows[~bad], sizes, numbers[~bad], skipped)


def lost_orientation(table: SampleTable, row: int) -> Orientation | None:
    """What the dataset's records say of an image that has no orientation of its own."""
    if table.turn(row) and (not table.reader.is_loose or read_header(table.first_path(row))[1] == UPRIGHT):
        return BY_EXIF_VALUE[table.turn(row)]
    return None


def survey_latents(table: SampleTable, rows: np.ndarray, workers: int, names: Sequence[str] = ()) -> Survey:
    """Shapes hold the header of each named entry, or else of all."""

    def reader(name: str) -> _Reader:
        of_file = functools.partial(read_latent_header, name=name)
        return _Reader(f"latent {name}", of_file, lambda row: measure_latent(table.read(row, name), name))

    return _survey(table, rows, {name: reader(name) for name in names or table.files}, workers)


class _Reader(NamedTuple):
    kind: str  # under which files' headers are remembered
    of_file: Callable[[str], Sequence[int]]
    of_record: Callable[[int], Sequence[int]]

    def tried(self, row: int) -> Any:
        try:
            return tuple(self.of_record(row))
        except DamagedContent as damage:
            return DamagedContent(str(damage))


def _survey(table: SampleTable, rows: np.ndarray, readers: dict[str, _Reader], workers: int) -> Survey:
    columns: list[Any] = []
    skipped, readable = [], np.ones(len(rows), bool)
    for name, reader in readers.items():
        paths = table.files[name].take(rows)
        if table.reader.is_loose:
            headers = read_headers(table.root, paths, reader.kind, reader.of_file, workers)
        elif known := table.reader.headers(name):
            headers = list(map(known[0].__getitem__, known[1][rows].tolist()))
        else:
            headers = list(with_progress_bar(reader.tried, rows.tolist(), workers, "reading headers", per_task=256))
        for place in [place for place, header in enumerate(headers) if isinstance(header, DamagedContent)]:
            skipped.append(Skipped(paths[place], Reason(UNREADABLE_HEADER, headers[place])))
            readable[place] = False
        columns.append(headers)
    distinct: dict[Any, int] = {}
    numbers = [distinct.setdefault(shape, len(distinct)) for shape in itertools.compress(zip(*columns), readable)]
    return Survey(rows[readable], list(distinct), np.array(numbers, np.int64), skipped)
