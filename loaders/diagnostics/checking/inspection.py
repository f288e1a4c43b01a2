"""Looks at every sample that a loader would use."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
from tqdm import tqdm

from loaders.cache.field import spread_over
from loaders.diagnostics.checking.subject import Subject
from loaders.errors import DamagedContent, StorageError
from loaders.fields.details import presence
from loaders.fields.picture import check_aligned
from loaders.fields.wording import text_for
from loaders.images.crop import Size
from loaders.images.header import ends_as_it_should
from loaders.images.survey import survey_images
from loaders.parallel.on_ray import spread_on_ray
from loaders.parallel.spread import with_progress_bar
from loaders.sources.account import DAMAGED, Reason, Skipped
from loaders.sources.prose import looks_cut_up
from loaders.sources.table import SampleTable

_MOST_UNREADABLE = 10  # Each takes a second of retries, and so many mean that the storage has gone.
_FEWEST_ROWS_ON_RAY = 64  # in one task
_MOST_TASKS = 1024
_MASKS_DECODED = 1000  # of each source, unless the check is deep


class CaptionLength(NamedTuple):
    """One caption, as one tokenizer counts it."""

    tokenizer: str
    tokens: int
    text: str  # It is "" unless there are too many tokens.


class SampleFacts(NamedTuple):
    """What was seen of a sample that is not damaged."""

    sample: int
    size: Size | None  # of its first picture, or None for latents
    lengths: list[CaptionLength]  # of each caption that it may get
    fragment: str | None  # its caption file's first line, if the lines look like parts of one text
    masks: Mapping[str, float | None]  # If it was decoded: each mask's mean in 0..1, or None where it has none.


class Inspection(NamedTuple):
    """What was seen of all the samples."""

    inspected: list[SampleFacts]  # of the samples that are not damaged
    damaged: list[Skipped]  # the files that spoil the other samples
    unusable_pairs: set[str]  # the paths of those files that cannot share their sample's crop


class Inspector:
    """Reads every header and caption. It decodes all pictures if `deep`, and otherwise the suspect ones."""

    def __init__(self, subject: Subject, deep: bool) -> None:
        self._subject = subject
        self._deep = deep
        self._masks = [name for name, layer in subject.layers.items() if layer.is_mask]
        self._sizes: dict[int, Size] = {}  # of each sample's first picture
        self._decoded_for_masks: set[int] = set()
        self._unreadable = 0

    def inspect(self, ray: str | None) -> Inspection:
        """Reads the headers, and then inspects each sample on threads, or on the Ray cluster at this address."""
        inspection = Inspection([], [], set())
        samples = []
        for source in range(len(self._subject.catalog.tables)):
            valid = self._read_headers(source, inspection)
            samples += valid
            if self._masks:
                self._decoded_for_masks.update(spread_over(np.array(valid), _MASKS_DECODED).tolist())
        for result in self._inspect_everywhere(samples, ray):
            if isinstance(result, SampleFacts):
                inspection.inspected.append(result)
            else:
                inspection.damaged.append(result)
        return inspection

    def _read_headers(self, source: int, inspection: Inspection) -> list[int]:
        """Returns a source's samples whose headers are all valid, and adds the others' files to `inspection`."""
        subject = self._subject
        table = subject.catalog.tables[source]
        start = subject.catalog.starts[source]
        rows = subject.rows_in_epoch(source)
        for position, slot in enumerate(self._picture_slots(table)):
            files = table.files[slot]
            rows_with_file = rows[~files.are_blank()[rows]]
            survey = survey_images(table, rows_with_file, subject.workers, subject.decoding, slot)
            spoiled = np.setdiff1d(rows_with_file, survey.rows).tolist()
            inspection.damaged.extend(Skipped(subject.catalog.label(source, name), why) for name, why in survey.skipped)
            sizes = {row: Size(*shape) for row, shape in zip(survey.rows.tolist(), survey.each_shape())}
            if position == 0:
                self._sizes.update((start + row, size) for row, size in sizes.items())
            elif slot in subject.aligned:
                spoiled += self._misfits(source, slot, sizes, inspection)
            rows = np.setdiff1d(rows, spoiled)
        return (start + rows).tolist()

    def _misfits(self, source: int, slot: str, sizes: dict[int, Size], inspection: Inspection) -> list[int]:
        """Returns the rows whose picture in a slot cannot share the first one's crop, and adds their files."""
        catalog = self._subject.catalog
        rows = []
        for row, size in sizes.items():
            try:
                check_aligned(self._subject.crops[source], self._sizes[catalog.starts[source] + row], size)
            except DamagedContent as damage:
                path = catalog.label(source, catalog.tables[source].files[slot][row])
                inspection.damaged.append(Skipped(path, Reason(DAMAGED, damage.cause)))
                inspection.unusable_pairs.add(path)
                rows.append(row)
        return rows

    def _picture_slots(self, table: SampleTable) -> Iterator[str]:
        return (slot for name in self._subject.layers for slot in table.slots[name])

    def _inspect_everywhere(self, samples: list[int], ray: str | None) -> Iterator[SampleFacts | Skipped]:
        """Spreads the samples over Ray or over threads, and returns their results in order."""
        if ray:
            size = max(_FEWEST_ROWS_ON_RAY, len(samples) // _MOST_TASKS)
            tasks = [samples[start : start + size] for start in range(0, len(samples), size)]
            results = spread_on_ray(Inspector._inspect_task, self, tasks, ray)
            return itertools.chain.from_iterable(tqdm(results, "inspecting", len(tasks), leave=False, disable=None))
        if self._deep:
            return with_progress_bar(self._inspect, samples, self._subject.workers, "decoding", per_task=4, delay=0)
        return with_progress_bar(self._inspect, samples, self._subject.workers, "inspecting")

    def _inspect_task(self, samples: list[int]) -> list[SampleFacts | Skipped]:
        return list(map(self._inspect, samples))

    def _inspect(self, sample: int) -> SampleFacts | Skipped:
        """Returns what can be seen of one sample, or else the file that spoils it."""
        masks = {}
        try:
            lines, captions = self._subject.captions(sample)
            if self._deep or sample in self._decoded_for_masks or self._may_be_cut_off(sample):
                batch = self._subject.load(sample)
                masks = {name: self._faintest_mean(batch, name) for name in self._masks}
        except DamagedContent as damage:
            return self._spoiling_file(sample, damage.path, damage.cause)
        except StorageError as error:
            self._unreadable += 1
            if self._unreadable > _MOST_UNREADABLE:
                raise
            return self._spoiling_file(sample, error.path, str(error))
        fragment = lines[0] if looks_cut_up(lines) else None
        return SampleFacts(sample, self._sizes.get(sample), list(self._lengths(captions)), fragment, masks)

    def _lengths(self, captions: list[Any]) -> Iterator[CaptionLength]:
        """Yields the length of each caption for each tokenizer."""
        for name, tokenizer in self._subject.text.encoders.items():
            for caption in captions:
                text = text_for(caption, name)
                tokens = len(tokenizer.all_ids(text))
                yield CaptionLength(name, tokens, text if tokens > tokenizer.length else "")

    def _spoiling_file(self, sample: int, full_path: str, cause: str) -> Skipped:
        """Returns the sample's file that has this path, or else its first, as damaged."""
        source, table, row = self._subject.catalog.find(sample)
        names = [column[row] for column in (*table.files.values(), table.caption_files)]
        name = next((name for name in names if table.locate(name) == full_path), names[0])
        return Skipped(self._subject.catalog.label(source, name), Reason(DAMAGED, cause))

    def _may_be_cut_off(self, sample: int) -> bool:
        """Returns whether one of a sample's loose pictures lacks its format's last bytes."""
        _, table, row = self._subject.catalog.find(sample)
        paths = (table.path(row, slot) for slot in self._picture_slots(table) if table.files[slot][row])
        return table.reader.is_loose and not all(map(ends_as_it_should, paths))

    def _faintest_mean(self, batch: Mapping[str, Any], name: str) -> float | None:
        """Returns the mean of an entry's faintest mask in a batch of one sample, or None if the sample has none."""
        if not batch.get(presence(name), True):
            return None
        return min((mask.mean().item() for mask in self._subject.pictures(batch, name, 0)), default=None)
