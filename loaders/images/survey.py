"""Learns samples' shapes from their files' headers."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.header import read_header, read_size, record_size
from loaders.images.latent import measure_latent, read_latent_header
from loaders.images.orientation import BY_EXIF_VALUE, UPRIGHT, Orientation
from loaders.images.user_files import measure_content, measure_loose_file
from loaders.parallel.spread import with_progress_bar
from loaders.sources.account import UNREADABLE_HEADER, Reason, Skipped
from loaders.sources.file_type import FileType
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.storage.headers import read_headers

_UNUSED_SIZE = (1, 1)  # It keeps the index of a shape that is no valid size, and that no row of the survey has.


class Survey(NamedTuple):
    """The shapes of some rows of a table."""

    rows: np.ndarray  # those whose headers could be read
    shapes: list[Any]  # the distinct ones
    shape_indices: np.ndarray  # each row's index in `shapes`
    skipped: list[Skipped]  # the files whose headers could not be read

    def each_shape(self) -> list[Any]:
        """Returns the shape of each of `rows`."""
        return list(map(self.shapes.__getitem__, self.shape_indices.tolist()))


class Measure(NamedTuple):
    """How to read a header, which is a few whole numbers, from each file in a slot.

    Its functions raise DamagedContent for a file that has none.
    """

    slot: str
    kind: str  # the name under which loose files' headers are remembered on disk
    of_file: Callable[[str], Sequence[int]]  # It gets the path of a loose file.
    of_row: Callable[[int], Sequence[int]]  # It gets the row of a record. Shards have their headers in their index.


def survey(table: SampleTable, rows: np.ndarray, workers: int, *measures: Measure) -> Survey:
    """Returns these rows' shapes. A shape is a tuple with a header for each of the measures.

    A row is skipped if any of its headers cannot be read.
    """
    columns = []
    skipped = []
    is_readable = np.ones(len(rows), bool)
    for measure in measures:
        paths = table.files[measure.slot].take(rows)
        headers = _headers(table, rows, paths, workers, measure)
        for index, header in enumerate(headers):
            if isinstance(header, DamagedContent):
                skipped.append(Skipped(paths[index], Reason(UNREADABLE_HEADER, header)))
                is_readable[index] = False
        columns.append(headers)
    row_shapes = itertools.compress(zip(*columns), is_readable)
    index_of_shape: dict[Any, int] = {}
    shape_indices = [index_of_shape.setdefault(shape, len(index_of_shape)) for shape in row_shapes]
    return Survey(rows[is_readable], list(index_of_shape), np.array(shape_indices, np.int64), skipped)


def survey_arrays(
    table: SampleTable, rows: np.ndarray, workers: int, names: Sequence[str], file_types: Mapping[str, FileType]
) -> Survey:
    """Returns shapes that hold a header for each named entry. Those that have no type are latents."""

    def measure(name: str) -> Measure:
        def of_row(row: int) -> Sequence[int]:
            return measure_array(file_types, table.read(row, name), name, table.path(row, name))

        if file_type := file_types.get(name):
            of_file = functools.partial(measure_loose_file, file_type)
            return Measure(name, f"{name} of type {file_type.identity}", of_file, of_row)
        return Measure(name, f"latent {name}", functools.partial(read_latent_header, name=name), of_row)

    return survey(table, rows, workers, *map(measure, names))


def measure_array(file_types: Mapping[str, FileType], content: Any, name: str, label: str) -> list[int]:
    """Returns the header of an entry's array in a shard or a record. `label` names its file."""
    if name in file_types:
        return measure_content(file_types[name], content, label)
    return measure_latent(content, name)


def survey_images(
    table: SampleTable, rows: np.ndarray, workers: int, decoding: Decoding = Decoding(), name: str | None = None
) -> Survey:
    """Returns shapes that are the upright (height, width) of the named entry, or else of the first."""
    name = name or next(iter(table.files))
    slot = table.aliases.get(name, name)

    def size_in_row(row: int) -> Size:
        get_start = functools.partial(table.reader.read_start, row, slot)
        return record_size(get_start, lambda: table.read(row, name))

    if indexed := table.reader.headers(slot):
        shapes, shape_indices = indexed  # The list of shapes is shared with the shards' other entries.
        sizes = [shape if _is_size(shape) else _UNUSED_SIZE for shape in shapes]
        result = Survey(rows, sizes, shape_indices[rows], [])
    else:
        result = survey(table, rows, workers, Measure(name, "image", read_size, size_in_row))
        result = result._replace(shapes=[size for (size,) in result.shapes])
        _apply_lost_orientations(table, result)
    return _within_limit(table.files[name], result, decoding.max_pixels)


def lost_orientation(table: SampleTable, row: int) -> Orientation | None:
    """Returns the orientation that the dataset's records give to an image, unless it has one of its own."""
    exif_value = table.exif_value(row)
    if not exif_value:
        return None
    if table.reader.is_loose:
        _, stored_orientation = read_header(table.first_path(row))
        if stored_orientation != UPRIGHT:
            return None
    return BY_EXIF_VALUE[exif_value]


def _headers(
    table: SampleTable, rows: np.ndarray, paths: list[str], workers: int, measure: Measure
) -> list[tuple[int, ...] | DamagedContent]:
    """Returns each row's header, or the damage that keeps it from being read."""
    if table.reader.is_loose:
        return read_headers(table.root, paths, measure.kind, measure.of_file, workers)
    if indexed := table.reader.headers(measure.slot):
        distinct_headers, shape_indices = indexed
        return list(map(distinct_headers.__getitem__, shape_indices[rows].tolist()))

    def header_or_damage(row: int) -> tuple[int, ...] | DamagedContent:
        try:
            return tuple(measure.of_row(row))
        except DamagedContent as damage:
            return DamagedContent(str(damage))  # A copy has no traceback, which would keep the file's bytes alive.

    return list(with_progress_bar(header_or_damage, rows.tolist(), workers, "reading headers", per_task=256))


def _is_size(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and min(shape) != 0


def _apply_lost_orientations(table: SampleTable, sizes: Survey) -> None:
    """Swaps the height and width, in place, of the rows whose lost orientation calls for that."""
    if table.reader.exif_values is None:
        return
    for index in np.flatnonzero(table.reader.exif_values[sizes.rows]).tolist():
        orientation = lost_orientation(table, sizes.rows.item(index))
        if orientation and orientation.transpose:
            height, width = sizes.shapes[sizes.shape_indices[index]]
            sizes.shape_indices[index] = len(sizes.shapes)
            sizes.shapes.append((width, height))


def _within_limit(files: Strings, sizes: Survey, max_pixels: int) -> Survey:
    """Returns a survey in which the pictures that claim too many pixels, or none, are skipped."""
    rows, shapes, shape_indices, skipped = sizes
    reasons = {}  # by the index of the shape
    for index, shape in enumerate(shapes):
        try:
            Size(*shape).check(max_pixels)
        except DamagedContent as damage:
            reasons[index] = Reason(UNREADABLE_HEADER, damage)
            shapes[index] = _UNUSED_SIZE
    if not reasons:
        return sizes
    is_refused = np.isin(shape_indices, list(reasons))
    for row, index in zip(rows[is_refused].tolist(), shape_indices[is_refused].tolist()):
        skipped.append(Skipped(files[row], reasons[index]))
    return Survey(rows[~is_refused], shapes, shape_indices[~is_refused], skipped)
