"""The results of an encoder that sees pictures. An entry is found by its sample's files, and by any text it was given.

Workers fetch entries, or decode the pictures of missing ones for the caller's thread to encode.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.cached import size_of
from loaders.cache.field import Tally, load_all, spread_over, with_buckets
from loaders.cache.folder import Folder
from loaders.cache.model import Inputs, Model
from loaders.cache.picture_inputs import PictureInputs
from loaders.cache.results import SAMPLES_TO_ESTIMATE, SAMPLES_TO_VERIFY, Results, Unencoded
from loaders.cache.store import Store
from loaders.cache.text_inputs import NthCaption, TextInputs
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, Field
from loaders.fields.rows import MARKS, SIZE, Arrays, Name, Rows
from loaders.fields.stats import Stats
from loaders.parallel.spread import with_progress_bar
from loaders.parallel.threads import Pool
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.sources.catalog import Catalog

_SAME_LATENT = 0.25  # of its size; a model magnifies the small differences between decoders


class ResultsByFiles(Results):
    """Has the results of a model that is given `pictures`, and perhaps `text`. `shapes` are the buckets'.

    Without text they are latents. Those decide whether a row counts as cached, and tell its first picture's size.
    """

    def __init__(
        self,
        pictures: PictureInputs,
        text: TextInputs | None,
        folder: Folder,
        draws: FixedDraws,
        model: Model,
        shapes: Sequence[Any],
    ) -> None:
        self._pictures = pictures
        self._draws = draws
        self._marks_rows = text is None
        self._tells_size = text is None and pictures.aligned is not None
        settings = pictures.settings()
        if text:
            settings["text"] = text.settings()
        super().__init__(folder, model, settings, shapes, text)

    def use_store(self, store: Store) -> None:
        super().use_store(store)
        self._finder = self._pictures.finder(store, self._variants)

    def label(self, shape: Any) -> str:
        return self._pictures.label(shape)

    def made_up(self, shape: Any, count: int) -> Inputs:
        text = self.text.made_up(count) if self.text else {}
        return {**text, **self._pictures.made_up(shape, count)}

    def inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        text = self.text.inputs(arrays, rows) if self.text else {}
        return {**text, **self._pictures.inputs([arrays[self.waiting][row].pictures for row in rows])}

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries = super().entries(shape)
        if self._tells_size:
            entries[SIZE] = Entry((2,), torch.int64)
        return entries

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        aligned = self._pictures.aligned
        return aligned.stand_ins(shape, shapes) if aligned and self._tells_size else ()

    def will_read(self, rows: Rows) -> Iterable[int]:
        if self.text:  # The captions are not known so early, so it may be any row.
            return range(len(rows))
        return self._finder.will_read(rows)

    def fill(self, rows: Rows) -> None:
        waiting = rows.arrays[self.waiting]
        waiting[:] = None  # A substitute must not inherit what its slot was waiting for.
        rows = self._without_other_fields_entries(rows)
        missing = self._finder.get_many(rows, self._gather)
        if not missing:
            return
        if self.text:
            self.restrict_to_captions_of(rows.catalog, rows.slots.samples[list(missing)])
        for row, cells in self._pictures.decode(rows.view(missing)).items():
            waiting[row] = Unencoded(rows.arrays["key"][row], missing[row], size_of(rows, row), cells)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        left_out = self.complete(shape, arrays, stats)
        if self._marks_rows and not left_out:  # Of rows that share one new entry, all but one count as cached.
            keys = [unencoded.keys[0] for unencoded in self.waiting_rows(arrays).values()]
            stats.cached += len(keys) - len(set(keys))

    def _without_other_fields_entries(self, rows: Rows) -> Rows:
        """Returns a view of the rows that leaves their size and marks alone, where another field tells those."""
        arrays = dict(rows.arrays)
        if not self._tells_size:
            arrays.pop(SIZE, None)
        if not self._marks_rows:
            arrays[MARKS] = np.zeros_like(arrays[MARKS])
        return rows.view(arrays=arrays)

    def _variants(self, rows: Rows) -> list[str]:
        variants = self._draws.flipped_variants(rows)
        if self.text is None:
            return variants
        return [f"{variant} {self.text.key(rows.arrays, row).hex()}" for row, variant in enumerate(variants)]

    def _gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        return self.gather(rows.shape, records, rows.arrays)

    def verify_samples(self, builder: Builder) -> None:
        earlier_fields = self._earlier_fields(caption_index=0)
        builder = dataclasses.replace(builder, fields=[*earlier_fields, self])
        buckets = builder.arrangement.buckets
        per_bucket = max(1, SAMPLES_TO_VERIFY // len(buckets))
        for index in spread_over(np.arange(len(buckets)), SAMPLES_TO_VERIFY).tolist():
            slots = Slots.of(spread_over(buckets[index].samples, per_bucket), index)
            _, arrays = builder.empty(slots)
            rows = builder.rows(slots, arrays)
            keys = builder.catalog.keys(slots.samples)
            for row, cells in Pool(0).submit(self._decode_stored, rows, earlier_fields).result().items():
                arrays[self.waiting][row] = Unencoded(keys[row], (), pictures=cells)
                self.verify(rows.shape, arrays, row, keys[row], _SAME_LATENT)

    def _earlier_fields(self, caption_index: int) -> list[Field]:
        """Returns the fields that must fill rows before this one does, outside training."""
        if self.text is None:
            return [self._draws]
        return [self._draws, NthCaption(self.text, caption_index), *self.text.values]

    def _decode_stored(self, rows: Rows, earlier_fields: Sequence[Field]) -> dict[int, list[Any]]:
        """Fills the rows that have an entry, and returns their pictures."""
        for field in earlier_fields:
            field.fill(rows)
        self._finder.get_many(rows, self._gather)
        stored = np.flatnonzero(rows.marked("cached")).tolist()
        return self._pictures.decode(rows.view(stored))

    def disk_bytes(self, builder: Builder) -> int:
        total: Any = sum(len(bucket.samples) * self.entry_bytes(bucket.shape) for bucket in builder.arrangement.buckets)
        if self.text:
            tried = spread_over(builder.arrangement.samples(), SAMPLES_TO_ESTIMATE)
            total *= _count_captions(self.text, builder.catalog, tried).mean()
        return int(total * len(self._draws.seeds_of_every_crop_and_flip()))

    def prepare(self, feed: Feed, tally: Tally) -> None:
        """Makes all samples' results for their first captions, then for the second ones that there are, and so on."""
        if self.text is None:
            self._load_all(feed, tally, caption_index=0)
            return
        buckets = feed.builder.arrangement.buckets
        counts_by_bucket = [_count_captions(self.text, feed.builder.catalog, bucket.samples) for bucket in buckets]
        for index in range(np.concatenate(counts_by_bucket).max()):
            with_this_caption = (
                dataclasses.replace(bucket, samples=bucket.samples[counts > index])
                for bucket, counts in zip(buckets, counts_by_bucket)
            )
            part = dataclasses.replace(feed, builder=with_buckets(feed.builder, with_this_caption))
            self._load_all(part, tally, index)

    def _load_all(self, feed: Feed, tally: Tally, caption_index: int) -> None:
        """Makes the results of every crop and flip with one caption, in batches of the size that training has."""
        marking = copy.copy(self)
        marking._marks_rows = True  # No other field is there to count the rows that are stored already.
        fields = [*self._earlier_fields(caption_index), marking]
        seeds = self._draws.seeds_of_every_crop_and_flip()
        load_all(feed, tally, fields, lambda bucket: feed.batch_size * bucket.pack_rows, seeds)


def _count_captions(text: TextInputs, catalog: Catalog, samples: np.ndarray) -> np.ndarray:
    """Returns how many results each sample needs for one crop."""
    read = functools.partial(text.all_captions_of, catalog)
    return np.array(list(map(len, with_progress_bar(read, samples.tolist(), 1, "reading captions"))))
