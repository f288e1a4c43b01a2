"""The field of arrays that are stored ready to use, such as latents."""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch

from loaders.errors import DamagedContent
from loaders.fields.bucketing import Bucketing
from loaders.fields.field import Entry, Field
from loaders.fields.padding import Padding
from loaders.fields.rows import Name, Rows
from loaders.images.latent import as_latent, check_finite, read_latent
from loaders.images.survey import Survey, survey_arrays
from loaders.memory import as_array
from loaders.parallel.spread import with_progress_bar
from loaders.sources.catalog import Catalog
from loaders.sources.file_type import FileType
from loaders.sources.table import SampleTable

Header = Tuple[int, ...]  # whether an array holds floats, and then its dimensions
Headers = Mapping[Any, Optional[Header]]  # an entry's, by bucket's shape. It is None if the entry is a list.

ANY_LENGTH = -1  # in a header
_MOST_AXES_OF_A_SEQUENCE = 2


def of_any_length(header: Header) -> Header:
    """Returns a sequence's header without its length. Any other stays, since padding would spoil its array."""
    is_float, *dimensions = header
    if not 0 < len(dimensions) <= _MOST_AXES_OF_A_SEQUENCE:
        return header
    return is_float, ANY_LENGTH, *dimensions[1:]


def entry_for(name: str, header: Header | None, dtype: torch.dtype) -> Entry:
    """Returns the entry of arrays with this header: one tensor, a padded one, or a list."""
    if header is None:
        return Entry(ragged=dtype)
    if ANY_LENGTH in header:
        return Entry(ragged=dtype, padding=Padding.with_zeros(name))
    return Entry(tuple(header[1:]), dtype)


def fits(header: Header | None, array_header: Header) -> bool:
    """Whether an array can go into an entry with this header."""
    return header in (None, array_header, of_any_length(array_header))


class ArrayFiles:
    """Reads arrays, or takes them from memory once they are preloaded.

    `read` takes an array's location, such as a path or a sample's number, and its entry's name.
    """

    def __init__(self, read: Callable[[Any, str], torch.Tensor] = read_latent) -> None:
        self._read = read
        self._loaded: dict[tuple[Any, str], torch.Tensor] = {}
        self._damaged: dict[tuple[Any, str], DamagedContent] = {}

    def preload(self, files: Iterable[tuple[Any, str]], workers: int) -> list[DamagedContent]:
        """Reads these locations' entries into memory. Returns the damage that it met, which `get` raises again."""

        def load(file: tuple[Any, str]) -> DamagedContent | None:
            try:
                self._loaded[file] = self.get(*file)
            except DamagedContent as damage:
                self._damaged[file] = DamagedContent(damage.cause, damage.path)  # without its traceback
            return self._damaged.get(file)

        damage = with_progress_bar(load, list(dict.fromkeys(files)), workers, "preloading", per_task=8)
        return list(filter(None, damage))

    def get(self, location: Any, name: str) -> torch.Tensor:
        """Returns an array, which is not the caller's to change."""
        if (location, name) in self._loaded:
            return self._loaded[location, name]
        if known := self._damaged.get((location, name)):
            raise DamagedContent(known.cause, known.path)
        try:
            return self._read(location, name)
        except DamagedContent as damage:
            raise DamagedContent(damage.cause, str(location)) from None


@dataclasses.dataclass
class ArrayBucketing(Bucketing):
    """Sorts samples by their arrays' shapes. A bucket's shape has each entry's header."""

    names: Sequence[str]
    file_types: Mapping[str, FileType]  # of those that are not latents

    def survey(self, table: SampleTable, rows: np.ndarray, workers: int) -> Survey:
        return survey_arrays(table, rows, workers, self.names, self.file_types)

    def merged(self, shapes: list[Any]) -> list[Any]:
        """Returns the shapes without the lengths of sequences that would split a bucket, but for the first entry's."""
        groups = [(first, *map(of_any_length, others)) for first, *others in shapes]
        by_entry = []
        for exact, loose in zip(zip(*shapes), zip(*groups)):
            splits_no_group = len(set(zip(groups, exact))) == len(set(groups))
            by_entry.append(exact if splits_no_group else loose)
        return list(zip(*by_entry))

    def dimensions(self, shape: Any) -> Sequence[int]:
        return tuple(shape[0][1:])

    def describe(self, shape: Any) -> str:
        return " with ".join(f"{header[1:]}{'' if header[0] else ' of integers'}" for header in shape)


@dataclasses.dataclass
class Array(Field):
    """Delivers one entry of stored arrays. Floats arrive as `dtype`, and whole numbers as int64."""

    name: str
    dtype: torch.dtype
    headers: Headers
    arrays: ArrayFiles  # by sample

    def __post_init__(self) -> None:
        self.files = [self.name]

    def entries(self, shape: Any) -> dict[Name, Entry]:
        header = self.headers[shape]
        holds_whole_numbers = header is not None and not header[0]
        return {self.name: entry_for(self.name, header, torch.int64 if holds_whole_numbers else self.dtype)}

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        header = self.headers[rows.shape]
        for row in rows.pending():
            try:
                rows.arrays[self.name][row] = self._converted(rows.slots.samples.item(row), header)
            except Exception as error:
                rows.fail(row, error, self.name)
        rows.stats.read += perf_counter() - start

    def _converted(self, sample: int, header: Header | None) -> np.ndarray:
        """Returns a sample's array, of the type that the batch has."""
        stored = self.arrays.get(sample, self.name)
        is_float = stored.is_floating_point()
        if not fits(header, (is_float, *stored.shape)):
            raise DamagedContent(f"has changed since the start, to {stored.dtype} {tuple(stored.shape)}")
        # A list's tensors are the caller's to change, so they must not be the preloaded ones.
        converted = stored.detach().to(self.dtype if is_float else torch.int64, copy=header is None)
        if is_float and converted.dtype != stored.dtype:
            check_finite(converted, f" as {converted.dtype}")
        return as_array(converted)


def read_sample(catalog: Catalog, sample: int, name: str) -> torch.Tensor:
    """Returns a sample's array as it is stored."""
    _, table, row = catalog.find(sample)
    if table.reader.is_loose:
        return read_latent(table.path(row, name), name)
    return as_latent(table.read(row, name), name)
