"""Turns a sample's latent files into rows of a batch."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Sequence

import torch

from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.content import Content, Failures, Pick, WriteRows, note_failure
from loaders.engine.latent_store import LatentStore
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent
from loaders.images.latent import check_finite
from loaders.plan.steps import Slots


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

    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRows:
        def write(picks: Sequence[Pick], stats: Stats) -> Failures:
            failures: Failures = {}
            for row, index, place in picks:
                try:
                    for name, path in index.paths(place).items():
                        self._write(path, name, batch.tensors[name][row], stats)
                except Exception as error:
                    if note_failure(failures, row, error):
                        break
            return failures

        return write

    def _write(self, path: str, name: str, target: torch.Tensor, stats: Stats) -> None:
        start = perf_counter()
        latent = self.store.get(path, name)
        read = perf_counter()
        try:
            if (latent.shape, latent.is_floating_point()) != (target.shape, target.is_floating_point()):
                raise DamagedContent(f"has changed since the start, to {latent.dtype} {tuple(latent.shape)}")
            target.copy_(latent)
            if latent.dtype != target.dtype and target.dtype != torch.int64:
                check_finite(target, f" as {target.dtype}")
        except DamagedContent as damage:
            raise DamagedContent(f"{path}: {damage}") from damage
        stats.read += read - start
        stats.write += perf_counter() - read
