"""The producer that fills a cache ahead of training."""

from __future__ import annotations

from typing import Any

from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.cached import CachedContent
from loaders.engine.catalog_producer import CatalogProducer
from loaders.engine.content import Pick
from loaders.engine.files import FileProducer
from loaders.engine.filler import failure_of
from loaders.engine.producer import FillRows, Producer
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent
from loaders.plan.steps import Slots


class EntryProducer(CatalogProducer):
    """Each slot's own pictures, with no caption and no substitute."""

    def __init__(self, producer: FileProducer, content: CachedContent) -> None:
        self.catalog, self.arrangement, self.content = producer.catalog, producer.arrangement, content

    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        return self.content.entries(self.arrangement.buckets[bucket].shape, False)

    def fingerprint(self) -> dict[str, Any]:
        return self.content.fingerprint()

    def for_transfer(self) -> Producer:
        return self

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        write = self.content.writer(slots, self.arrangement.buckets[slots.bucket].shape, batch)

        def fill(rows: range) -> Stats:
            stats, found = Stats(), {row: self.catalog.find(slots.samples.item(row)) for row in rows}
            batch.keys[rows.start : rows.stop] = [index.keys[place] for _, index, place in found.values()]
            failures = write([Pick(row, index, place) for row, (_, index, place) in found.items()], stats)
            for row, failure in sorted(failures.items()):
                source, index, place = found[row]
                if not isinstance(failure, DamagedContent):
                    raise failure_of(index, place, failure)
                batch.damage[row] = {self.catalog.label(source, index.keys[place]): str(failure)}
            return stats

        return fill

    def complete(self, batch: Batch, bucket: int) -> None:
        self.content.complete(batch, self.arrangement.buckets[bucket].shape)
