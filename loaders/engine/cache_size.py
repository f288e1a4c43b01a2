"""Says how large a cache will be."""

from __future__ import annotations

import logging
from typing import Iterator

import numpy as np

from loaders.cache.folder import Folder, format_bytes
from loaders.cache.shelf import Shelf
from loaders.engine.cached import CachedContent
from loaders.engine.files import FileProducer
from loaders.engine.survey import survey_images
from loaders.images.crop import Size

log = logging.getLogger("loaders.cache")
_SAMPLES_TO_ESTIMATE = 64


class SizeNotice:
    """Given once, before anything is written."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.is_given = folder, False

    def give(self, producer: FileProducer, shelves: list[Shelf]) -> None:
        needed, held = _picture_bytes(producer) + _embedding_bytes(producer), sum(each.records.end for each in shelves)
        budget, used = self.folder.budget, self.folder.used()
        room = held + max(0, min(budget - used, self.folder.free()))
        message = (
            f"the cache in {self.folder.path} needs about {format_bytes(needed)} for this dataset, and holds "
            f"{format_bytes(held)} under these settings; the folder's budget is {format_bytes(budget)}"
        )
        if room < needed:
            message += f". There is room for about {100 * room // needed}%; the rest is prepared each time"
        # Shown by default only when much is about to be written.
        log.log(logging.WARNING if room < needed or 2 * held < needed else logging.INFO, "%s", message)
        self.is_given = True


def _picture_bytes(producer: FileProducer) -> int:
    content, total = producer.content, 0.0
    if not isinstance(content, CachedContent):
        return 0
    buckets = producer.arrangement.buckets
    for bucket in buckets:
        pictures = list(_sizes(producer, bucket.samples, len(buckets))) if content.needs_sizes else []
        sizes = [content.disk_bytes(picture, Size(*bucket.shape)) for picture in pictures or [None]]
        total += len(bucket.samples) * sum(sizes) / len(sizes)
    return int(total)


def _sizes(producer: FileProducer, samples: np.ndarray, buckets: int) -> Iterator[Size | None]:
    found = list(map(producer.catalog.find, _some(samples, max(4, _SAMPLES_TO_ESTIMATE // buckets))))
    for number, index in enumerate(producer.catalog.indexes):
        rows = np.array([row for source, _, row in found if source == number], np.int64)
        yield from (Size(*shape) for shape in survey_images(index, rows, 0).each_shape())


def _embedding_bytes(producer: FileProducer) -> int:
    """As if no two samples shared a caption."""
    if producer.embeddings is None:
        return 0
    samples = producer.arrangement.samples()
    counts = [len(producer.texts.possible_captions(sample)) for sample in _some(samples, _SAMPLES_TO_ESTIMATE)]
    return int(producer.embeddings.disk_bytes() * (1 + len(samples) * sum(counts) / len(counts)))


def _some(samples: np.ndarray, count: int) -> list[int]:
    chosen: list[int] = samples[np.linspace(0, len(samples) - 1, min(count, len(samples))).astype(int)].tolist()
    return chosen
