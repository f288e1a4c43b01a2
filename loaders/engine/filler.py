"""Fills one batch from files: each slot's caption, tokens and content, with substitutes for damage."""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

from loaders.engine.batch import Batch
from loaders.engine.cached import CachedRows
from loaders.engine.content import Content, Failures, Pick, note_failure
from loaders.engine.embeddings import Embeddings
from loaders.engine.remembered import Remembered
from loaders.engine.stats import Stats
from loaders.engine.substitutes import substitutes_for
from loaders.engine.texts import Text, Texts
from loaders.errors import DamagedContent, DatasetError, LoaderError, SampleError, StorageError
from loaders.parallel.turns import turn
from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import Purpose, mix, permutation, uniform
from loaders.plan.steps import Slots
from loaders.sources.index import Index


class Parts(NamedTuple):
    """What a producer lends to the filler of each batch."""

    texts: Texts
    content: Content
    arrangement: Arrangement
    substitute_next: bool
    embeddings: Embeddings | None
    remembered: Remembered | None


class BatchFiller:
    """A substitute inherits its slot's random draws."""

    def __init__(self, parts: Parts, slots: Slots, batch: Batch) -> None:
        self._parts, self._slots, self._batch = parts, slots, batch
        self._samples: list[int] = slots.samples.tolist()
        self._variant_draws = uniform(slots.seeds, Purpose.CAPTION)[:, 0].tolist()
        drops = any(rules.dropout for rules in parts.texts.rules)
        self._dropout_draws = uniform(slots.seeds, Purpose.DROPOUT)[:, 0].tolist() if drops else []
        self._write = parts.content.writer(slots, parts.arrangement.buckets[slots.bucket].shape, batch)
        self._texts = [Text("", 0, "", ([],) * len(parts.texts.encoders))] * len(slots)

    def __call__(self, rows: range) -> Stats:
        stats = Stats()
        if not self._recall(rows, stats):
            for row, failure in sorted(self._attempt(rows, stats).items()):
                self._replace(row, failure, stats)
        texts = self._texts[rows.start : rows.stop]
        stats.truncated += sum([text.truncated for text in texts])
        stats.uncaptioned += sum([text.missing for text in texts])
        if self._parts.embeddings is not None:
            self._parts.embeddings.fill(self._batch, rows, stats)
        return stats

    def _recall(self, rows: range, stats: Stats) -> bool:
        """Fills the rows if all of their samples are remembered."""
        parts, cached, part = self._parts, self._write, slice(rows.start, rows.stop)
        if parts.remembered is None or not isinstance(cached, CachedRows):
            return False
        with turn():
            start, samples = perf_counter(), self._samples[part]
            found = parts.remembered.recall(parts.texts, cached, self._slots.bucket, samples)
            if found is None:
                return False
            draws = self._variant_draws[part]
            self._texts[part] = [each.texts[int(draw * len(each.texts))] for each, draw in zip(found, draws)]
            if self._dropout_draws:
                self._drop_captions(rows)
            parts.texts.write(self._batch, rows, self._texts[part])
            whole = all(cached.serve(rows, [each.record for each in found]))
        if not whole:
            parts.remembered.forget(self._slots.bucket, samples)
        stats.cached += len(rows) * whole
        stats.cache += perf_counter() - start
        return whole

    def _drop_captions(self, rows: range) -> None:
        for row in rows:
            text, found = self._texts[row], self._parts.texts.catalog.find(self._samples[row])
            if self._drops(row, text.source):
                self._texts[row] = self._parts.texts.encode(*found, "", text.key, text.missing, dropped=True)

    def _attempt(self, rows: range, stats: Stats) -> Failures:
        parts, picks, captions = self._parts, [], []
        failures: Failures = {}
        with turn(parts.content.takes_turns):
            start = perf_counter()
            for row in rows:
                source, index, place = parts.texts.catalog.find(self._samples[row])
                try:
                    captions.append((source, index, place, *self._choose_caption(row, source, index, place)))
                    picks.append(Pick(row, index, place))
                except Exception as error:
                    if note_failure(failures, row, error):
                        break
            read = perf_counter()
            for pick, chosen in zip(picks, captions):
                try:
                    self._texts[pick.row] = parts.texts.encode(*chosen)
                except Exception as error:
                    failures[pick.row] = error
            parts.texts.write(self._batch, rows, self._texts[rows.start : rows.stop])
            stats.read += read - start
            stats.tokenize += perf_counter() - read if parts.texts.encoders else 0
            # A damaged picture is replaced, so what is wrong with its caption no longer matters.
            return {**failures, **(self._write(picks, stats) if picks else {})}

    def _choose_caption(self, row: int, source: int, index: Index, place: int) -> tuple[str, str, bool, bool]:
        """With the key, whether the sample has no caption, and whether it was dropped."""
        if place in index.unusable:
            raise DamagedContent(f"{index.locate(index.unusable[place].path)}: {index.unusable[place].reason}")
        rules, variants = self._parts.texts.rules[source], self._parts.texts.variants(source, place)
        dropped = self._drops(row, source)
        caption = "" if dropped else rules.compose(variants, self._variant_draws[row], lambda n: self._order(row, n))
        return caption, index.keys[place], not variants, dropped

    def _drops(self, row: int, source: int) -> bool:
        chance = self._parts.texts.rules[source].dropout
        return bool(chance and self._dropout_draws[row] < chance)

    def _order(self, row: int, tags: int) -> list[int]:
        order: list[int] = permutation(mix(self._slots.seeds[[row]], Purpose.TAGS), tags).tolist()
        return order

    def _replace(self, row: int, failure: Exception | None, stats: Stats) -> None:
        """Writes the first substitute that is not damaged."""
        parts, slots = self._parts, self._slots
        candidates = substitutes_for(slots, row, parts.arrangement, parts.content, parts.substitute_next)
        problems = []
        while failure is not None:
            source, index, place = parts.texts.catalog.find(self._samples[row])
            if not isinstance(failure, DamagedContent):
                raise failure_of(index, place, failure)
            problems.append(str(failure))
            self._batch.damage.setdefault(row, {})[parts.texts.catalog.label(source, index.keys[place])] = problems[-1]
            self._samples[row] = next(candidates, -1)
            if self._samples[row] < 0 and len(problems) == 1:
                raise DatasetError(f"no other sample can stand in for a damaged one: {problems[0]}")
            if self._samples[row] < 0:
                raise DatasetError(f"{len(problems)} samples in a row are damaged, starting with {problems[0]}")
            failure = self._attempt(range(row, row + 1), stats).get(row)
        stats.replaced += 1


def failure_of(index: Index, place: int, cause: Exception) -> Exception:
    """An error that names the sample."""
    if isinstance(cause, StorageError) or (isinstance(cause, LoaderError) and index.caption_path(place) in str(cause)):
        return cause
    error = SampleError(f"sample {index.key_path(place)}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
