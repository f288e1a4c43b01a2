"""The producer of batches from files."""

from __future__ import annotations

import copy
import dataclasses
import logging
from typing import Any, Mapping, Sequence

from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.budget import DamageLedger, ErrorBudget
from loaders.engine.catalog_producer import CatalogProducer
from loaders.engine.content import Content
from loaders.engine.embeddings import Embeddings
from loaders.engine.filler import BatchFiller, Parts
from loaders.engine.producer import FillRows, Producer
from loaders.engine.remembered import Remembered
from loaders.engine.texts import Texts
from loaders.plan.arrangement import Arrangement
from loaders.plan.steps import Slots
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.tokenizers.encoder import TextEncoder

log = logging.getLogger("loaders")


@dataclasses.dataclass
class FileProducer(CatalogProducer):
    catalog: Catalog
    arrangement: Arrangement
    content: Content
    captions: Sequence[Captions]  # by source
    encoders: Mapping[str, TextEncoder] = dataclasses.field(default_factory=dict)
    details: bool = False  # attention masks, dropout flags, source numbers and size conditioning
    substitute_next: bool = False  # the following sample stands in for a damaged one, not a hashed choice
    budget: ErrorBudget = ErrorBudget()
    embeddings: Embeddings | None = None
    remembered: Remembered | None = None

    def __post_init__(self) -> None:
        self._ledger = DamageLedger(self.budget)
        self.damaged: dict[str, str] = {}
        self.texts = Texts(self.catalog, self.captions, self.encoders, self.details)

    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        return {
            **self.content.entries(self.arrangement.buckets[bucket].shape, self.details),
            **self.texts.entries(),
            **(self.embeddings.entries() if self.embeddings else {}),
        }

    def fingerprint(self) -> dict[str, Any]:
        return {"dataset": self.catalog.fingerprint, **self.content.fingerprint(), **self.texts.fingerprint()}

    def for_transfer(self) -> Producer:
        twin = copy.copy(self)
        vars(twin).pop("_entries", None)
        twin.content = self.content.for_transfer()
        return twin

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        parts = Parts(
            self.texts, self.content, self.arrangement, self.substitute_next, self.embeddings, self.remembered
        )
        return BatchFiller(parts, slots, batch)

    def complete(self, batch: Batch, bucket: int) -> None:
        for _, met in sorted(batch.damage.items()):
            for label, problem in met.items():
                if label not in self.damaged:
                    self.damaged[label] = problem
                    log.warning("replacing a damaged sample: %s", problem)
        self.content.complete(batch, self.arrangement.buckets[bucket].shape)
        if self.embeddings is not None:
            self.embeddings.complete(batch)

    def share_out(self) -> None:
        self.remembered = None

    def review(self, batch: Batch) -> Batch:
        problems = {label: problem for _, met in sorted(batch.damage.items()) for label, problem in met.items()}
        self._ledger.add(problems, batch.stats.replaced, batch.stats.samples)
        return batch
