"""Fills batches from files: a caption, its tokens and the content of each slot, with substitutes for damage."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import logging
from time import perf_counter
from typing import Any, Iterator, Mapping, Sequence

from loaders.checks import non_defaults
from loaders.engine.batch import Batch, Entry, EntryName, text_entry
from loaders.engine.budget import DamageLedger, ErrorBudget
from loaders.engine.content import Content, WriteRow
from loaders.engine.producer import FillRows, Producer, caption_entries
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent, DatasetError, LoaderError, SampleError
from loaders.images.format import PixelFormat
from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import Purpose, mix, permutation, substitutes, uniform
from loaders.plan.steps import Slots
from loaders.sources.captions import CaptionReader, Captions
from loaders.sources.index import Catalog
from loaders.tokenizers.encoder import TextEncoder

log = logging.getLogger("loaders")

MAX_SUBSTITUTES = 200


@dataclasses.dataclass
class FileProducer(Producer):
    catalog: Catalog
    arrangement: Arrangement
    content: Content
    captions: Sequence[Captions]  # by source
    encoders: Mapping[str, TextEncoder] = dataclasses.field(default_factory=dict)
    details: bool = False  # attention masks, dropout flags, source numbers and size conditioning
    substitute_next: bool = False  # the following sample stands in for a damaged one, not a hashed choice
    budget: ErrorBudget = ErrorBudget()

    def __post_init__(self) -> None:
        self._ledger = DamageLedger(self.budget)
        self.damaged: dict[str, str] = {}
        self._caption_reader = CaptionReader()

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return self.content.formats

    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        return {
            **self.content.entries(self.arrangement.buckets[bucket].shape, self.details),
            **caption_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details),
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
        twin.content = self.content.for_transfer()
        return twin

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        return _BatchFiller(self, slots, batch)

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

    def candidates(self, sample: int, bucket: int, slot_seed: int) -> Iterator[int]:
        """The slot's own sample, then its substitutes: from other buckets only if all of its own fail."""
        yield sample
        yield from itertools.islice(
            (n for n in self._others(sample, bucket, slot_seed) if n != sample), MAX_SUBSTITUTES
        )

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


class _BatchFiller:
    """One batch's randomness, and the work on its rows. A substitute inherits its slot's draws."""

    def __init__(self, producer: FileProducer, slots: Slots, batch: Batch) -> None:
        self._producer, self._slots, self._batch = producer, slots, batch
        self._variant_draws = uniform(slots.seeds, Purpose.CAPTION)
        self._dropout_draws = uniform(slots.seeds, Purpose.DROPOUT)
        self._tag_keys = mix(slots.seeds, Purpose.TAGS)
        self._write: WriteRow = producer.content.writer(slots, producer.arrangement.buckets[slots.bucket].shape, batch)
        lengths = {name: encoder.length for name, encoder in producer.encoders.items()}
        self._arrays = {name: batch.tensors[name].numpy() for name in caption_entries(lengths, producer.details)}

    def __call__(self, rows: range) -> Stats:
        stats = Stats()
        samples = [self._fill_row(row, stats) for row in rows]
        # Apart from decoding, which flushes the CPU's caches: tokenizing in a run is several times faster.
        if self._producer.encoders:
            start = perf_counter()
            for row, sample in zip(rows, samples):
                stats.truncated += self._tokenize(row, sample)
            stats.tokenize += perf_counter() - start
        return stats

    def _fill_row(self, row: int, stats: Stats) -> int:
        """Writes the first candidate that is not damaged, and returns it."""
        producer, slots = self._producer, self._slots
        problems: list[str] = []
        for sample in producer.candidates(slots.samples.item(row), slots.bucket, slots.seeds.item(row)):
            try:
                self._write_sample(row, sample, stats)
            except DamagedContent as damage:
                problems.append(str(damage))
                source, index, place = producer.catalog.find(sample)
                label, problem = producer.catalog.label(source, index.keys[place]), problems[-1]
                self._batch.damage.setdefault(row, {})[label] = problem
                if label not in producer.damaged and producer.damaged.setdefault(label, problem) is problem:
                    log.warning("replacing a damaged sample: %s", problem)
            except LoaderError:
                raise
            except Exception as error:
                raise self._failure(sample, error) from error
            else:
                stats.replaced += bool(problems)
                return sample
        if len(problems) == 1:
            raise DatasetError(f"no other sample can stand in for a damaged one: {problems[0]}")
        raise DatasetError(f"{len(problems)} samples in a row are damaged, starting with {problems[0]}")

    def _write_sample(self, row: int, sample: int, stats: Stats) -> None:
        source, index, place = self._producer.catalog.find(sample)
        rules = self._producer.captions[source]
        if place in index.unusable:
            raise DamagedContent(f"{index.locate(index.unusable[place].path)}: {index.unusable[place].reason}")
        start = perf_counter()
        variants = self._producer.caption_variants(source, place)
        stats.read += perf_counter() - start
        self._write(row, index, place, stats)

        dropped = self._dropout_draws.item(row) < rules.dropout
        if not dropped:
            self._batch.captions[row] = rules.compose(
                variants, self._variant_draws.item(row), lambda size: permutation(self._tag_keys[[row]], size).tolist()
            )
        self._batch.keys[row] = index.keys[place]
        if self._producer.details:
            self._arrays["caption_dropped"][row], self._arrays["source_index"][row] = dropped, source
        stats.uncaptioned += not variants

    def _tokenize(self, row: int, sample: int) -> bool:
        """Says whether any tokenizer cut the caption."""
        source, index, place = self._producer.catalog.find(sample)
        caption, path, truncated = self._batch.captions[row], index.caption_path(place), False
        try:
            for name, encoder in self._producer.encoders.items():
                ids, cut = encoder.encode(caption, path, self._producer.captions[source].truncate)
                masks = self._arrays.get(text_entry("attention_mask", name))
                encoder.pad(ids, self._arrays[text_entry("tokens", name)][row], None if masks is None else masks[row])
                truncated |= cut
        except LoaderError:
            raise
        except Exception as error:
            raise self._failure(sample, error) from error
        return truncated

    def _failure(self, sample: int, error: Exception) -> SampleError:
        _, index, place = self._producer.catalog.find(sample)
        return SampleError(f"sample {index.key_path(place)}: {type(error).__name__}: {error}")
