"""Looks at every sample that a loader would use."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from typing import Iterable, NamedTuple

import numpy as np
from tqdm import tqdm

from loaders.errors import DamagedContent, StorageError
from loaders.fields.picture import Pictures
from loaders.fields.text import Text
from loaders.images.crop import Size
from loaders.images.header import ends_as_it_should
from loaders.images.survey import survey_images
from loaders.parallel.on_ray import spread_on_ray
from loaders.parallel.spread import with_progress_bar
from loaders.running.builder import Builder
from loaders.sources.index import Skipped
from loaders.sources.reasons import DAMAGED
from loaders.storage.files import status
from loaders.storage.streams import file_digest

_MOST_UNREADABLE = 10  # each takes a second of retries, and so many mean that the storage has gone
_FEWEST_ROWS_ON_RAY, _MOST_TASKS = 64, 1024


class Sample(NamedTuple):
    row: int
    size: Size | None  # None for latents
    file_bytes: int
    captions: list[tuple[int, str]]  # each variant's tokens, and its text if there are too many


class Inspector:
    """For a builder of one source and one tokenizer."""

    def __init__(self, builder: Builder, deep: bool, workers: int) -> None:
        self._text, self._deep, self._workers = builder.field(Text), deep, workers
        (self._index,), (self._rules,) = builder.catalog.indexes, self._text.rules
        (self._encoder,) = self._text.encoders.values()
        # This loads a sample's pictures as training would, but with no substitute.
        self._pictures = dataclasses.replace(builder, fields=builder.fields[:1], substitute=None)
        buckets = enumerate(builder.arrangement.buckets)
        self._buckets = {row: number for number, bucket in buckets for row in bucket.samples.tolist()}
        self._sizes: dict[int, Size] = {}
        self._unreadable = 0

    def inspect(self, ray: str | None) -> tuple[list[Sample], list[Skipped]]:
        """The sound samples, and the files that spoil the others."""
        rows, damaged = sorted(self._buckets), []
        if self._pictures.pixel_formats:
            survey = survey_images(self._index, np.array(rows), self._workers, self._pictures.field(Pictures).decoding)
            rows, damaged = survey.rows.tolist(), survey.skipped
            self._sizes = {row: Size(*size) for row, size in zip(rows, survey.each_shape())}
        label, per_task, delay = ("decoding", 4, 0) if self._deep else ("inspecting", 64, 1)
        if ray is None:
            results = list(with_progress_bar(self._inspect, rows, self._workers, label, per_task, delay))
        else:
            size = max(_FEWEST_ROWS_ON_RAY, len(rows) // _MOST_TASKS)
            tasks = [rows[start : start + size] for start in range(0, len(rows), size)]
            parts = spread_on_ray(Inspector._inspect_all, self, tasks, ray)
            results = list(itertools.chain.from_iterable(tqdm(parts, label, len(tasks), leave=False, disable=None)))
        damaged += [result for result in results if isinstance(result, Skipped)]
        return [result for result in results if isinstance(result, Sample)], damaged

    def duplicates(self, samples: Iterable[Sample]) -> list[list[str]]:
        """Groups of keys whose files hold the same bytes. Only files of equal length are read."""
        by_length, by_content = defaultdict(set), defaultdict(list)
        if not self._index.is_loose:
            for row, *_ in samples:
                by_content[self._index.fetcher.reader.places["checksum"][row, 0].tobytes()].append(
                    self._index.keys[row]
                )
            return [group for group in by_content.values() if len(group) > 1]
        for sample in samples:
            by_length[sample.file_bytes].add(self._index.keys[sample.row])
        keys = sorted(key for group in by_length.values() if len(group) > 1 for key in group)
        paths = list(map(self._index.locate, keys))
        for key, digest in zip(
            keys, list(with_progress_bar(file_digest, paths, self._workers, "comparing", per_task=8))
        ):
            by_content[digest].append(key)
        return [group for group in by_content.values() if len(group) > 1]

    def _inspect_all(self, rows: list[int]) -> list[Sample | Skipped]:
        return list(map(self._inspect, rows))

    def _inspect(self, row: int) -> Sample | Skipped:
        paths = list(self._index.paths(row).values())
        try:
            variants = self._text.variants((0, self._index, row))
            loose = self._index.is_loose
            if self._deep or (loose and self._sizes and not all(map(ends_as_it_should, paths))):
                for damage in self._pictures.one(row, bucket=self._buckets[row]).damage.values():
                    raise DamagedContent(damage)
            file_bytes = status(paths[0]).st_size if loose else 0
        except (DamagedContent, StorageError) as problem:
            self._unreadable += isinstance(problem, StorageError)
            if isinstance(problem, StorageError) and self._unreadable > _MOST_UNREADABLE:
                raise
            message = str(problem)
            path = max([*paths, self._index.caption_path(row)], key=lambda path: len(path) * (path in message))
            return Skipped(path, f"{DAMAGED}: {message.replace(f'{path}: ', '', 1)}")
        if self._rules.lines:
            variants = [self._rules.compose(variants, 0)]
        counts = (len(self._encoder.all_ids(text)) for text in variants)
        captions = [(count, text * (count > self._encoder.length)) for count, text in zip(counts, variants)]
        return Sample(row, self._sizes.get(row), file_bytes, captions)
