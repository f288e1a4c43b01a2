"""The one batch builder: it lets each field fill some rows, and finds substitutes for the damaged ones."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from time import perf_counter, thread_time
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import torch

from loaders.errors import DamagedContent, DatasetError
from loaders.fields.details import CONDITIONING
from loaders.fields.field import Entry, Field, delivered_entries, empty_entries, map_cells, nested
from loaders.fields.rows import HIDDEN, MARKS, Arrays, Name, Rows
from loaders.fields.stats import COUNTS, Stats
from loaders.images.draws import borrowed_global_generators, global_states
from loaders.images.format import PixelFormat
from loaders.memory import Allocate, allocate_fresh
from loaders.parallel.threads import Pool
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.randomness import substitutes
from loaders.plan.steps import Slots
from loaders.running.failures import naming_sample
from loaders.running.repeatability import Digests, Repeatability, digests_of_rows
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
_DAMAGE = (HIDDEN, "damage")  # for each row, the samples that it passed over and why
ACCOUNTED = "valid", MARKS, _DAMAGE  # what the caller must have of any batch
_TEXTS = "caption", "key"


@dataclasses.dataclass
class Batch:
    """A finished batch on its way to the caller."""

    tensors: dict[Name, torch.Tensor]
    lists: dict[Name, list[Any]] = dataclasses.field(default_factory=dict)
    stats: Stats = dataclasses.field(default_factory=Stats)
    damage: dict[str, DamagedContent] = dataclasses.field(default_factory=dict)  # by sample
    next_epoch_follows: bool = False  # It ends an epoch, and its stream goes on with the next.
    next_is_ready: bool = False  # The next batch of its epoch can be taken without waiting for workers.

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        """Returns the batch with every tensor changed, also those in lists."""
        tensors = {name: change(tensor) for name, tensor in self.tensors.items()}
        lists = {
            name: map_cells(change, torch.Tensor, cells) for name, cells in self.lists.items() if name not in _TEXTS
        }
        return dataclasses.replace(self, tensors=tensors, lists={**self.lists, **lists})

    def as_dict(self) -> dict[str, Any]:
        return nested({**self.lists, **self.tensors})

    def delivered(self) -> Any:
        """Returns what a `Loader` yields."""
        return self.as_dict()

    def as_pair(self) -> list[torch.Tensor]:
        return [self.tensors["tokens"], self.tensors["image"]]


@dataclasses.dataclass
class Builder:
    """Fills batches from `fields`. It is picklable, and safe on many threads.

    substitute: what stands in for a damaged sample: a "hashed" choice, the "next" sample, or with None nothing, so
        that the row stays unfilled.
    details: adds "source_index".
    skipped: the files that were found but are not in the arrangement.
    excluded: samples that keep their slots, but always leave them to a substitute.
    substitutes_are_valid: False where each sample must count only once, so that a substitute is filler.
    dimensions: gives a bucket's shape as users see it.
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
    substitutes_are_valid: bool = True
    dimensions: Callable[[Any], Sequence[int]] = tuple

    takes_whole_steps = False  # A task may have any run of a step's rows.

    def __post_init__(self) -> None:
        self._entries: dict[int, dict[Name, Entry]] = {}
        self._repeatability = Repeatability("transform, caption function or dataset")
        self._has_unusable_rows = any(table.unusable for table in self.catalog.tables)
        self._reads_by_user_code = any(table.reader.runs_user_code for table in self.catalog.tables)
        self.runs_user_code = self._reads_by_user_code or any(field.runs_user_code for field in self.fields)

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return {name: pixels for field in self.fields for name, pixels in field.pixel_formats.items()}

    @property
    def makes_pixels(self) -> bool:
        return bool(self.plain().pixel_formats)

    def field(self, kind: type[Kind]) -> Kind:
        """Returns the first field of this kind, for code that knows which it asked for."""
        return next(field for field in self.fields if isinstance(field, kind))

    def plain(self) -> Builder:
        """Returns the builder of the same samples that makes everything afresh, and stores nothing."""
        return self

    def begin(self) -> None:
        """On the caller's thread, before each epoch. A subclass may have things to open."""

    def for_transfer(self) -> Builder:
        """Returns the builder that workers run for a device that calls `finish_on_device`."""
        return dataclasses.replace(self, fields=[field.for_transfer() for field in self.fields])

    def finish_on_device(self, batch: Batch) -> None:
        """Lets each field finish its work on a batch from `for_transfer`, which is on the device by now."""
        entries: dict[Name, Any] = {**batch.lists, **batch.tensors}
        for field in self.fields:
            field.finish_on_device(entries)
        batch.lists = {name: entry for name, entry in entries.items() if isinstance(entry, list)}
        batch.tensors = {name: entry for name, entry in entries.items() if name not in batch.lists}

    def fingerprint(self) -> dict[str, Any]:
        parts = (field.fingerprint().items() for field in self.fields)
        return dict(itertools.chain([("dataset", self.catalog.fingerprint)], self.catalog.settings().items(), *parts))

    def entries(self, bucket: int) -> dict[Name, Entry]:
        if bucket not in self._entries:
            shape = self.arrangement.buckets[bucket].shape
            entries = {name: entry for field in self.fields for name, entry in field.entries(shape).items()}
            if self.details:
                entries["source_index"] = Entry((), torch.int64)
            entries.update({"key": Entry(), "valid": Entry((), torch.bool)})
            self._entries[bucket] = {**entries, _DAMAGE: Entry(), MARKS: Entry((len(COUNTS),), torch.bool)}
        return self._entries[bucket]

    def empty(self, slots: Slots, allocate: Allocate = allocate_fresh) -> tuple[dict[Name, torch.Tensor], Arrays]:
        return empty_entries(self.entries(slots.bucket), len(slots), allocate)

    def rows(self, slots: Slots, arrays: Arrays) -> Rows:
        return Rows(slots, self.catalog, self.arrangement.buckets[slots.bucket].shape, arrays)

    def fill(
        self, slots: Slots, arrays: Arrays, is_alone: bool = False, cpu_time: Callable[[], float] = thread_time
    ) -> Stats:
        """A worker's task: fills any run of a batch's rows. `is_alone` says that no other thread is at work."""
        start = perf_counter()
        cpu_start = cpu_time()
        slots = self.without_excluded(slots)
        with self._guarding_draws(slots, is_alone):
            rows = self._attempt(slots, arrays)
            for row in sorted(rows.failures):
                self._replace(rows, row)
        rows.stats.computing = cpu_time() - cpu_start
        rows.stats.busy = perf_counter() - start
        return rows.stats

    def finish(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, stats: Stats) -> Batch:
        """Makes a batch of rows that are all filled, on the caller's thread."""
        damage = self.account(slots, arrays, stats)
        self.complete(slots, arrays, stats)
        batch = self.assemble(slots, tensors, arrays)
        batch.stats = stats
        batch.damage = damage
        batch.next_epoch_follows = slots.next_epoch_follows
        return batch

    def account(self, slots: Slots, arrays: Arrays, stats: Stats) -> dict[str, DamagedContent]:
        """On the caller's thread: puts a batch's counts into `stats`, and returns the damage that it has met."""
        vars(stats).update(zip(COUNTS, arrays[MARKS].sum(axis=0).tolist()), samples=len(slots))
        return self._note_damage(arrays)

    def needs_caller(self, arrays: Arrays) -> bool:
        """Whether `complete` has anything to do for a batch."""
        return any(field.needs_finish(arrays) for field in self.fields)

    def complete(self, slots: Slots, arrays: Arrays, stats: Stats) -> None:
        """On the caller's thread: lets each field do what workers must not."""
        for field in self.fields:
            field.finish(arrays, self.arrangement.buckets[slots.bucket].shape, stats)

    def assemble(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays) -> Batch:
        """Returns a batch of rows that are complete, with nothing counted."""
        if not (self.substitutes_are_valid or self.arrangement.rows):
            _move_filler_last(arrays)
        return Batch(*delivered_entries(self.entries(slots.bucket), tensors, arrays))

    @contextlib.contextmanager
    def _guarding_draws(self, slots: Slots, is_alone: bool) -> Iterator[None]:
        """Has a user's code draw from seeded global generators where it can, and stops if that code does not repeat."""
        if not self.runs_user_code:
            yield
            return
        before = None if is_alone else global_states()
        with borrowed_global_generators() if is_alone else contextlib.nullcontext():
            yield
            self._repeatability.check(self._digests_by_user_code, slots, before)

    def _digests_by_user_code(self, slots: Slots) -> Digests:
        """Makes anew, with no cache, the entries that a user's code has a part in, and returns their digests."""
        plain = self.plain()
        fields = [field for field in plain.fields if field.runs_user_code or (self._reads_by_user_code and field.files)]
        builder = dataclasses.replace(plain, fields=fields)
        return digests_of_rows(builder._attempt(slots, builder.empty(slots)[1]))

    def _note_damage(self, arrays: Arrays) -> dict[str, DamagedContent]:
        """Returns the damage that a batch has met, and reports what is new."""
        damage = {}
        for sample, label, problem in itertools.chain.from_iterable(filter(None, arrays[_DAMAGE].tolist())):
            if self._is_known_loss(sample):
                continue
            damage[label] = problem
            if not self.substitute:
                continue
            self.damaged_samples.add(sample)
            if label not in self.damaged:
                self.damaged[label] = str(problem)
                message = f"replacing a damaged sample: {problem}"
                warn_of_case(len(self.damaged), message, "damaged samples (see loader.damaged)")
        return damage

    def _is_known_loss(self, sample: int) -> bool:
        """A drop-in keeps an item for an unusable record, which was reported and counted at the start."""
        _, table, row = self.catalog.find(sample)
        return row in table.unusable

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """Returns a batch of one sample, made while the caller waits."""
        slots = Slots.of([sample], bucket, seed)
        tensors, arrays = self.empty(slots)
        return self.finish(slots, tensors, arrays, Pool(0).submit(self.fill, slots, arrays, True).result())

    def try_out(self, slots: Slots) -> Rows:
        """Returns rows that were filled while the caller waited, with their failures and with no substitutes."""
        return Pool(0).submit(self._attempt, slots, self.empty(slots)[1]).result()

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
        valid = slots.valid.copy()
        for row, sample in enumerate(samples.tolist()):
            if sample in self.excluded:
                if (other := next(self._substitutes(slots[row : row + 1]), None)) is None:
                    source, table, place = self.catalog.find(sample)
                    key = self.catalog.label(source, table.keys[place])
                    raise DatasetError(f"exclude leaves no sample that can stand in for {key!r}")
                samples[row] = other
                valid[row] &= self.substitutes_are_valid
        return dataclasses.replace(slots, samples=samples, valid=valid)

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
        """Returns what differs once any of these rows' loose files has changed."""
        names = (*dict.fromkeys(name for table in self.catalog.tables for name in table.files), None)
        paths = [path for name in names for path in self.catalog.loose_files(slots.samples, name)]
        return versions(paths, settled)

    def _attempt(self, slots: Slots, arrays: Arrays) -> Rows:
        rows = self.rows(slots, arrays)
        arrays["key"][:] = self.catalog.keys(slots.samples)
        arrays["valid"][:] = slots.valid
        arrays[MARKS][:] = False
        if self.details:
            arrays["source_index"][:] = rows.sources
        for row in range(len(rows) if self._has_unusable_rows else 0):
            _, table, place = rows.pick(row)
            if place in table.unusable:
                path, reason = table.unusable[place]
                rows.fail(row, DamagedContent(reason, table.locate(path)))
        for field in self.fields:
            field.fill(rows)
        return rows

    def _replace(self, rows: Rows, row: int) -> None:
        """Writes the first substitute that is not damaged. It takes over the slot's seed, and so its random draws."""
        slot = rows.slots[row : row + 1]
        arrays = {name: array[row : row + 1] for name, array in rows.arrays.items()}
        candidates = self._substitutes(slot)
        failure, pick = rows.failures.get(row), rows.pick(row)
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
            failure, pick = tried.failures.get(0), tried.pick(0)
        rows.mark("replaced", row)
        rows.arrays["valid"][row] &= self.substitutes_are_valid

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


def _move_filler_last(arrays: Arrays) -> None:
    valid = arrays["valid"]
    if (valid[1:] > valid[:-1]).any():
        order = np.argsort(~valid, kind="stable")
        for array in arrays.values():
            array[:] = array[order]
