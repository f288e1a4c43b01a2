"""The field of arrays that are stored ready to use, such as latents."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from loaders.errors import DamagedContent
from loaders.fields.field import Arrays, Entry, Field, Name, Rows
from loaders.fields.stats import Stats
from loaders.images.latent import as_latent, check_finite, read_latent
from loaders.memory import as_array
from loaders.parallel.spread import with_progress_bar
from loaders.sources.table import SampleTable


class ArrayFiles:
    """Reads arrays from their files, or from memory once they are preloaded."""

    def __init__(self) -> None:
        self._loaded: dict[Any, torch.Tensor | DamagedContent] = {}

    def preload(
        self, files: Iterable[Any], workers: int, read: Callable[[Any], Any] | None = None
    ) -> list[DamagedContent]:
        """Takes (path, name) pairs, or whatever `read` takes. Returns the damage that it met."""
        wanted = list(dict.fromkeys(files))
        arrays = list(with_progress_bar(read or _read, wanted, workers, "preloading", per_task=8))
        self._loaded.update(zip(wanted, arrays))
        return [array for array in arrays if isinstance(array, DamagedContent)]

    def get(self, path: Any, name: str, read: Callable[[Any], Any] | None = None) -> torch.Tensor:
        """It is not the caller's to change."""
        array = self._loaded[path, name] if (path, name) in self._loaded else (read or _read)((path, name))
        if isinstance(array, DamagedContent):
            raise DamagedContent(array.cause, array.path)
        return array


def _read(file: tuple[str, str]) -> torch.Tensor | DamagedContent:
    try:
        return read_latent(*file)
    except DamagedContent as damage:
        return DamagedContent(damage.cause, file[0])


def read_stored(table: SampleTable, row: int, name: str) -> torch.Tensor | DamagedContent:
    if table.reader.is_loose:
        return _read((table.path(row, name), name))
    try:
        return as_latent(table.read(row, name), name)
    except DamagedContent as damage:
        return DamagedContent(damage.cause, table.path(row, name))


class Array(Field):
    """Floats arrive as `dtype`. A header is what `read_latent_header` gives.

    `headers` maps a bucket's shape to each entry's header, with None for an entry whose shapes differ within a bucket:
    that one arrives as a list. Without `headers`, the buckets' shapes are the headers.
    """

    def __init__(
        self, names: Sequence[str], dtype: torch.dtype, files: ArrayFiles, headers: Mapping[Any, Sequence[Any]] | None
    ) -> None:
        self._names, self._dtype, self._files, self._headers = names, dtype, files, headers

    def _named_headers(self, shape: Any) -> Iterable[tuple[str, Any]]:
        return zip(self._names, shape if self._headers is None else self._headers[shape])

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {
            name: Entry(tuple(header[1:]), self._dtype if header[0] else torch.int64) if header else Entry()
            for name, header in self._named_headers(shape)
        }

    def will_read(self, rows: Rows) -> Iterable[int]:
        return range(len(rows))

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        for row in rows.sound():
            try:
                for name, header in self._named_headers(rows.shape):
                    rows.arrays[name][row] = self._converted(rows, row, name, header)
            except Exception as error:
                rows.fail(row, error)
        rows.stats.read += perf_counter() - start

    def _converted(self, rows: Rows, row: int, name: str, header: tuple[int, ...] | None) -> np.ndarray:
        _, table, place = rows.picks[row]
        stored = self._files.get(rows.slots.samples.item(row), name, lambda _: read_stored(table, place, name))
        try:
            if header and (stored.is_floating_point(), *stored.shape) != header:
                raise DamagedContent(f"has changed since the start, to {stored.dtype} {tuple(stored.shape)}")
            converted = stored.detach().to(self._dtype if stored.is_floating_point() else torch.int64, copy=not header)
            if stored.is_floating_point() and converted.dtype != stored.dtype:
                check_finite(converted, f" as {converted.dtype}")
        except DamagedContent as damage:
            raise DamagedContent(damage.cause, table.path(place, name)) from damage
        return as_array(converted)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        """Rows travel from worker processes as arrays."""
        for cells in (arrays[name] for name, header in self._named_headers(shape) if not header):
            for row, cell in enumerate(cells):
                with torch.inference_mode(False):
                    if cell is not None:
                        cells[row] = torch.from_numpy(cell).view(torch.int64 if cell.dtype == np.int64 else self._dtype)
