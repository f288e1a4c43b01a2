"""The results of an encoder that sees no picture. An entry is found by its inputs, whichever sample they came from."""

from __future__ import annotations

import functools
import itertools
from time import perf_counter
from typing import Any, Iterable, Iterator, Sequence

import numpy as np

from loaders.cache.field import Tally, share_of, spread_over
from loaders.cache.folder import Folder
from loaders.cache.model import Inputs, Model
from loaders.cache.probe import SAME_RESULT
from loaders.cache.results import SAMPLES_TO_ESTIMATE, SAMPLES_TO_VERIFY, Results, Unencoded
from loaders.cache.text_inputs import Captioned, TextInputs
from loaders.fields.field import Entry
from loaders.fields.rows import Arrays, Rows
from loaders.fields.stats import Stats
from loaders.parallel.spread import with_progress_bar
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.sources.catalog import Catalog

_ANY_SHAPE = None  # Its inputs are the same in every bucket.


class ResultsByText(Results):
    """Has the results of a model that is given `text`, whose fields must come before it."""

    text: TextInputs

    def __init__(self, text: TextInputs, folder: Folder, model: Model) -> None:
        super().__init__(folder, model, text.settings(), [_ANY_SHAPE], text)

    def label(self, shape: Any) -> str:
        return "captions"

    def made_up(self, shape: Any, count: int) -> Inputs:
        return self.text.made_up(count)

    def inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        return self.text.inputs(arrays, rows)

    def verify_samples(self, builder: Builder) -> None:
        samples = spread_over(builder.arrangement.samples(), SAMPLES_TO_VERIFY).tolist()
        captioned = [Captioned(samples[0], "")]
        for sample in samples:
            captioned += self._captioned(builder.catalog, sample)[:1]
        arrays = self._arrays_of(builder.catalog, captioned)
        rows = range(len(captioned))
        missing = self._get_many(arrays, rows, Stats())
        for row in rows:
            if row not in missing:
                self.verify(_ANY_SHAPE, arrays, row, _name_of(arrays, row), SAME_RESULT)

    def disk_bytes(self, builder: Builder) -> int:
        """Returns the size if no two samples shared a caption, apart from the empty one."""
        samples = builder.arrangement.samples()
        tried = spread_over(samples, SAMPLES_TO_ESTIMATE).tolist()
        captions_per_sample = np.mean([len(self._captioned(builder.catalog, sample)) for sample in tried])
        return int(self.entry_bytes(_ANY_SHAPE) * (1 + len(samples) * captions_per_sample))

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.waiting][:] = None
        if missing := self._get_many(rows.arrays, rows.pending(), rows.stats):
            self.restrict_to_captions_of(rows.catalog, rows.slots.samples[missing])

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        self._get_many(arrays, self.waiting_rows(arrays), stats)  # An earlier batch may have made some of them since.
        self.complete(shape, arrays, stats)

    def prepare(self, feed: Feed, tally: Tally) -> None:
        captioned = self._share_of_captions(feed)
        has_room = True
        while batch := self._distinct(itertools.islice(captioned, feed.batch_size)):
            stats = Stats()
            left_out = len(batch)
            if has_room:
                arrays = self._arrays_of(feed.builder.catalog, batch)
                self._get_many(arrays, range(len(batch)), stats)
                left_out = self.complete(_ANY_SHAPE, arrays, stats)
                has_room = not left_out
            tally.made += stats.kept
            tally.reused += len(batch) - stats.kept - left_out
            tally.left_out += left_out
            tally.expect(len(batch))
            tally.progress.update(len(batch))

    def _share_of_captions(self, feed: Feed) -> Iterator[Captioned]:
        """Yields the captions of this rank's samples. The first rank also has the empty one, if samples share it."""
        catalog = feed.builder.catalog
        samples = feed.builder.arrangement.samples()
        share = samples[share_of(len(samples), feed.ranks)]
        self.restrict_to_captions_of(catalog, share)
        if feed.ranks.rank == 0 and not self.text.values:
            yield Captioned(samples.item(0), "")
        read = functools.partial(self._captioned, catalog)
        for captioned in with_progress_bar(read, share.tolist(), 1, "reading captions"):
            yield from captioned

    def _captioned(self, catalog: Catalog, sample: int) -> list[Captioned]:
        """Returns a sample with each of its captions. Without columns, all samples share the empty one's result."""
        captions_of = self.text.all_captions_of if self.text.values else self.text.captions_of
        return [Captioned(sample, caption) for caption in captions_of(catalog, sample)]

    def _distinct(self, rows: Iterable[Captioned]) -> list[Captioned]:
        """Returns the rows without repeats. Without columns, only their captions tell them apart."""
        return list({repr(row if self.text.values else row.caption): row for row in rows}.values())

    def _get_many(self, arrays: Arrays, rows: Iterable[int], stats: Stats) -> list[int]:
        """Fills the rows that have an entry. Returns the others, which are noted as waiting for the encoder."""
        start = perf_counter()
        missing = {row: self.text.key(arrays, row) for row in rows}
        if missing:
            self._take_stored(arrays, missing)
        if missing:  # Another process may have made them.
            self.store.refresh_index()
            self._take_stored(arrays, missing)
        for row, key in missing.items():
            arrays[self.waiting][row] = Unencoded(_name_of(arrays, row), [key])
        stats.cache += perf_counter() - start
        return list(missing)

    def _take_stored(self, arrays: Arrays, missing: dict[int, bytes]) -> None:
        """Fills the rows whose key has an entry, and removes them from `missing`."""
        waiting = arrays[self.waiting]
        records = self.store.find(list(map(missing.get, range(len(waiting)))))
        for row in self.gather(_ANY_SHAPE, records, arrays):
            waiting[row] = None
            del missing[row]

    def _arrays_of(self, catalog: Catalog, rows: Sequence[Captioned]) -> Arrays:
        """Returns a batch of these rows, with their results still to be filled in."""
        arrays = self.text.arrays_of(rows, {**self.entries(_ANY_SHAPE), "key": Entry()})
        arrays["key"][:] = catalog.keys(np.array([row.sample for row in rows]))
        return arrays


def _name_of(arrays: Arrays, row: int) -> str:
    """Returns how errors name a row."""
    return f"the caption {arrays['caption'][row][:60]!r} of {arrays['key'][row]}"
