"""What the producers that read a catalog's files have in common."""

from __future__ import annotations

from typing import Any, Generator, Iterable, Mapping

import numpy as np

from loaders.engine.cached import CachedContent
from loaders.engine.content import Content
from loaders.engine.producer import Producer
from loaders.engine.read_ahead import ReadAhead, fetched_sources
from loaders.images.format import PixelFormat
from loaders.plan.steps import Slots
from loaders.sources.catalog import Catalog


class CatalogProducer(Producer):
    catalog: Catalog
    content: Content

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return self.content.formats

    def describe(self, sample: int) -> str:
        _, index, row = self.catalog.find(sample)
        return index.key_path(row)

    def read_ahead(self, groups: Iterable[Slots], samples_ahead: int) -> Generator[Slots, None, None]:
        if not fetched_sources(self.catalog):
            return super().read_ahead(groups, samples_ahead)
        return ReadAhead(self.catalog, self._to_read, samples_ahead)(groups)

    def fetched(self, slots: Slots) -> Any:
        sources = fetched_sources(self.catalog)
        found = [self.catalog.find(sample) for sample in slots.samples.tolist()] if sources else []
        return {
            number: index.fetcher.export([row for source, _, row in found if source == number])
            for number, index in sources.items()
        }

    def take_fetched(self, fetched: Any) -> None:
        for number, index in fetched_sources(self.catalog).items():
            index.fetcher.handed = fetched[number]

    def _to_read(self, slots: Slots) -> np.ndarray:
        if not isinstance(self.content, CachedContent):
            return slots.samples
        return self.content.lacking(self.catalog, slots, self.arrangement.buckets[slots.bucket].shape)
