"""The results of an encoder that sees pictures. An entry is found by its sample's files, and by any text it was given.

Workers fetch entries, or decode the pictures of missing ones for the caller's thread to encode.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.folder import Folder
from loaders.cache.given_pictures import GivenPictures
from loaders.cache.given_text import GivenText, NthCaption
from loaders.cache.kept import KeptField, Tally, load_all, spread_over, with_buckets
from loaders.cache.model import Inputs, Model
from loaders.cache.results import Probes, Results, Unencoded
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, Field, empty_entries
from loaders.fields.rows import MARKS, SIZE, Arrays, Name, Rows
from loaders.fields.stats import COUNTS, Stats
from loaders.parallel.spread import with_progress_bar
from loaders.parallel.threads import Pool
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.storage.privacy import Readers

_SAMPLES_VERIFIED = 4
_SAMPLES_TO_ESTIMATE = 64
_SAME_LATENT = 0.25  # of its size; a model magnifies the small differences between decoders


class ResultsByFiles(KeptField):
    """Has the results of a model that is given `pictures`, and perhaps `text`. `shapes` are the buckets'.

    Without text they are latents. Those decide whether a row counts as cached, and tell its first picture's size.
    """

    results: Results

    def __init__(
        self,
        pictures: GivenPictures,
        text: GivenText | None,
        folder: Folder,
        draws: FixedDraws,
        model: Model,
        shapes: Sequence[Any],
    ) -> None:
        self._pictures = pictures
        self._text = text
        self._draws = draws
        self._marks_rows = text is None
        self._tells_size = text is None and pictures.aligned is not None
        settings = pictures.settings()
        makers = {pictures.label(shape): functools.partial(self._probe, shape) for shape in shapes}
        probes = Probes(makers)
        if text:
            settings["text"] = text.settings()
            probes = Probes(makers, text.probe_name(), not text.is_empty, text.has_padding)
        self.results = Results(folder, model, settings, probes)

    def open(self, builder: Builder, readers: Readers) -> None:
        has_entries = self.results.open(readers)
        self.store = self.results.store
        self._finder = self._pictures.finder(self.store, self._variants)
        buckets = builder.arrangement.buckets if has_entries else ()
        for number in spread_over(np.arange(len(buckets)), _SAMPLES_VERIFIED).tolist():
            samples = spread_over(buckets[number].samples, max(1, _SAMPLES_VERIFIED // len(buckets)))
            self._verify(builder, Slots.of(samples, number))

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries = self.results.entries(self._pictures.label(shape))
        return {**entries, SIZE: Entry((2,), torch.int64)} if self._tells_size else entries

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        aligned = self._pictures.aligned
        return aligned.stand_ins(shape, shapes) if aligned and self._tells_size else ()

    def will_read(self, rows: Rows) -> Iterable[int]:
        """With text it may be any row, since the captions are not known so early."""
        return range(len(rows)) if self._text else self._finder.will_read(rows)

    def disk_bytes(self, builder: Builder) -> int:
        buckets = builder.arrangement.buckets
        once = sum(len(each.samples) * self.results.disk_bytes(self._pictures.label(each.shape)) for each in buckets)
        tried = spread_over(builder.arrangement.samples(), _SAMPLES_TO_ESTIMATE)
        captions = np.mean(self._count_captions(builder, tried)) if self._text else 1
        return int(once * captions * len(self._draws.seeds_of_every_crop(True)))

    def prepare(self, feed: Feed, tally: Tally) -> None:
        if self._text is None:
            self._load_all(feed, tally, [self])
            return
        marking = copy.copy(self)
        marking._marks_rows = True
        text = self._text.text
        buckets = feed.builder.arrangement.buckets
        counts = [self._count_captions(feed.builder, bucket.samples) for bucket in buckets]
        for number in range(max(itertools.chain.from_iterable(counts))):
            having = (
                dataclasses.replace(each, samples=each.samples[own > number]) for each, own in zip(buckets, counts)
            )
            part = dataclasses.replace(feed, builder=with_buckets(feed.builder, having))
            caption = NthCaption(text.rules, text.encoders, text.details, text.values, self._text, number)
            self._load_all(part, tally, [caption, *self._text.values, marking])

    def fill(self, rows: Rows) -> None:
        waiting = rows.arrays[self.results.waiting]
        waiting[:] = None  # A substitute must not inherit what its slot was waiting for.
        rows = self._own_view(rows)
        missing = self._finder.get_many(rows, self._gather)
        if self._text and missing:
            self.store.restrict_to_readers_of(rows.catalog.loose_files(rows.slots.samples[list(missing)], None))
        for row, cells in self._pictures.decode(rows.view(missing)).items() if missing else ():
            size = rows.arrays[SIZE][row].tolist() if self._tells_size else (0, 0)
            waiting[row] = Unencoded(rows.arrays["key"][row], missing[row], size, cells)

    def needs_finish(self, arrays: Arrays) -> bool:
        return self.results.is_waiting(arrays)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        waiting = arrays[self.results.waiting].tolist()

        def inputs(rows: list[int]) -> Inputs:
            return self._inputs(arrays, rows, [waiting[row].pictures for row in rows])

        left_out = self.results.complete(self._pictures.label(shape), arrays, inputs, stats)
        if self._marks_rows and not left_out:  # Rows that are alike share one new entry.
            keys = [each.keys[0] for each in waiting if each]
            stats.cached += len(keys) - len(set(keys))

    def _own_view(self, rows: Rows) -> Rows:
        """Returns the rows without what is for another field to say of them."""
        arrays = dict(rows.arrays)
        if not self._tells_size:
            arrays.pop(SIZE, None)
        if not self._marks_rows:
            arrays[MARKS] = np.zeros_like(arrays[MARKS])
        return rows.view(arrays=arrays)

    def _variants(self, rows: Rows) -> list[str]:
        variants = self._draws.flipped_variants(rows)
        if self._text is None:
            return variants
        return [f"{variant} {self._text.key(rows.arrays, row).hex()}" for row, variant in enumerate(variants)]

    def _gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        return self.results.gather(self._pictures.label(rows.shape), records, rows.arrays)

    def _count_captions(self, builder: Builder, samples: Any) -> np.ndarray:
        """Returns how many results each sample needs for one crop."""
        assert self._text
        captions_of = functools.partial(self._text.all_captions_of, builder.catalog)
        return np.array(list(map(len, with_progress_bar(captions_of, samples.tolist(), 1, "reading captions"))))

    def _load_all(self, feed: Feed, tally: Tally, fields: Sequence[Field]) -> None:
        batch_rows = [feed.batch_size * bucket.pack_rows for bucket in feed.builder.arrangement.buckets]
        load_all(feed, tally, [self._draws, *fields], batch_rows, self._draws.seeds_of_every_crop(True))

    def _verify(self, builder: Builder, slots: Slots) -> None:
        """Encodes those of these samples again that are stored."""
        shape = builder.arrangement.buckets[slots.bucket].shape
        entries = {**self.entries(shape), MARKS: Entry((len(COUNTS),), torch.bool)}
        if self._text:
            captions = (self._text.all_captions_of(builder.catalog, sample) for sample in slots.samples.tolist())
            pairs = [(sample, next(iter(own), "")) for sample, own in zip(slots.samples.tolist(), captions)]
            arrays = self._text.arrays_of(pairs, entries)
        else:
            _, arrays = empty_entries(entries, len(slots))
        rows = builder.rows(slots, arrays)

        def stored_pictures() -> dict[int, list[Any]]:
            self._draws.fill(rows)
            self._finder.get_many(rows, self._gather)
            return self._pictures.decode(rows.view(rows.marked("cached").nonzero()[0].tolist()))

        keys = builder.catalog.keys(slots.samples)
        for row, cells in Pool(0).submit(stored_pictures).result().items():
            inputs = self._inputs(arrays, [row], [cells])
            self.results.verify(self._pictures.label(shape), arrays, row, inputs, keys[row], _SAME_LATENT)

    def _inputs(self, arrays: Arrays, rows: list[int], pictures: Sequence[Sequence[Any]]) -> Inputs:
        text = self._text.inputs(arrays, rows) if self._text else {}
        return {**text, **self._pictures.inputs(pictures)}

    def _probe(self, shape: Any, with_company: bool = False) -> Inputs:
        text = self._text.probe(with_company) if self._text else {}
        return {**text, **self._pictures.probe(shape, 2 if with_company else 1)}
