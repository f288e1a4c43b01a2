"""Looks at every sample that a loader would use."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
from tqdm import tqdm

from loaders.cli.check.subject import Subject
from loaders.errors import DamagedContent, StorageError
from loaders.fields.details import presence
from loaders.images.crop import Size
from loaders.images.header import ends_as_it_should
from loaders.images.survey import survey_images
from loaders.parallel.on_ray import spread_on_ray
from loaders.parallel.spread import with_progress_bar
from loaders.sources.account import DAMAGED, Reason, Skipped
from loaders.sources.prose import looks_cut_up
from loaders.sources.table import SampleTable

_MOST_UNREADABLE = 10  # each takes a second of retries, and so many mean that the storage has gone
_FEWEST_ROWS_ON_RAY = 64
_MOST_TASKS = 1024
_MASKS_DECODED = 1000  # of each source, without --deep


class Length(NamedTuple):
    tokenizer: str
    tokens: int
    text: str  # only if there are too many


class Sample(NamedTuple):
    number: int
    size: Size | None  # None for latents
    lengths: list[Length]  # of each caption that it may get
    fragment: str | None  # its caption file's first line, if the lines look like parts of one text
    masks: Mapping[str, float | None]  # If it was decoded: each mask's mean in 0..1, or None where it has none.


class Inspection(NamedTuple):
    sound: list[Sample]
    damaged: list[Skipped]  # the files that spoil the other samples
    unusable_pairs: set[str]  # the paths of those that cannot share their sample's crop


class Inspector:
    """Reads every header and caption. It decodes all pictures if `deep`, and otherwise the suspect ones."""

    def __init__(self, subject: Subject, deep: bool) -> None:
        self._subject = subject
        self._deep = deep
        self._masks = [name for name, pixels in subject.formats.items() if pixels.channels == 1]
        self._sizes: dict[int, Size] = {}
        self._decoded_for_masks: set[int] = set()
        self._unreadable = 0

    def inspect(self, ray: str | None) -> Inspection:
        found = Inspection([], [], set())
        samples = []
        for source, start in enumerate(self._subject.catalog.starts[:-1]):
            sound = (start + self._with_sound_headers(source, found)).tolist()
            if sound and self._masks:
                self._decoded_for_masks.update(sound[:: math.ceil(len(sound) / _MASKS_DECODED)])
            samples += sound
        for result in self._on_ray(samples, ray) if ray else self._on_threads(samples):
            if isinstance(result, Sample):
                found.sound.append(result)
            else:
                found.damaged.append(result)
        return found

    def _on_threads(self, samples: list[int]) -> Iterator[Sample | Skipped]:
        if self._deep:
            return with_progress_bar(self._inspect, samples, self._subject.workers, "decoding", per_task=4, delay=0)
        return with_progress_bar(self._inspect, samples, self._subject.workers, "inspecting")

    def _on_ray(self, samples: list[int], address: str) -> Iterator[Sample | Skipped]:
        size = max(_FEWEST_ROWS_ON_RAY, len(samples) // _MOST_TASKS)
        tasks = [samples[start : start + size] for start in range(0, len(samples), size)]
        parts = spread_on_ray(Inspector._inspect_all, self, tasks, address)
        return itertools.chain.from_iterable(tqdm(parts, "inspecting", len(tasks), leave=False, disable=None))

    def _with_sound_headers(self, source: int, found: Inspection) -> np.ndarray:
        """Returns those rows, and adds the other rows' files to `found`."""
        subject = self._subject
        table = subject.catalog.tables[source]
        start = subject.catalog.starts[source]
        rows = subject.rows_of(source)
        for position, slot in enumerate(self._picture_slots(table)):
            files = table.files[slot]
            having = rows[~files.are_blank()[rows]]
            survey = survey_images(table, having, subject.workers, subject.decoding, slot)
            spoiled = np.setdiff1d(having, survey.rows).tolist()
            # A picture that is too large is reported under its sample's key, though it may be another of its files.
            own_file = {table.names[row]: files[row] for row in spoiled}
            for path, reason in survey.skipped:
                found.damaged.append(Skipped(subject.catalog.label(source, own_file.get(path, path)), reason))
            for row, shape in zip(survey.rows.tolist(), survey.each_shape()):
                try:
                    if position == 0:
                        self._sizes[start + row] = Size(*shape)
                    elif slot in subject.aligned:
                        subject.check_pair(source, self._sizes[start + row], Size(*shape))
                except DamagedContent as damage:
                    path = subject.catalog.label(source, files[row])
                    found.damaged.append(Skipped(path, Reason(DAMAGED, damage.cause)))
                    found.unusable_pairs.add(path)
                    spoiled.append(row)
            rows = np.setdiff1d(rows, spoiled)
        return rows

    def _picture_slots(self, table: SampleTable) -> Iterator[str]:
        return (slot for name in self._subject.formats for slot in table.slots[name])

    def _inspect_all(self, samples: list[int]) -> list[Sample | Skipped]:
        return list(map(self._inspect, samples))

    def _inspect(self, sample: int) -> Sample | Skipped:
        subject = self._subject
        _, table, row = subject.catalog.find(sample)
        masks = {}
        try:
            lines, texts = subject.wordings(sample)
            if self._deep or sample in self._decoded_for_masks or self._may_be_cut_off(table, row):
                loaded = subject.load(sample)
                masks = {name: self._mean(name, loaded) for name in self._masks}
        except DamagedContent as damage:
            return self._spoiling_file(sample, damage.path, damage.cause)
        except StorageError as error:
            self._unreadable += 1
            if self._unreadable > _MOST_UNREADABLE:
                raise
            return self._spoiling_file(sample, error.path, str(error))
        lengths = []
        for (name, tokenizer), wording in itertools.product(subject.tokenizers.items(), texts):
            text = wording if isinstance(wording, str) else wording[name]
            count = len(tokenizer.all_ids(text))
            lengths.append(Length(name, count, text if count > tokenizer.length else ""))
        fragment = lines[0] if looks_cut_up(lines) else None
        return Sample(sample, self._sizes.get(sample), lengths, fragment, masks)

    def _spoiling_file(self, sample: int, full_path: str, cause: str) -> Skipped:
        """Returns the sample's file that has this path, or else its first, as damaged."""
        source, table, row = self._subject.catalog.find(sample)
        names = [column[row] for column in (*table.files.values(), table.caption_files)]
        name = next((name for name in names if table.locate(name) == full_path), names[0])
        return Skipped(self._subject.catalog.label(source, name), Reason(DAMAGED, cause))

    def _may_be_cut_off(self, table: SampleTable, row: int) -> bool:
        paths = (table.path(row, slot) for slot in self._picture_slots(table) if table.files[slot][row])
        return table.reader.is_loose and not all(map(ends_as_it_should, paths))

    def _mean(self, name: str, loaded: Mapping[str, Any]) -> float | None:
        """Returns the mean of an entry's faintest mask, or None if the sample has none."""
        if not loaded.get(presence(name), True):
            return None
        return min((mask.mean().item() for mask in self._subject.planes(name, loaded[name])), default=None)
