"""The results of an encoder that sees no picture. An entry is found by its inputs, whichever sample they came from."""

from __future__ import annotations

import itertools
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np

from loaders.cache.folder import Folder
from loaders.cache.given_text import GivenText
from loaders.cache.kept import KeptField, Tally, share_of, spread_over
from loaders.cache.model import Inputs, Model
from loaders.cache.results import SAME_RESULT, Probes, Results, Unencoded
from loaders.fields.field import Entry
from loaders.fields.rows import Arrays, Name, Rows
from loaders.fields.stats import Stats
from loaders.fields.wording import Wording
from loaders.parallel.spread import with_progress_bar
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.sources.catalog import Catalog
from loaders.storage.privacy import Readers

_LABEL = "captions"
_SAMPLES_TO_ESTIMATE = 64
_SAMPLES_VERIFIED = 4


class ResultsByText(KeptField):
    """Has the results of a model that is given `text`, whose fields must come before it."""

    results: Results

    def __init__(self, text: GivenText, folder: Folder, model: Model) -> None:
        self._text = text
        probes = Probes({_LABEL: text.probe}, text.probe_name(), not text.is_empty, text.has_padding)
        self.results = Results(folder, model, text.settings(), probes)

    def open(self, builder: Builder, readers: Readers) -> None:
        has_entries = self.results.open(readers)
        self.store = self.results.store
        if has_entries:
            samples = spread_over(builder.arrangement.samples(), _SAMPLES_VERIFIED).tolist()
            pairs = [pair for sample in samples for pair in self._pairs_of(builder.catalog, sample)[:1]]
            self._verify(builder.catalog, [(samples[0], ""), *pairs])

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self.results.entries(_LABEL)

    def disk_bytes(self, builder: Builder) -> int:
        """Counts as if no two samples shared a caption."""
        samples = builder.arrangement.samples()
        tried = spread_over(samples, _SAMPLES_TO_ESTIMATE).tolist()
        captions = np.mean([len(self._pairs_of(builder.catalog, sample)) for sample in tried])
        return int(self.results.disk_bytes(_LABEL) * (1 + len(samples) * captions))

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.results.waiting][:] = None
        if missing := self._get_many(rows.arrays, rows.pending(), rows.stats):
            self.store.restrict_to_readers_of(rows.catalog.loose_files(rows.slots.samples[missing], None))

    def needs_finish(self, arrays: Arrays) -> bool:
        return self.results.is_waiting(arrays)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        waiting = [row for row, each in enumerate(arrays[self.results.waiting].tolist()) if each]
        self._complete(arrays, waiting, stats)  # An earlier batch may have made some of them since.

    def prepare(self, feed: Feed, tally: Tally) -> None:
        catalog = feed.builder.catalog
        samples = feed.builder.arrangement.samples()
        own: Any = samples[share_of(len(samples), feed.ranks)]
        self.store.restrict_to_readers_of(catalog.loose_files(own, None))
        every = with_progress_bar(lambda sample: self._pairs_of(catalog, sample), own.tolist(), 1, "reading captions")
        empty = [] if feed.ranks.rank or self._text.values else [(samples.item(0), "")]
        pairs = itertools.chain(empty, itertools.chain.from_iterable(every))
        has_room = True
        while part := self._distinct(itertools.islice(pairs, feed.batch_size)):
            stats = Stats()
            left_out = len(part)
            if has_room:
                left_out = self._complete(self._arrays_of(catalog, part), range(len(part)), stats)
            has_room = not left_out
            tally.made += stats.kept
            tally.reused += len(part) - stats.kept - left_out
            tally.left_out += left_out
            tally.progress.total += len(part)
            tally.progress.update(len(part))

    def _pairs_of(self, catalog: Catalog, sample: int) -> list[tuple[int, Wording]]:
        """Returns a sample with each of its captions. Without columns, all samples share the empty one's result."""
        captions_of = self._text.all_captions_of if self._text.values else self._text.captions_of
        return [(sample, caption) for caption in captions_of(catalog, sample)]

    def _distinct(self, pairs: Iterable[tuple[int, Wording]]) -> list[tuple[int, Wording]]:
        return list({repr(pair if self._text.values else pair[1]): pair for pair in pairs}.values())

    def _complete(self, arrays: Arrays, rows: Iterable[int], stats: Stats) -> int:
        """Gets or makes these rows' results. Returns how many could not be kept."""

        def inputs(rows: list[int]) -> Inputs:
            return self._text.inputs(arrays, rows)

        self._get_many(arrays, rows, stats)
        return self.results.complete(_LABEL, arrays, inputs, stats)

    def _get_many(self, arrays: Arrays, rows: Iterable[int], stats: Stats) -> list[int]:
        """Fills the rows that have an entry. Returns the others, which are noted as waiting for the encoder."""
        start = perf_counter()
        waiting = arrays[self.results.waiting]
        keys = {row: self._text.key(arrays, row) for row in rows}
        for is_second_try in (False, True):
            if not keys:
                break
            if is_second_try:  # Another process may have made them.
                self.store.records.refresh()
            records = self.store.records.find(list(map(keys.get, range(len(waiting)))))
            for row in self.results.gather(_LABEL, records, arrays):
                waiting[row] = None
                del keys[row]
        for row, key in keys.items():
            waiting[row] = Unencoded(_name(arrays, row), [key])
        stats.cache += perf_counter() - start
        return list(keys)

    def _verify(self, catalog: Catalog, pairs: Sequence[tuple[int, Wording]]) -> None:
        """Encodes those of these captions again that are stored."""
        arrays = self._arrays_of(catalog, pairs)
        missing = self._get_many(arrays, range(len(pairs)), Stats())
        for row in range(len(pairs)):
            if row not in missing:
                inputs = self._text.inputs(arrays, [row])
                self.results.verify(_LABEL, arrays, row, inputs, _name(arrays, row), SAME_RESULT)

    def _arrays_of(self, catalog: Catalog, pairs: Sequence[tuple[int, Wording]]) -> Arrays:
        arrays = self._text.arrays_of(pairs, {**self.entries(None), "key": Entry()})
        arrays["key"][:] = catalog.keys(np.array([sample for sample, _ in pairs]))
        return arrays


def _name(arrays: Arrays, row: int) -> str:
    return f"the caption {arrays['caption'][row][:60]!r} of {arrays['key'][row]}"
