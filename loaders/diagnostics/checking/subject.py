"""`Subject`: gathers what `check` needs from the inside of a loader."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
import torch

from loaders.diagnostics.description import feed_of
from loaders.errors import SettingError, StorageError
from loaders.fields.array import Array
from loaders.fields.field import Entry
from loaders.fields.layer import Layer
from loaders.fields.picture import Pictures
from loaders.fields.rows import HIDDEN
from loaders.fields.text import Text
from loaders.fields.unaligned import Unaligned
from loaders.fields.user_files import UserFiles
from loaders.fields.value import Value
from loaders.images.crop import Crop
from loaders.images.decoding import Decoding
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.failures import naming_sample
from loaders.sources.account import FILTERED, Reason, Skipped


class BucketFacts(NamedTuple):
    """One bucket of the loader's epoch."""

    shape: list[int]  # (height, width), or the first latent's
    samples: np.ndarray
    steps: int


class Subject:
    """What `check` needs to know of a loader. It is picklable, and safe on many threads.

    A sample is its index in the catalog, which runs through all sources. A field of a class that is not named here is
    treated as one that reads files: its entries are described, and it runs wherever a sample is loaded.
    """

    def __init__(self, loader: Any, workers: int | None) -> None:
        feed = feed_of(loader)
        if not feed.traits.has_files:
            raise SettingError("generated and synthetic data have no files, so there is nothing to check")
        builder = feed.builder.plain()  # A check writes to no cache.
        ledger = DamageLedger(ErrorBudget(share=1))
        self._feed = dataclasses.replace(feed, builder=builder, ledger=ledger, workers=0, collate=None)
        self._start = loader._cursor.position
        self.catalog = builder.catalog
        self.workers = feed.workers if workers is None else workers
        self.plan = feed.plan

        fields = builder.fields
        self.text = builder.field(Text)
        self.columns = {field.name: field for field in fields if isinstance(field, Value)}
        content_fields = [field for field in fields if not isinstance(field, (Text, Value))]
        self._content_builder = dataclasses.replace(builder, fields=content_fields, substitute=None)

        layers: list[Layer] = []
        self.crops: list[Crop] = []  # each source's, if there are aligned pictures
        self.decoding = Decoding()
        for field in fields:
            if isinstance(field, Pictures):
                layers += field.layers
                self.crops = [rule.crop for rule in field.cropping.rules]
                self.decoding = layers[0].decoding
        self.aligned = [layer.name for layer in layers]  # the entries that share their sample's crop
        self.is_of_latents = not layers and any(isinstance(field, (Array, UserFiles)) for field in fields)
        layers += [field.layer for field in fields if isinstance(field, Unaligned)]
        self.layers = {layer.name: layer for layer in layers}  # of every entry that holds pictures or masks

        self.buckets: list[BucketFacts] = []
        self._bucket_of = np.full(self.catalog.starts[-1], -1, np.int32)  # -1 for a sample that is in no epoch
        for bucket, steps in zip(builder.arrangement.buckets, self.plan.steps_per_bucket):
            self._bucket_of[bucket.samples] = len(self.buckets)
            self.buckets.append(BucketFacts(list(builder.dimensions(bucket.shape)), bucket.samples, steps))

        self.skipped: list[Skipped] = list(getattr(loader, "skipped", builder.skipped))
        for sample in sorted(builder.excluded):
            self._bucket_of[sample] = -1
            self.skipped.append(Skipped(self.label(sample), Reason(FILTERED, "exclude")))

    def rows_in_epoch(self, source: int) -> np.ndarray:
        """Returns the rows of a source's table that take part in an epoch."""
        start, stop = self.catalog.starts[source : source + 2]
        return np.flatnonzero(self._bucket_of[start:stop] >= 0)

    def split_off(self) -> list[int]:
        """Returns the samples that are in no epoch and yet not skipped: the other part of the loader's `Split`."""
        catalog = self.catalog
        skipped_paths = {file.path for file in self.skipped}
        samples = []
        for source, table in enumerate(catalog.tables):
            for row in np.setdiff1d(table.usable(), self.rows_in_epoch(source)).tolist():
                paths = (catalog.label(source, column[row]) for column in table.files.values() if column[row])
                if skipped_paths.isdisjoint(paths):
                    samples.append(catalog.starts[source] + row)
        return samples

    def label(self, sample: int) -> str:
        """Returns a sample's first file, as reports name it."""
        source, table, row = self.catalog.find(sample)
        return str(self.catalog.label(source, table.names[row]))

    def entries(self) -> dict[str, list[Entry]]:
        """Returns each entry of a batch, with its form in every bucket. An entry within an entry has a dotted name."""
        forms = defaultdict(list)
        for bucket in range(len(self.buckets)):
            for name, entry in self._feed.builder.entries(bucket).items():
                if isinstance(name, str):
                    forms[name].append(entry)
                elif name[0] != HIDDEN:
                    forms[".".join(name)].append(entry)
        return forms

    def load(self, sample: int) -> Mapping[str, Any]:
        """Returns a batch of one sample's pictures and arrays, as training would load them.

        It raises `DamagedContent` where training would take a substitute.
        """
        batch = self._content_builder.one(sample, bucket=self._bucket_of.item(sample))
        for damage in batch.damage.values():
            raise damage
        return batch.as_dict()

    def captions(self, sample: int) -> tuple[list[str], list[Any]]:
        """Returns the lines of a sample's caption file if that is not used whole, and the captions that it may get.

        Each caption is a text, or a dict with a text for each tokenizer.
        """
        source, table, row = pick = self.catalog.find(sample)
        rules = self.text.rules[source].for_row(table, row)
        try:
            lines = self.text.variants(pick)
        except StorageError as error:
            error.path = table.caption_path(row)
            raise
        captions: list[Any] = [rules.compose(choice, 0) for choice in rules.choices(lines) if choice or rules.lines]
        if rules.function or table.chances:
            try:
                captions = self.text.possible_captions(self.catalog, sample)
            except Exception as error:
                raise naming_sample(table, row, error) from error
        if rules.lines == "all" or not table.caption_files[row]:
            lines = []
        return lines, captions

    def pictures(self, batch: Mapping[str, Any], name: str, row: int) -> list[torch.Tensor]:
        """Returns the pictures in one row of an entry, each as floats in 0..1."""
        cell = batch[name][row]
        pictures = cell if isinstance(cell, list) else [cell]
        return [self.layers[name].pixels.to_unit(picture) for picture in pictures if picture is not None]

    def first_batches(self, count: int) -> Iterator[dict[str, Any]]:
        """Returns the batches that the loader would give next, but on the host, whatever its device."""
        steps = itertools.islice(self._feed.slots(self._start), count)
        return (batch.as_dict() for batch in self._feed.fill(steps))
