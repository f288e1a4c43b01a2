"""The field of arrays that are stored ready to use, such as latents."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.errors import DamagedContent
from loaders.fields.field import Entry, Field, Name, Rows
from loaders.images.latent import check_finite, read_latent
from loaders.memory import as_array
from loaders.parallel.spread import with_progress_bar


class ArrayFiles:
    """Reads arrays from their files, or from memory once they are preloaded."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, str], torch.Tensor | DamagedContent] = {}

    def preload(self, files: Iterable[tuple[str, str]], workers: int) -> list[DamagedContent]:
        """Takes (path, name) pairs, and returns the damage that it met."""
        wanted = list(dict.fromkeys(files))
        self._loaded.update(zip(wanted, list(with_progress_bar(_read, wanted, workers, "preloading", per_task=8))))
        return [array for array in map(self._loaded.get, wanted) if isinstance(array, DamagedContent)]

    def get(self, path: str, name: str) -> torch.Tensor:
        """It is not the caller's to change."""
        array = self._loaded[path, name] if (path, name) in self._loaded else _read((path, name))
        if isinstance(array, DamagedContent):
            raise DamagedContent(str(array))
        return array


def _read(file: tuple[str, str]) -> torch.Tensor | DamagedContent:
    try:
        return read_latent(*file)
    except DamagedContent as damage:
        return DamagedContent(f"{file[0]}: {damage}")


class Array(Field):
    """A bucket's shape is each entry's header, as `read_latent_header` gives it. Floats arrive as `dtype`."""

    def __init__(self, names: Sequence[str], dtype: torch.dtype, files: ArrayFiles) -> None:
        self._names, self._dtype, self._files = names, dtype, files

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {
            name: Entry(tuple(sides), self._dtype if holds_floats else torch.int64)
            for name, (holds_floats, *sides) in zip(self._names, shape)
        }

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        for row in rows.sound():
            _, index, place = rows.picks[row]
            try:
                for name, header in zip(self._names, rows.shape):
                    rows.arrays[name][row] = self._converted(index.path(place, name), name, header)
            except Exception as error:
                rows.fail(row, error)
        rows.stats.read += perf_counter() - start

    def _converted(self, path: str, name: str, header: tuple[int, ...]) -> np.ndarray:
        stored = self._files.get(path, name)
        try:
            if (stored.is_floating_point(), *stored.shape) != header:
                raise DamagedContent(f"has changed since the start, to {stored.dtype} {tuple(stored.shape)}")
            converted = stored.detach().to(self._dtype if header[0] else torch.int64)
            if header[0] and converted.dtype != stored.dtype:
                check_finite(converted, f" as {converted.dtype}")
        except DamagedContent as damage:
            raise DamagedContent(f"{path}: {damage}") from damage
        return as_array(converted)
