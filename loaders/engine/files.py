"""The producer of batches from files."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import logging
from typing import Any, Iterator, Mapping, Sequence

from loaders.checks import non_defaults
from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.budget import DamageLedger, ErrorBudget
from loaders.engine.caching import Caching
from loaders.engine.catalog_producer import CatalogProducer
from loaders.engine.content import Content
from loaders.engine.embeddings import Embeddings
from loaders.engine.filler import BatchFiller
from loaders.engine.producer import FillRows, Producer, caption_entries
from loaders.engine.remembered import Remembered
from loaders.errors import DamagedContent
from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import substitutes
from loaders.plan.steps import Slots
from loaders.sources.captions import CaptionReader, Captions
from loaders.sources.index import Catalog
from loaders.tokenizers.encoder import TextEncoder

log = logging.getLogger("loaders")

MAX_SUBSTITUTES = 200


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
    caching: Caching | None = None
    embeddings: Embeddings | None = None
    remembered: Remembered | None = None

    def __post_init__(self) -> None:
        self._ledger = DamageLedger(self.budget)
        self.damaged: dict[str, str] = {}
        self._caption_reader = CaptionReader()

    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        return {
            **self.content.entries(self.arrangement.buckets[bucket].shape, self.details),
            **caption_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details),
            **(self.embeddings.entries() if self.embeddings else {}),
        }

    def fingerprint(self) -> dict[str, Any]:
        rules = [non_defaults(dataclasses.replace(each, truncate=True)) for each in self.captions]
        return {
            "dataset": self.catalog.fingerprint,
            **self.content.fingerprint(),
            "captions": rules[0] if len(set(rules)) == 1 else rules,
            "tokenizer": " ".join(each.fingerprint() for _, each in sorted(self.encoders.items())) or None,
            "text_len": [each.length for _, each in sorted(self.encoders.items())] or None,
        }

    def for_transfer(self) -> Producer:
        twin = copy.copy(self)
        vars(twin).pop("_entries", None)
        twin.content = self.content.for_transfer()
        return twin

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        return BatchFiller(self, slots, batch)

    def begin(self) -> None:
        if self.caching is not None:
            self.caching.begin(self)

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

    def caption_variants(self, source: int, row: int) -> list[str]:
        """Damage is raised with the file's name."""
        index = self.catalog.indexes[source]
        try:
            return self._caption_reader.variants(index, row, self.captions[source])
        except DamagedContent as damage:
            raise DamagedContent(f"{index.caption_path(row)}: {damage}") from damage

    def possible_captions(self, sample: int) -> list[str]:
        """Without dropout or shuffled tags. There are none if the caption is damaged."""
        source, _, row = self.catalog.find(sample)
        try:
            return self.captions[source].every_caption(self.caption_variants(source, row))
        except DamagedContent:
            return []

    def substitutes(self, sample: int, bucket: int, slot_seed: int) -> Iterator[int]:
        """From other buckets only if all of the sample's own fail."""
        return itertools.islice((n for n in self._others(sample, bucket, slot_seed) if n != sample), MAX_SUBSTITUTES)

    def _others(self, sample: int, bucket: int, slot_seed: int) -> Iterator[int]:
        buckets = self.arrangement.buckets
        samples = buckets[bucket].samples
        if self.substitute_next:
            following = int(samples.searchsorted(sample, "right"))
            yield from map(int, itertools.chain(samples[following:], samples[:following]))
            return
        yield from map(samples.item, substitutes(slot_seed, len(samples)))
        for other in self.content.stand_ins(buckets[bucket].shape, [each.shape for each in buckets]):
            if other != bucket:
                yield from map(buckets[other].samples.item, substitutes(slot_seed, len(buckets[other].samples)))
