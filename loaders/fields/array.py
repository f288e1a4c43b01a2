"""The field of arrays that are stored ready to use, such as latents."""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from loaders.errors import DamagedContent
from loaders.fields.bucketing import Bucketing
from loaders.fields.field import Entry, Field
from loaders.fields.padding import Padding
from loaders.fields.rows import Name, Rows
from loaders.images.latent import as_latent, check_finite, read_latent
from loaders.images.survey import Survey, survey_latents
from loaders.memory import as_array
from loaders.parallel.spread import with_progress_bar
from loaders.sources.catalog import Catalog
from loaders.sources.table import SampleTable

ANY_LENGTH = -1  # in a header
_MOST_AXES_OF_A_SEQUENCE = 2  # Arrays with more are pictures' latents, which padding would spoil.


def of_any_length(header: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a sequence's header without its length, and any other as it is."""
    is_float, *shape = header
    return (is_float, ANY_LENGTH, *shape[1:]) if 0 < len(shape) <= _MOST_AXES_OF_A_SEQUENCE else header


class ArrayFiles:
    """Reads arrays, or takes them from memory once they are preloaded. `read` takes a place and an entry's name."""

    def __init__(self, read: Callable[[Any, str], torch.Tensor] = read_latent) -> None:
        self._read = read
        self._loaded: dict[tuple[Any, str], torch.Tensor] = {}
        self._damaged: dict[tuple[Any, str], DamagedContent] = {}

    def preload(self, files: Iterable[tuple[Any, str]], workers: int) -> list[DamagedContent]:
        """Reads these places' entries into memory. Returns the damage that it met, which `get` raises again."""

        def load(file: tuple[Any, str]) -> DamagedContent | None:
            try:
                self._loaded[file] = self.get(*file)
            except DamagedContent as damage:
                self._damaged[file] = DamagedContent(damage.cause, damage.path)  # without its traceback
            return self._damaged.get(file)

        found = with_progress_bar(load, list(dict.fromkeys(files)), workers, "preloading", per_task=8)
        return list(filter(None, found))

    def get(self, place: Any, name: str) -> torch.Tensor:
        """Returns an array, which is not the caller's to change."""
        if (place, name) in self._loaded:
            return self._loaded[place, name]
        if known := self._damaged.get((place, name)):
            raise DamagedContent(known.cause, known.path)
        try:
            return self._read(place, name)
        except DamagedContent as damage:
            raise DamagedContent(damage.cause, str(place)) from None


@dataclasses.dataclass
class ArrayBucketing(Bucketing):
    """A shape has each entry's header: whether it holds floats, and then its dimensions."""

    names: Sequence[str]

    def survey(self, table: SampleTable, rows: np.ndarray, workers: int) -> Survey:
        return survey_latents(table, rows, workers, self.names)

    def merged(self, shapes: list[Any]) -> list[Any]:
        """The lengths of sequences split no bucket, unless they are the first entry's."""
        groups = [(first, *map(of_any_length, others)) for first, *others in shapes]
        columns = []
        for headers, loose in zip(zip(*shapes), zip(*groups)):
            is_even = len(set(zip(groups, headers))) == len(set(groups))
            columns.append(headers if is_even else loose)
        return list(zip(*columns))

    def dimensions(self, shape: Any) -> Sequence[int]:
        return tuple(shape[0][1:])

    def describe(self, shape: Any) -> str:
        return " with ".join(f"{header[1:]}{'' if header[0] else ' of integers'}" for header in shape)


@dataclasses.dataclass
class Array(Field):
    """Floats arrive as `dtype`, and whole numbers as int64.

    `headers` maps a bucket's shape to each entry's header, with None for an entry that is ragged since its shapes
    differ within a bucket. Without `headers`, the buckets' shapes are the headers.
    Sequences of `ANY_LENGTH` are padded.
    """

    names: Sequence[str]
    dtype: torch.dtype
    headers: Mapping[Any, Sequence[Any]] | None
    arrays: ArrayFiles  # by sample number

    def __post_init__(self) -> None:
        self.files = self.names

    def _named_headers(self, shape: Any) -> Iterable[tuple[str, Any]]:
        return zip(self.names, shape if self.headers is None else self.headers[shape])

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries: dict[Name, Entry] = dict.fromkeys(self.names, Entry(ragged=self.dtype))
        for name, header in self._named_headers(shape):
            if header and ANY_LENGTH in header:
                entries[name] = Entry(ragged=self.dtype, padding=Padding.with_zeros(name))
            elif header:
                entries[name] = Entry(tuple(header[1:]), self.dtype if header[0] else torch.int64)
        return entries

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        for name, header in self._named_headers(rows.shape):
            for row in rows.pending():
                try:
                    rows.arrays[name][row] = self._converted(rows, row, name, header)
                except Exception as error:
                    rows.fail(row, error, name)
        rows.stats.read += perf_counter() - start

    def _converted(self, rows: Rows, row: int, name: str, header: tuple[int, ...] | None) -> np.ndarray:
        stored = self.arrays.get(rows.slots.samples.item(row), name)
        found = (stored.is_floating_point(), *stored.shape)
        if header and header not in (found, of_any_length(found)):
            raise DamagedContent(f"has changed since the start, to {stored.dtype} {tuple(stored.shape)}")
        dtype = self.dtype if stored.is_floating_point() else torch.int64
        converted = stored.detach().to(dtype, copy=not header)  # A ragged entry's rows are the caller's to change.
        if stored.is_floating_point() and converted.dtype != stored.dtype:
            check_finite(converted, f" as {converted.dtype}")
        return as_array(converted)


def read_sample(catalog: Catalog, sample: int, name: str) -> torch.Tensor:
    _, table, row = catalog.find(sample)
    if table.reader.is_loose:
        return read_latent(table.path(row, name), name)
    return as_latent(table.read(row, name), name)
