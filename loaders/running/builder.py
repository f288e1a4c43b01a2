"""The one batch builder: it lets each field fill some rows, and finds substitutes for the damaged ones."""

from __future__ import annotations

import dataclasses
import itertools
from time import perf_counter, thread_time
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import torch

from loaders.errors import DamagedContent, DatasetError
from loaders.fields.field import MARKS, Arrays, Entry, Field, Name, Rows, empty_entries, nested
from loaders.fields.picture import CONDITIONING
from loaders.fields.stats import COUNTS, Stats
from loaders.images.format import PixelFormat
from loaders.memory import Allocate, allocate_fresh
from loaders.parallel.threads import Pool
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.randomness import substitutes
from loaders.plan.steps import Slots
from loaders.running.failures import naming_sample
from loaders.sources.account import Skipped, warn_of_case
from loaders.sources.catalog import Catalog
from loaders.storage.files import versions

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
    damage: dict[str, DamagedContent] = dataclasses.field(default_factory=dict)  # by sample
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
    excluded: samples that keep their slots, but always leave them to a substitute.
    """

    fields: Sequence[Field]
    catalog: Catalog
    arrangement: Arrangement
    substitute: str | None = "hashed"
    details: bool = True
    skipped: Sequence[Skipped] = ()
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)  # all that finished batches have met
    damaged_samples: set[int] = dataclasses.field(default_factory=set)  # the same, by number
    excluded: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        self._entries: dict[int, dict[Name, Entry]] = {}

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return {name: pixels for field in self.fields for name, pixels in field.pixel_formats.items()}

    def field(self, kind: type[Kind]) -> Kind:
        """The first field of this kind, for code that knows which it asked for."""
        return next(field for field in self.fields if isinstance(field, kind))

    @property
    def makes_pixels(self) -> bool:
        return bool(self.pixel_formats)

    @property
    def runs_user_code(self) -> bool:
        return any(field.runs_user_code for field in self.fields)

    def for_transfer(self) -> Builder:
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

    def fill(
        self, slots: Slots, arrays: Arrays, is_alone: bool = False, cpu_time: Callable[[], float] = thread_time
    ) -> Stats:
        """A worker's task: any run of a batch's rows."""
        start, computed = perf_counter(), cpu_time()
        rows = self._attempt(self.without_excluded(slots), arrays)
        for row in sorted(rows.failures):
            self._replace(rows, row)
        rows.stats.computing, rows.stats.busy = cpu_time() - computed, perf_counter() - start
        return rows.stats

    def finish(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, stats: Stats) -> Batch:
        """On the caller's thread, once all rows are filled."""
        del tensors[MARKS]
        vars(stats).update(zip(COUNTS, arrays.pop(MARKS).sum(axis=0).tolist()), samples=len(slots))
        met = list(itertools.chain.from_iterable(filter(None, arrays.pop(_DAMAGE).tolist())))
        met = [each for each in met if not self._is_known_loss(each[0])]
        damage = {label: problem for _, label, problem in met}
        if met and self.substitute:
            self.damaged_samples.update(sample for sample, _, _ in met)
        for label, problem in damage.items():
            if self.substitute and label not in self.damaged:
                self.damaged[label] = str(problem)
                warn_of_case(
                    len(self.damaged), f"replacing a damaged sample: {problem}", "damaged samples (see loader.damaged)"
                )
        for field in self.fields:
            field.finish(arrays, self.arrangement.buckets[slots.bucket].shape, stats)
        lists = {name: array.tolist() for name, array in arrays.items() if name not in tensors}
        return Batch(tensors, lists, stats, damage, slots.leads_on)

    def _is_known_loss(self, sample: int) -> bool:
        """A drop-in keeps an item for an unusable record, which was reported and counted at the start."""
        _, table, row = self.catalog.find(sample)
        return row in table.unusable

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """A batch of one sample, made on the calling thread."""
        slots, pool = Slots.of([sample], bucket, seed), Pool(0)
        tensors, arrays = self.empty(slots, allocate_fresh)
        return self.finish(slots, tensors, arrays, pool.submit(self.fill, slots, arrays).result())

    def is_damaged(self, sample: int, bucket: int) -> bool:
        """Found by filling a row, which runs no encoder."""
        slots = Slots.of([sample], bucket)
        tried = Pool(0).submit(self._attempt, slots, self.empty(slots, allocate_fresh)[1]).result()
        return isinstance(tried.failures.get(0), DamagedContent)

    def damaged_share(self) -> float:
        """Of an epoch's slots on all ranks, those that belong to samples known to be damaged."""
        known, arrangement = list(self.damaged_samples), self.arrangement
        if arrangement.packs:
            return float(np.isin(arrangement.packs.samples, known).mean())
        slots = np.zeros((2, len(arrangement.rows) or 1))  # damaged and all; by source if each has its rows
        for share in (share for bucket in arrangement.buckets for share in bucket.shares):
            source = self.catalog.find(share.samples.item(0))[0] if arrangement.rows else 0
            slots[:, source] += float(share.repeats) * np.array(
                [np.isin(share.samples, known).sum(), len(share.samples)]
            )
        return float(np.average(slots[0] / slots[1], weights=arrangement.rows or None))

    def without_excluded(self, slots: Slots) -> Slots:
        """Each such sample's slot goes to the substitute that it would get if it were damaged."""
        if not self.excluded or self.excluded.isdisjoint(slots.samples.tolist()):
            return slots
        samples = slots.samples.copy()
        for row, sample in enumerate(samples.tolist()):
            if sample in self.excluded:
                if (other := next(self._substitutes(slots[row : row + 1]), None)) is None:
                    source, table, place = self.catalog.find(sample)
                    key = self.catalog.label(source, table.keys[place])
                    raise DatasetError(f"exclude leaves no sample that can stand in for {key!r}")
                samples[row] = other
        return dataclasses.replace(slots, samples=samples)

    def allowed(self, bucket: Bucket) -> np.ndarray:
        """Its samples that are not excluded."""
        return bucket.samples[~np.isin(bucket.samples, list(self.excluded))] if self.excluded else bucket.samples

    def lenders(self, bucket: int, source: int) -> Iterator[Bucket]:
        """Where substitutes come from, in order: the slot's own bucket, then others whose pictures can be fitted."""
        buckets, shapes = self.arrangement.buckets, [each.shape for each in self.arrangement.buckets]
        others = (n for field in self.fields for n in field.stand_ins(shapes[bucket], shapes) if n != bucket)
        for number in itertools.chain([bucket], others):
            yield buckets[number].parts[source] if self.arrangement.rows else buckets[number]  # Its rows stay its own.

    def file_versions(self, slots: Slots, settled: int) -> Any:
        """It differs once these rows would come out differently, as far as that can be told."""
        names = (*dict.fromkeys(name for table in self.catalog.tables for name in table.files), None)
        paths = [path for name in names for path in self.catalog.loose_files(slots.samples, name)]
        return versions(paths, settled)

    def _attempt(self, slots: Slots, arrays: Arrays) -> Rows:
        rows = self.rows(slots, arrays)
        arrays["key"][:] = self.catalog.keys(slots.samples)
        arrays["valid"][:], arrays[MARKS][:] = slots.valid, False
        if self.details:
            arrays["source_index"][:] = [source for source, _, _ in rows.picks]
        for row, (_, table, place) in enumerate(rows.picks):
            if place in table.unusable:
                path, reason = table.unusable[place]
                rows.fail(row, DamagedContent(reason, table.locate(path)))
        for field in self.fields:
            field.fill(rows)
        return rows

    def _replace(self, rows: Rows, row: int) -> None:
        """Writes the first substitute that is not damaged. It takes over the slot's seed, and so its random draws."""
        slot, arrays = rows.slots[row : row + 1], {name: array[row : row + 1] for name, array in rows.arrays.items()}
        failure, pick, candidates = rows.failures.get(row), rows.picks[row], self._substitutes(slot)
        met = rows.arrays[_DAMAGE][row] = []
        while failure is not None:
            source, table, place = pick
            if not isinstance(failure, DamagedContent):
                raise naming_sample(table, place, failure)
            label = self.catalog.label(source, table.keys[place])
            met.append((self.catalog.starts[source] + place, label, failure))
            if not self.substitute:
                break
            sample = next(candidates, None)
            if sample is None and len(met) == 1:
                raise DatasetError(f"no other sample can stand in for a damaged one: {met[0][2]}")
            if sample is None:
                raise DatasetError(f"{len(met)} samples in a row are damaged, starting with {met[0][2]}")
            tried = self._attempt(dataclasses.replace(slot, samples=np.array([sample])), arrays)
            rows.stats.add(tried.stats)
            failure, pick = tried.failures.get(0), tried.picks[0]
        rows.count("replaced", [row])

    def _substitutes(self, slot: Slots) -> Iterator[int]:
        """In the order that they are tried."""
        sample = slot.samples.item()
        lenders = self.lenders(slot.bucket, self.catalog.find(sample)[0])

        def candidates() -> Iterator[int]:
            if self.substitute == "next":
                own = next(lenders).samples
                after = int(own.searchsorted(sample, "right"))
                yield from map(int, itertools.chain(own[after:], own[:after]))
                return
            for bucket in lenders:
                yield from map(bucket.samples.item, substitutes(slot.seeds.item(), len(bucket.samples)))

        others = (other for other in candidates() if other != sample and other not in self.excluded)
        return itertools.islice(others, MAX_SUBSTITUTES)
