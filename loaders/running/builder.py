"""The one batch builder: it lets each field fill some rows, and finds substitutes for the damaged ones."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import torch

from loaders.errors import DamagedContent, DatasetError
from loaders.fields.field import COUNTS, MARKS, Arrays, Entry, Field, Name, Rows, Stats, empty_entries, nested
from loaders.fields.picture import CONDITIONING
from loaders.images.format import PixelFormat
from loaders.memory import Allocate, allocate_fresh
from loaders.parallel.threads import Pool
from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import substitutes
from loaders.plan.steps import Slots
from loaders.running.failures import naming_sample
from loaders.sources.index import Catalog, Skipped
from loaders.storage.files import versions

log = logging.getLogger("loaders")

Kind = TypeVar("Kind")

MAX_SUBSTITUTES = 200
RESERVED_NAMES = (
    "caption",
    "key",
    "valid",
    "tokens",
    "attention_mask",
    "caption_dropped",
    "source_index",
    *CONDITIONING,
)
_DAMAGE = ("builder", "damage")  # For each row, the samples that it passed over and why. It is never delivered.


@dataclasses.dataclass
class Batch:
    """A finished batch on its way to the caller."""

    tensors: dict[Name, torch.Tensor]
    lists: dict[Name, list[Any]] = dataclasses.field(default_factory=dict)
    stats: Stats = dataclasses.field(default_factory=Stats)
    damage: dict[str, str] = dataclasses.field(default_factory=dict)  # sample -> its file and the cause
    leads_on: bool = False  # It ends an epoch, and its stream goes on with the next.
    next_is_ready: bool = False  # The next batch of its epoch can be taken without waiting for workers.

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        """Also those in lists, such as pictures of different shapes."""

        def changed(cell: Any) -> Any:
            if isinstance(cell, list):
                return list(map(changed, cell))
            return change(cell) if isinstance(cell, torch.Tensor) else cell

        lists = {name: cells if name in ("caption", "key") else changed(cells) for name, cells in self.lists.items()}
        return dataclasses.replace(
            self, tensors={name: change(each) for name, each in self.tensors.items()}, lists=lists
        )

    def as_dict(self) -> dict[str, Any]:
        return nested({**self.lists, **self.tensors})

    def as_pair(self) -> list[torch.Tensor]:
        return [self.tensors["tokens"], self.tensors["image"]]


@dataclasses.dataclass
class Builder:
    """It is picklable, and safe on many threads.

    substitute: what stands in for a damaged sample: a "hashed" choice, the "next" sample, or with None nothing, so
        that the row stays unfilled.
    details: adds "source_index".
    skipped: the files that were found but are not in the arrangement.
    """

    fields: Sequence[Field]
    catalog: Catalog
    arrangement: Arrangement
    substitute: str | None = "hashed"
    details: bool = True
    skipped: Sequence[Skipped] = ()
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)  # all that finished batches have met

    def __post_init__(self) -> None:
        self._entries: dict[int, dict[Name, Entry]] = {}

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return {name: pixels for field in self.fields for name, pixels in field.pixel_formats.items()}

    def field(self, kind: type[Kind]) -> Kind:
        """The first field of this kind, for code that knows which it asked for."""
        return next(field for field in self.fields if isinstance(field, kind))

    def as_bytes(self) -> Builder:
        return dataclasses.replace(self, fields=[field.as_bytes() for field in self.fields])

    def fingerprint(self) -> dict[str, Any]:
        parts = (field.fingerprint().items() for field in self.fields)
        return dict(itertools.chain([("dataset", self.catalog.fingerprint)], self.catalog.settings().items(), *parts))

    def begin(self) -> None:
        for field in self.fields:
            field.begin()

    def entries(self, bucket: int) -> dict[Name, Entry]:
        if bucket not in self._entries:
            shape = self.arrangement.buckets[bucket].shape
            entries = {name: entry for field in self.fields for name, entry in field.entries(shape).items()}
            if self.details:
                entries["source_index"] = Entry((), torch.int64)
            entries.update({"key": Entry(), "valid": Entry((), torch.bool)})
            self._entries[bucket] = {**entries, _DAMAGE: Entry(), MARKS: Entry((len(COUNTS),), torch.bool)}
        return self._entries[bucket]

    def empty(self, slots: Slots, allocate: Allocate) -> tuple[dict[Name, torch.Tensor], Arrays]:
        return empty_entries(self.entries(slots.bucket), len(slots), allocate)

    def rows(self, slots: Slots, arrays: Arrays) -> Rows:
        return Rows(slots, self.catalog, self.arrangement.buckets[slots.bucket].shape, arrays)

    def fill(self, slots: Slots, arrays: Arrays) -> Stats:
        """A worker's task: any run of a batch's rows."""
        rows = self._attempt(slots, arrays)
        for row in sorted(rows.failures):
            self._replace(rows, row)
        return rows.stats

    def finish(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, stats: Stats) -> Batch:
        """On the caller's thread, once all rows are filled."""
        del tensors[MARKS]
        vars(stats).update(zip(COUNTS, arrays.pop(MARKS).sum(axis=0).tolist()), samples=len(slots))
        damage = {label: problem for met in filter(None, arrays.pop(_DAMAGE).tolist()) for label, problem in met}
        for label, problem in damage.items():
            if self.substitute and label not in self.damaged:
                self.damaged[label] = problem
                log.warning("replacing a damaged sample: %s", problem)
        for field in self.fields:
            field.finish(arrays, self.arrangement.buckets[slots.bucket].shape, stats)
        lists = {name: array.tolist() for name, array in arrays.items() if name not in tensors}
        return Batch(tensors, lists, stats, damage, slots.leads_on)

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """A batch of one sample, made on the calling thread."""
        slots, pool = Slots.of([sample], bucket, seed), Pool(0)
        tensors, arrays = self.empty(slots, allocate_fresh)
        return self.finish(slots, tensors, arrays, pool.submit(self.fill, slots, arrays).result())

    def outside_state(self, slots: Slots, settled: int) -> Any:
        """It differs once these rows would come out differently, as far as that can be told."""
        names = (*dict.fromkeys(name for index in self.catalog.indexes for name in index.files), None)
        paths = [path for name in names for path in self.catalog.loose_files(slots.samples, name)]
        return versions(paths, settled), [field.outside_state() for field in self.fields]

    def _attempt(self, slots: Slots, arrays: Arrays) -> Rows:
        rows = self.rows(slots, arrays)
        arrays["key"][:] = self.catalog.keys(slots.samples)
        arrays["valid"][:], arrays[MARKS][:] = slots.valid, False
        if self.details:
            arrays["source_index"][:] = [source for source, _, _ in rows.picks]
        for row, (_, index, place) in enumerate(rows.picks):
            if place in index.unusable:
                path, reason = index.unusable[place]
                rows.fail(row, DamagedContent(f"{index.locate(path)}: {reason}"))
        for field in self.fields:
            field.fill(rows)
        return rows

    def _replace(self, rows: Rows, row: int) -> None:
        """Writes the first substitute that is not damaged. It takes over the slot's seed, and so its random draws."""
        slot, arrays = rows.slots[row : row + 1], {name: array[row : row + 1] for name, array in rows.arrays.items()}
        failure, pick, candidates = rows.failures.get(row), rows.picks[row], self._substitutes(slot)
        met = rows.arrays[_DAMAGE][row] = []
        while failure is not None:
            source, index, place = pick
            if not isinstance(failure, DamagedContent):
                raise naming_sample(index, place, failure)
            met.append((self.catalog.label(source, index.names[place]), str(failure)))
            if not self.substitute:
                break
            sample = next(candidates, None)
            if sample is None and len(met) == 1:
                raise DatasetError(f"no other sample can stand in for a damaged one: {met[0][1]}")
            if sample is None:
                raise DatasetError(f"{len(met)} samples in a row are damaged, starting with {met[0][1]}")
            tried = self._attempt(dataclasses.replace(slot, samples=np.array([sample])), arrays)
            rows.stats.add(tried.stats)
            failure, pick = tried.failures.get(0), tried.picks[0]
        rows.count("replaced", [row])

    def _substitutes(self, slot: Slots) -> Iterator[int]:
        """In the order that they are tried. Hashed choices come from the slot's own bucket, and then from others."""
        sample, buckets = slot.samples.item(), self.arrangement.buckets
        if self.arrangement.rows:  # A source's rows stay its own.
            buckets = tuple(bucket.parts[self.catalog.find(sample)[0]] for bucket in buckets)
        own = buckets[slot.bucket]

        def candidates() -> Iterator[int]:
            if self.substitute == "next":
                after = int(own.samples.searchsorted(sample, "right"))
                yield from map(int, itertools.chain(own.samples[after:], own.samples[:after]))
                return
            shapes = [each.shape for each in self.arrangement.buckets]
            others = [
                n for field in self.fields for n in field.stand_ins(shapes[slot.bucket], shapes) if n != slot.bucket
            ]
            for bucket in (own, *map(buckets.__getitem__, others)):
                yield from map(bucket.samples.item, substitutes(slot.seeds.item(), len(bucket.samples)))

        return itertools.islice((other for other in candidates() if other != sample), MAX_SUBSTITUTES)
