"""Latents by their files, read once or every time."""

from __future__ import annotations

from typing import Iterable

import torch

from loaders.errors import DamagedContent
from loaders.images.latent import read_latent
from loaders.parallel.in_threads import map_in_threads


class LatentStore:
    """Reads latents from their files, or from memory once preloaded."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, str], torch.Tensor | DamagedContent] = {}

    def preload(self, files: Iterable[tuple[str, str]], workers: int) -> list[DamagedContent]:
        """Takes (path, name) pairs, and returns the damage that it met."""
        wanted = list(dict.fromkeys(files))
        self._loaded.update(zip(wanted, list(map_in_threads(self._read, wanted, workers, "preloading", per_task=8))))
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
