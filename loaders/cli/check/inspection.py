"""Looks at every sample that a loader would use."""

from __future__ import annotations

import itertools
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
from loaders.printable import printable
from loaders.sources.account import DAMAGED, Skipped
from loaders.sources.prose import looks_cut_up
from loaders.sources.table import SampleTable

_MOST_UNREADABLE = 10  # each takes a second of retries, and so many mean that the storage has gone
_FEWEST_ROWS_ON_RAY, _MOST_TASKS = 64, 1024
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


class Findings(NamedTuple):
    sound: list[Sample]
    damaged: list[Skipped]  # the files that spoil the other samples
    unusable_pairs: list[Skipped]  # those of them that cannot share their sample's crop


class Inspector:
    def __init__(self, subject: Subject, deep: bool) -> None:
        self._subject, self._deep = subject, deep
        self._masks = [name for name, pixels in subject.formats.items() if pixels.channels == 1]
        self._sizes: dict[int, Size] = {}
        self._decoded_for_masks: set[int] = set()
        self._unreadable = 0

    def inspect(self, ray: str | None) -> Findings:
        found, samples = Findings([], [], []), []
        for source, start in enumerate(self._subject.catalog.starts[:-1]):
            own = (start + self._with_sound_headers(source, found)).tolist()
            self._decoded_for_masks.update(own[:: -(-len(own) // _MASKS_DECODED)] if own and self._masks else ())
            samples += own
        label, per_task, delay = ("decoding", 4, 0) if self._deep else ("inspecting", 64, 1)
        if ray is None:
            results = list(with_progress_bar(self._inspect, samples, self._subject.workers, label, per_task, delay))
        else:
            size = max(_FEWEST_ROWS_ON_RAY, len(samples) // _MOST_TASKS)
            tasks = [samples[start : start + size] for start in range(0, len(samples), size)]
            parts = spread_on_ray(Inspector._inspect_all, self, tasks, ray)
            results = list(itertools.chain.from_iterable(tqdm(parts, label, len(tasks), leave=False, disable=None)))
        found.sound.extend(result for result in results if isinstance(result, Sample))
        found.damaged.extend(result for result in results if isinstance(result, Skipped))
        return found

    def _with_sound_headers(self, source: int, found: Findings) -> np.ndarray:
        """Returns those rows, and adds the other rows' files to `found`."""
        subject = self._subject
        table, start, rows = subject.catalog.tables[source], subject.catalog.starts[source], subject.rows_of(source)
        for position, slot in enumerate(self._picture_slots(table)):
            having = rows[~table.files[slot].are_blank()[rows]]
            survey = survey_images(table, having, subject.workers, subject.decoding, slot)
            spoiled = np.setdiff1d(having, survey.rows).tolist()
            # A picture that is too large is reported under its sample's key, though it may be another of its files.
            own_file = {table.names[row]: table.files[slot][row] for row in spoiled}
            for path, reason in survey.skipped:
                found.damaged.append(Skipped(subject.catalog.label(source, own_file.get(path, path)), reason))
            sizes = zip(survey.rows.tolist(), (Size(*size) for size in survey.each_shape()))
            if not position:
                self._sizes.update((start + row, size) for row, size in sizes)
            elif slot in subject.aligned:
                for row, size in sizes:
                    try:
                        subject.check_pair(source, self._sizes[start + row], size)
                    except DamagedContent as damage:
                        file = Skipped(subject.catalog.label(source, table.files[slot][row]), f"{DAMAGED}: {damage}")
                        found.damaged.append(file)
                        found.unusable_pairs.append(file)
                        spoiled.append(row)
            rows = np.setdiff1d(rows, spoiled)
        return rows

    def _picture_slots(self, table: SampleTable) -> Iterator[str]:
        return (slot for name in self._subject.formats for slot in table.slots[name])

    def _inspect_all(self, samples: list[int]) -> list[Sample | Skipped]:
        return list(map(self._inspect, samples))

    def _inspect(self, sample: int) -> Sample | Skipped:
        subject, masks = self._subject, {}
        source, table, row = subject.catalog.find(sample)
        try:
            lines, texts = subject.wordings(sample)
            if self._deep or sample in self._decoded_for_masks or self._may_be_cut_off(table, row):
                loaded = subject.load(sample)
                masks = {name: self._mean(name, loaded) for name in self._masks}
        except (DamagedContent, StorageError) as problem:
            self._unreadable += isinstance(problem, StorageError)
            if isinstance(problem, StorageError) and self._unreadable > _MOST_UNREADABLE:
                raise
            path, cause = _blamed(table, row, str(problem))
            return Skipped(subject.catalog.label(source, path), f"{DAMAGED}: {cause}")
        lengths = []
        for (name, tokenizer), wording in itertools.product(subject.tokenizers.items(), texts):
            text = wording if isinstance(wording, str) else wording[name]
            count = len(tokenizer.all_ids(text))
            lengths.append(Length(name, count, text * (count > tokenizer.length)))
        return Sample(sample, self._sizes.get(sample), lengths, lines[0] if looks_cut_up(lines) else None, masks)

    def _may_be_cut_off(self, table: SampleTable, row: int) -> bool:
        paths = (table.path(row, slot) for slot in self._picture_slots(table) if table.files[slot][row])
        return table.reader.is_loose and not all(map(ends_as_it_should, paths))

    def _mean(self, name: str, loaded: Mapping[str, Any]) -> float | None:
        masks = self._subject.planes(name, loaded[name]) if loaded.get(presence(name), True) else []
        return min((mask.mean().item() for mask in masks), default=None)


def _blamed(table: SampleTable, row: int, message: str) -> tuple[str, str]:
    """The sample's file that a message names, or else its first, and the rest of the message."""
    paths = filter(None, (column[row] for column in (*table.files.values(), table.caption_files)))
    path = max(paths, key=lambda path: len(path) * (printable(table.locate(path)) in printable(message)))
    return path, message.replace(f"{table.locate(path)}: ", "", 1)
