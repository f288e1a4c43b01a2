"""The loader under check. No other part of `check` knows how a loader is put together."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.errors import SettingError, StorageError
from loaders.fields.array import Array
from loaders.fields.field import Entry
from loaders.fields.picture import Pictures, check_aligned
from loaders.fields.rows import HIDDEN
from loaders.fields.text import Text
from loaders.fields.unaligned import Unaligned
from loaders.fields.value import Value
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.failures import naming_sample
from loaders.sources.account import FILTERED, Reason, Skipped


class BucketFacts(NamedTuple):
    shape: list[int]  # (height, width), or the first latent's
    samples: np.ndarray
    steps: int


class Wordings(NamedTuple):
    lines: list[str]  # of a caption file that is not used whole
    texts: list[Any]  # Each is what a slot may get: a text, or a text for each tokenizer.


class Subject:
    """Samples are numbered through all sources. It is picklable, and safe on many threads."""

    def __init__(self, loader: Any, workers: int | None = None) -> None:
        feed, self._start = loader._cursor.feed, loader._cursor.position
        builder = feed.builder.plain()  # A check writes to no cache.
        fields = builder.fields
        if not any(isinstance(field, Text) for field in fields):
            raise SettingError("generated and synthetic data have no files, so there is nothing to check")
        ledger = DamageLedger(ErrorBudget(share=1))
        self._feed = dataclasses.replace(feed, builder=builder, ledger=ledger, workers=0, collate=None)
        self._text: Text = builder.field(Text)
        self._pictures = next((field for field in fields if isinstance(field, Pictures)), None)
        content = [field for field in fields if not isinstance(field, (Text, Value))]
        self._content = dataclasses.replace(builder, fields=content, substitute=None)

        self.catalog = builder.catalog
        self.workers = feed.workers if workers is None else workers
        self.skipped: Sequence[Skipped] = getattr(loader, "skipped", builder.skipped)
        self.tokenizers = self._text.encoders
        self.columns = {field.name: field for field in fields if isinstance(field, Value)}
        layers = list(self._pictures.layers) if self._pictures else []
        self.decoding = layers[0].decoding if layers else Decoding()
        self.aligned = [layer.name for layer in layers]
        self.is_of_latents = not layers and any(isinstance(field, Array) for field in fields)
        layers += [field.layer for field in fields if isinstance(field, Unaligned)]
        self.formats = {layer.name: layer.pixels for layer in layers}
        self.looks = {layer.name: layer.options for layer in layers}

        self.global_batch, self.epoch_samples = feed.plan.global_batch, builder.arrangement.size
        self.epoch_steps = len(feed.plan)
        self.buckets = [
            BucketFacts(list(builder.dimensions(bucket.shape)), bucket.samples, steps)
            for bucket, steps in zip(builder.arrangement.buckets, feed.plan.steps_per_bucket)
        ]
        self._bucket_of = np.full(self.catalog.starts[-1], -1, np.int32)
        for number, bucket in enumerate(self.buckets):
            self._bucket_of[bucket.samples] = number
        excluded = sorted(builder.excluded)
        self._bucket_of[excluded] = -1
        reason = Reason(FILTERED, "exclude")
        self.skipped = [*self.skipped, *(Skipped(self.label(sample), reason) for sample in excluded)]

    def rows_of(self, source: int) -> np.ndarray:
        """Those that take part in an epoch."""
        return np.flatnonzero(self._bucket_of[slice(*self.catalog.starts[source : source + 2])] >= 0)

    def label(self, sample: int) -> str:
        """Its first file, as reports name it."""
        source, table, row = self.catalog.find(sample)
        return str(self.catalog.label(source, table.names[row]))

    def entries(self) -> dict[str, list[Entry]]:
        """Each entry of a batch, with its form in every bucket."""
        found: dict[str, list[Entry]] = {}
        for bucket in range(len(self.buckets)):
            for name, entry in self._feed.builder.entries(bucket).items():
                if name[0] != HIDDEN:
                    found.setdefault(name if isinstance(name, str) else ".".join(name), []).append(entry)
        return found

    def check_pair(self, source: int, first: Size, other: Size) -> None:
        """Raises DamagedContent, as training would, if pictures of these sizes cannot share a crop."""
        assert self._pictures
        check_aligned(self._pictures.cropping.rules[source].crop, first, other)

    def load(self, sample: int) -> Mapping[str, Any]:
        """Its pictures and arrays as training would load them, but with DamagedContent instead of a substitute."""
        batch = self._content.one(sample, bucket=self._bucket_of.item(sample))
        for damage in batch.damage.values():
            raise damage
        return {name: cells[0] for name, cells in batch.as_dict().items()}

    def wordings(self, sample: int) -> Wordings:
        source, table, row = pick = self.catalog.find(sample)
        rules = self._text.rules[source].for_row(table, row)
        try:
            lines = self._text.variants(pick)
        except StorageError as error:
            error.path = table.caption_path(row)
            raise
        texts: list[Any] = [rules.compose(choice, 0) for choice in rules.choices(lines) if choice or rules.lines]
        if rules.function or table.chances:
            try:
                texts = self._text.possible_captions(self.catalog, sample)
            except Exception as error:
                raise naming_sample(table, row, error) from error
        return Wordings(lines if table.caption_files[row] and rules.lines != "all" else [], texts)

    def crops(self, sample: int) -> bool:
        """Whether a sample's picture is cropped to its bucket's shape, and not stretched to it."""
        return bool(self._pictures and not self._pictures.cropping.rules[self.catalog.find(sample)[0]].crop.stretch)

    def truncates(self, source: int) -> bool:
        return self._text.rules[source].truncate

    def planes(self, name: str, cell: Any) -> list[torch.Tensor]:
        """The pictures in one row of an entry, each as floats in 0..1."""
        pixels, pictures = self.formats[name], cell if isinstance(cell, list) else [cell]
        return [pixels.to_unit(each) for each in pictures if each is not None]

    def first_batches(self, count: int) -> Iterator[dict[str, Any]]:
        """On the host, whatever the loader's device."""
        return (batch.as_dict() for batch in self._feed.fill(itertools.islice(self._feed.slots(self._start), count)))
