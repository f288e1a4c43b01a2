"""Turns a sample's latent files into rows of a batch."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, Iterable, Mapping, Sequence

import torch
from tqdm import tqdm

from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.content import Content, WriteRow
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent
from loaders.images.latent import check_finite, read_latent
from loaders.plan.steps import Slots


class LatentStore:
    """Reads latents from their files, or from memory once preloaded."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, str], torch.Tensor | DamagedContent] = {}

    def preload(self, files: Iterable[tuple[str, str]], workers: int) -> list[DamagedContent]:
        """Takes (path, name) pairs, and returns the damage that it met."""
        wanted = list(dict.fromkeys(files))
        with ThreadPoolExecutor(max(1, workers)) as pool:
            latents: Any = pool.map(self._read, wanted)
            with contextlib.closing(latents):
                progress = tqdm(latents, "preloading", len(wanted), leave=False, disable=None, delay=1)
                self._loaded.update(zip(wanted, progress))
        return [latent for latent in map(self._loaded.get, wanted) if isinstance(latent, DamagedContent)]

    def get(self, path: str, name: str) -> torch.Tensor:
        """Not the caller's to change."""
        latent = self._loaded[path, name] if (path, name) in self._loaded else self._read((path, name))
        if isinstance(latent, DamagedContent):
            raise DamagedContent(str(latent))
        return latent

    @staticmethod
    def _read(file: tuple[str, str]) -> torch.Tensor | DamagedContent:
        try:
            return read_latent(*file)
        except DamagedContent as damage:
            return DamagedContent(f"{file[0]}: {damage}")


class Latents(Content):
    """A bucket's shape is each entry's header, as `read_latent_header` gives it."""

    def __init__(self, names: Sequence[str], dtype: torch.dtype) -> None:
        self.formats = {}
        self.store = LatentStore()
        self._names, self._dtype = names, dtype

    def entries(self, shape: Any, details: bool) -> dict[EntryName, Entry]:
        return {
            name: Entry(tuple(sides), self._dtype if holds_floats else torch.int64)
            for name, (holds_floats, *sides) in zip(self._names, shape)
        }

    def fingerprint(self) -> dict[str, Any]:
        return {}

    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRow:
        def write(row: int, paths: Mapping[str, str], stats: Stats) -> None:
            for name in self._names:
                start = perf_counter()
                latent, target = self.store.get(paths[name], name), batch.tensors[name][row]
                read = perf_counter()
                try:
                    if (latent.shape, latent.is_floating_point()) != (target.shape, target.is_floating_point()):
                        raise DamagedContent(f"has changed since the start, to {latent.dtype} {tuple(latent.shape)}")
                    target.copy_(latent)
                    if latent.dtype != target.dtype and target.dtype != torch.int64:
                        check_finite(target, f" as {target.dtype}")
                except DamagedContent as damage:
                    raise DamagedContent(f"{paths[name]}: {damage}") from damage
                stats.read += read - start
                stats.write += perf_counter() - read

        return write
