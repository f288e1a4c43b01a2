"""Fills one batch from files: each slot's caption, tokens and content, with substitutes for damage."""

from __future__ import annotations

from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from loaders.engine.batch import Batch, text_entry
from loaders.engine.content import Failures, Pick, note_failure
from loaders.engine.stats import Stats
from loaders.engine.turns import end_turn, take_turn
from loaders.errors import DamagedContent, DatasetError, LoaderError, SampleError
from loaders.plan.randomness import Purpose, mix, permutation, uniform
from loaders.plan.steps import Slots
from loaders.sources.index import Index

if TYPE_CHECKING:
    from loaders.engine.files import FileProducer


class _Text(NamedTuple):
    source: int
    dropped: bool
    missing: bool
    encoded: list[tuple[list[int], bool]]  # by tokenizer: the ids, and whether more were cut off


class BatchFiller:
    """A substitute inherits its slot's random draws."""

    def __init__(self, producer: FileProducer, slots: Slots, batch: Batch) -> None:
        self._producer, self._slots, self._batch = producer, slots, batch
        self._samples: list[int] = slots.samples.tolist()
        self._variant_draws = uniform(slots.seeds, Purpose.CAPTION)
        self._write = producer.content.writer(slots, producer.arrangement.buckets[slots.bucket].shape, batch)
        self._texts: dict[int, _Text] = {}

    def __call__(self, rows: range) -> Stats:
        stats = Stats()
        for row, failure in sorted(self._attempt(rows, stats).items()):
            self._replace(row, failure, stats)
        self._write_texts(rows, stats)
        return stats

    def _attempt(self, rows: range, stats: Stats) -> Failures:
        producer, picks = self._producer, []
        failures: Failures = {}
        if producer.content.takes_turns:
            take_turn()
        try:
            start = perf_counter()
            for row in rows:
                source, index, place = producer.catalog.find(self._samples[row])
                try:
                    self._choose_caption(row, source, index, place)
                    picks.append(Pick(row, index, place))
                except Exception as error:
                    if note_failure(failures, row, error):
                        break
            read = perf_counter()
            refused = self._tokenize(picks)
            stats.read += read - start
            stats.tokenize += perf_counter() - read if producer.encoders else 0
            # A damaged picture is replaced, so what is wrong with its caption no longer matters.
            return {**failures, **refused, **(self._write(picks, stats) if picks else {})}
        finally:
            end_turn()

    def _choose_caption(self, row: int, source: int, index: Index, place: int) -> None:
        if place in index.unusable:
            raise DamagedContent(f"{index.locate(index.unusable[place].path)}: {index.unusable[place].reason}")
        rules, variants = self._producer.captions[source], self._producer.caption_variants(source, place)
        dropped = bool(rules.dropout) and self._dropout_draws.item(row) < rules.dropout
        self._batch.captions[row] = (
            "" if dropped else rules.compose(variants, self._variant_draws.item(row), lambda n: self._order(row, n))
        )
        self._batch.keys[row] = index.keys[place]
        self._texts[row] = _Text(source, dropped, not variants, [])

    @cached_property
    def _dropout_draws(self) -> np.ndarray:
        return uniform(self._slots.seeds, Purpose.DROPOUT)

    def _order(self, row: int, tags: int) -> list[int]:
        order: list[int] = permutation(mix(self._slots.seeds[[row]], Purpose.TAGS), tags).tolist()
        return order

    def _tokenize(self, picks: list[Pick]) -> Failures:
        failures: Failures = {}
        for encoder in self._producer.encoders.values():
            for row, index, place in picks:
                text, caption = self._texts[row], self._batch.captions[row]
                try:
                    truncate = self._producer.captions[text.source].truncate
                    text.encoded.append(
                        encoder.encode(caption, "" if truncate else index.caption_path(place), truncate)
                    )
                except Exception as error:
                    failures.setdefault(row, error)
        return failures

    def _replace(self, row: int, failure: Exception | None, stats: Stats) -> None:
        """Writes the first substitute that is not damaged."""
        producer, slots = self._producer, self._slots
        candidates = producer.substitutes(self._samples[row], slots.bucket, slots.seeds.item(row))
        problems = []
        while failure is not None:
            source, index, place = producer.catalog.find(self._samples[row])
            if not isinstance(failure, DamagedContent):
                raise failure_of(index, place, failure)
            problems.append(str(failure))
            self._batch.damage.setdefault(row, {})[producer.catalog.label(source, index.keys[place])] = problems[-1]
            self._samples[row] = next(candidates, -1)
            if self._samples[row] < 0 and len(problems) == 1:
                raise DatasetError(f"no other sample can stand in for a damaged one: {problems[0]}")
            if self._samples[row] < 0:
                raise DatasetError(f"{len(problems)} samples in a row are damaged, starting with {problems[0]}")
            failure = self._attempt(range(row, row + 1), stats).get(row)
        stats.replaced += 1

    def _write_texts(self, rows: range, stats: Stats) -> None:
        producer, batch, part = self._producer, self._batch, slice(rows.start, rows.stop)
        sources, dropped, missing, encoded = zip(*[self._texts[row] for row in rows])
        truncated = [False] * len(rows)
        for (name, encoder), column in zip(producer.encoders.items(), zip(*encoded)):
            ids, cut = zip(*column)
            masks = batch.array(text_entry("attention_mask", name))[part] if producer.details else None
            encoder.pad(ids, batch.array(text_entry("tokens", name))[part], masks)
            truncated = list(map(max, truncated, cut))
        if producer.details:
            batch.array("caption_dropped")[part], batch.array("source_index")[part] = dropped, sources
        stats.truncated += sum(truncated)
        stats.uncaptioned += sum(missing)
        if producer.embeddings is not None:
            producer.embeddings.fill(batch, rows, stats)


def failure_of(index: Index, place: int, cause: Exception) -> Exception:
    """An error that names the sample."""
    if isinstance(cause, LoaderError):
        return cause
    error = SampleError(f"sample {index.key_path(place)}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
