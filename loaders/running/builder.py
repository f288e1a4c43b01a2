"""`Builder`: lets each field fill some rows of a batch, and finds substitutes for the damaged ones."""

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
from loaders.fields.field import Entry, Field, delivered_entries, empty_entries
from loaders.fields.rows import HIDDEN, MARKS, Arrays, Name, Rows
from loaders.fields.stats import COUNTS, Stats
from loaders.images.draws import borrowed_global_generators, global_states
from loaders.images.format import PixelFormat
from loaders.memory import Allocate, allocate_fresh
from loaders.parallel.threads import Pool
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.steps import Slots
from loaders.running.batch import Batch
from loaders.running.budget import share_of_epoch
from loaders.running.failures import naming_sample
from loaders.running.repeatability import Digests, Repeatability, digests_of_rows
from loaders.running.substitutes import Damage, in_hashed_order, no_substitute, onward_from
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
_DAMAGE = (HIDDEN, "damage")  # for each row, None or a list of `Damage`
ACCOUNTED = "valid", MARKS, _DAMAGE  # the entries that the caller's thread must have of any batch


@dataclasses.dataclass
class Builder:
    """Fills batches from `fields`. It is picklable, and safe on many threads.

    A batch is made in three steps:

    1. `empty` allocates it.
    2. Workers `fill` runs of its rows.
    3. The caller's thread has `finish` count it, complete it and assemble it.

    Attributes:
        fields: They fill each row in this order.
        catalog: The samples' tables.
        arrangement: Their buckets.
        substitute: What stands in for a damaged sample: a "hashed" choice, the "next" sample, or with None nothing, so
            that the row stays unfilled.
        details: Whether batches have "source_index".
        skipped: The files that were found but are not in the arrangement.
        damaged: The problem of each damaged sample that finished batches have met, by its label.
        damaged_samples: The same samples, by their indices.
        excluded: Samples that keep their rows in the plan, but always leave them to a substitute.
        substitutes_are_valid: False where each sample must count only once, so that a substitute is filler.
        dimensions: Gives a bucket's shape as users see it.
    """

    fields: Sequence[Field]
    catalog: Catalog
    arrangement: Arrangement
    substitute: str | None = "hashed"
    details: bool = True
    skipped: Sequence[Skipped] = ()
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    damaged_samples: set[int] = dataclasses.field(default_factory=set)
    excluded: frozenset[int] = frozenset()
    substitutes_are_valid: bool = True
    dimensions: Callable[[Any], Sequence[int]] = tuple

    takes_whole_steps = False  # A task may have any run of a step's rows.

    def __post_init__(self) -> None:
        self._entries: dict[int, dict[Name, Entry]] = {}  # by bucket
        self._repeatability = Repeatability("transform, caption function, FileType or dataset")
        self._has_unusable_rows = any(table.unusable for table in self.catalog.tables)
        self._reads_by_user_code = any(table.reader.runs_user_code for table in self.catalog.tables)
        self.runs_user_code = self._reads_by_user_code or any(field.runs_user_code for field in self.fields)

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        """The format of each entry that holds pixels."""
        return {name: pixels for field in self.fields for name, pixels in field.pixel_formats.items()}

    @property
    def makes_pixels(self) -> bool:
        """Whether it decodes pictures, if only for a cache's encoder."""
        return bool(self.plain().pixel_formats)

    def field(self, kind: type[Kind]) -> Kind:
        """Returns the first field of this kind, for code that knows which it asked for."""
        return next(field for field in self.fields if isinstance(field, kind))

    def plain(self) -> Builder:
        """Returns the builder of the same samples that makes everything afresh, and stores nothing."""
        return self

    def begin(self) -> None:
        """Lets a subclass open what it needs. It runs on the caller's thread, before each epoch."""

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
        """Returns what saved state must match of the samples and the fields."""
        fingerprint = {"dataset": self.catalog.fingerprint, **self.catalog.settings()}
        for field in self.fields:
            fingerprint.update(field.fingerprint())
        return fingerprint

    def entries(self, bucket: int) -> dict[Name, Entry]:
        """Returns the form of every entry of a bucket's batches, also the hidden ones."""
        if bucket not in self._entries:
            shape = self.arrangement.buckets[bucket].shape
            entries = {name: entry for field in self.fields for name, entry in field.entries(shape).items()}
            if self.details:
                entries["source_index"] = Entry((), torch.int64)
            self._entries[bucket] = {
                **entries,
                "key": Entry(),
                "valid": Entry((), torch.bool),
                _DAMAGE: Entry(),
                MARKS: Entry((len(COUNTS),), torch.bool),
            }
        return self._entries[bucket]

    def empty(self, slots: Slots, allocate: Allocate = allocate_fresh) -> tuple[dict[Name, torch.Tensor], Arrays]:
        """Returns a new batch's tensors, and the arrays through which all of its entries are written."""
        return empty_entries(self.entries(slots.bucket), len(slots), allocate)

    def rows(self, slots: Slots, arrays: Arrays) -> Rows:
        """Returns these rows as a field takes them."""
        return Rows(slots, self.catalog, self.arrangement.buckets[slots.bucket].shape, arrays)

    def fill(
        self, slots: Slots, arrays: Arrays, is_alone: bool = False, cpu_time: Callable[[], float] = thread_time
    ) -> Stats:
        """Fills any run of a batch's rows, with substitutes for damaged samples. This is a worker's task.

        `is_alone` says that no other thread is at work, so that the global generators can be seeded.
        """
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
        """Makes a batch of rows that are all filled. It runs on the caller's thread."""
        damage = self.account(slots, arrays, stats)
        self.complete(slots, arrays, stats)
        return Batch(*self.assemble(slots, tensors, arrays), stats, damage, slots.next_epoch_follows)

    def account(self, slots: Slots, arrays: Arrays, stats: Stats) -> dict[str, DamagedContent]:
        """Puts a batch's counts into `stats`, and returns the damage that it met. It runs on the caller's thread."""
        stats.samples = len(slots)
        for name, count in zip(COUNTS, arrays[MARKS].sum(axis=0).tolist()):
            setattr(stats, name, count)
        problems = {}
        for passed_over in filter(None, arrays[_DAMAGE].tolist()):
            for damage in passed_over:
                if not self._is_known_loss(damage.sample):
                    problems[damage.label] = damage.problem
                    self._report(damage)
        return problems

    def needs_caller(self, arrays: Arrays) -> bool:
        """Whether `complete` has anything to do for a batch."""
        return any(field.needs_finish(arrays) for field in self.fields)

    def complete(self, slots: Slots, arrays: Arrays, stats: Stats) -> None:
        """Lets each field do what workers must not. It runs on the caller's thread."""
        for field in self.fields:
            field.finish(arrays, self.arrangement.buckets[slots.bucket].shape, stats)

    def assemble(
        self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays
    ) -> tuple[dict[Name, torch.Tensor], dict[Name, list[Any]]]:
        """Returns the tensors and the lists of a `Batch`, from rows that are complete."""
        # With `Source(rows=)`, each source's rows must stay where they are.
        if not self.substitutes_are_valid and not self.arrangement.rows:
            _move_filler_last(arrays)
        return delivered_entries(self.entries(slots.bucket), tensors, arrays)

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """Returns a batch of one sample, made while the caller waits."""
        slots = Slots.of([sample], bucket, seed)
        tensors, arrays = self.empty(slots)
        stats = Pool(0).submit(self.fill, slots, arrays, True).result()
        return self.finish(slots, tensors, arrays, stats)

    def try_out(self, slots: Slots) -> Rows:
        """Returns rows that were filled while the caller waited, with their failures and with no substitutes."""
        _, arrays = self.empty(slots)
        return Pool(0).submit(self._attempt, slots, arrays).result()

    def damaged_share(self) -> float:
        """Returns the share of an epoch's rows, on all ranks, that belong to samples known to be damaged."""
        return share_of_epoch(list(self.damaged_samples), self.arrangement, self.catalog)

    def without_excluded(self, slots: Slots) -> Slots:
        """Returns the rows with each excluded sample replaced, as it would be if it were damaged."""
        if not self.excluded or self.excluded.isdisjoint(slots.samples.tolist()):
            return slots
        samples = slots.samples.copy()
        valid = slots.valid.copy()
        for row, sample in enumerate(samples.tolist()):
            if sample in self.excluded:
                substitute = next(self._substitutes(slots[row : row + 1]), None)
                if substitute is None:
                    raise DatasetError(f"exclude leaves no sample that can stand in for {self._label(sample)!r}")
                samples[row] = substitute
                valid[row] &= self.substitutes_are_valid
        return dataclasses.replace(slots, samples=samples, valid=valid)

    def allowed(self, bucket: Bucket) -> np.ndarray:
        """Returns a bucket's samples that are not excluded."""
        if not self.excluded:
            return bucket.samples
        return bucket.samples[~np.isin(bucket.samples, list(self.excluded))]

    def substitute_buckets(self, bucket: int, source: int) -> Iterator[Bucket]:
        """Yields the buckets that a row's substitutes come from: its own, and then others whose pictures can be fitted.

        With `Source(rows=)` a source's rows stay its own, so only its part of each bucket counts.
        """
        buckets = self.arrangement.buckets
        shapes = [candidate.shape for candidate in buckets]
        fitting = (index for field in self.fields for index in field.stand_ins(shapes[bucket], shapes))
        for index in itertools.chain([bucket], (index for index in fitting if index != bucket)):
            yield buckets[index].parts[source] if self.arrangement.rows else buckets[index]

    def file_versions(self, slots: Slots, settled: int) -> list[Any]:
        """Returns a value that differs once any of these rows' loose files has changed.

        `settled` is a time from `settled_before`, and must be the same for two values that are compared.
        """
        file_slots = dict.fromkeys(slot for table in self.catalog.tables for slot in table.files)
        with_captions = [*file_slots, None]  # None stands for the caption files.
        paths = [path for slot in with_captions for path in self.catalog.loose_files(slots.samples, slot)]
        return versions(paths, settled)

    def _attempt(self, slots: Slots, arrays: Arrays) -> Rows:
        """Has every field fill the rows once, and returns them with their failures."""
        rows = self.rows(slots, arrays)
        arrays["key"][:] = self.catalog.keys(slots.samples)
        arrays["valid"][:] = slots.valid
        arrays[MARKS][:] = False
        if self.details:
            arrays["source_index"][:] = rows.sources
        if self._has_unusable_rows:
            _fail_unusable(rows)
        for field in self.fields:
            field.fill(rows)
        return rows

    def _replace(self, rows: Rows, row: int) -> None:
        """Fills a failed row from the first substitute that is not damaged. Any other failure is raised.

        The substitute takes over the row's seed, and so its random draws.
        """
        slots = rows.slots[row : row + 1]
        arrays = {name: array[row : row + 1] for name, array in rows.arrays.items()}
        candidates = self._substitutes(slots)
        sample = slots.samples.item()
        failure = rows.failures.get(row)
        passed_over: list[Damage] = []
        rows.arrays[_DAMAGE][row] = passed_over
        while failure is not None:
            if not isinstance(failure, DamagedContent):
                _, table, table_row = self.catalog.find(sample)
                raise naming_sample(table, table_row, failure)
            passed_over.append(Damage(sample, self._label(sample), failure))
            if not self.substitute:
                break
            sample = next(candidates, None)
            if sample is None:
                raise no_substitute(passed_over)
            tried = self._attempt(dataclasses.replace(slots, samples=np.array([sample])), arrays)
            rows.stats.add(tried.stats)
            failure = tried.failures.get(0)
        rows.mark("replaced", row)
        rows.arrays["valid"][row] &= self.substitutes_are_valid

    def _substitutes(self, one_row: Slots) -> Iterator[int]:
        """Returns the samples that may stand in for a row's, in the order that they are tried."""
        sample = one_row.samples.item()
        source, _, _ = self.catalog.find(sample)
        buckets = self.substitute_buckets(one_row.bucket, source)
        if self.substitute == "next":
            candidates = onward_from(sample, next(buckets).samples)
        else:
            candidates = in_hashed_order(one_row.seeds.item(), buckets)
        others = (other for other in candidates if other != sample and other not in self.excluded)
        return itertools.islice(others, MAX_SUBSTITUTES)

    def _label(self, sample: int) -> str:
        """Returns how reports name a sample."""
        source, table, row = self.catalog.find(sample)
        return self.catalog.label(source, table.keys[row])

    def _is_known_loss(self, sample: int) -> bool:
        """Whether a sample was reported and counted at the start. A drop-in keeps an item for an unusable record."""
        _, table, row = self.catalog.find(sample)
        return row in table.unusable

    def _report(self, damage: Damage) -> None:
        """Notes a sample that was replaced, and warns of it the first time."""
        if not self.substitute:
            return
        self.damaged_samples.add(damage.sample)
        if damage.label not in self.damaged:
            self.damaged[damage.label] = str(damage.problem)
            message = f"replacing a damaged sample: {damage.problem}"
            warn_of_case(len(self.damaged), message, "damaged samples (see loader.damaged)")

    @contextlib.contextmanager
    def _guarding_draws(self, slots: Slots, is_alone: bool) -> Iterator[None]:
        """Has a user's code draw from seeded global generators where it can, and stops if that code does not repeat."""
        if not self.runs_user_code:
            yield
            return
        states_before = None if is_alone else global_states()
        with borrowed_global_generators() if is_alone else contextlib.nullcontext():
            yield
            self._repeatability.check(self._digests_by_user_code, slots, states_before)

    def _digests_by_user_code(self, slots: Slots) -> Digests:
        """Makes anew, with no cache, the entries that a user's code has a part in, and returns their digests."""
        plain = self.plain()
        fields = [field for field in plain.fields if field.runs_user_code or (self._reads_by_user_code and field.files)]
        builder = dataclasses.replace(plain, fields=fields)
        _, arrays = builder.empty(slots)
        return digests_of_rows(builder._attempt(slots, arrays))


def _fail_unusable(rows: Rows) -> None:
    """Fails the rows whose samples were found to be unusable at the start."""
    for row in range(len(rows)):
        _, table, table_row = rows.pick(row)
        if table_row in table.unusable:
            path, reason = table.unusable[table_row]
            rows.fail(row, DamagedContent(reason, table.locate(path)))


def _move_filler_last(arrays: Arrays) -> None:
    """Reorders a batch's rows so that the valid ones come first."""
    valid = arrays["valid"]
    has_valid_after_filler = (valid[1:] > valid[:-1]).any()
    if has_valid_after_filler:
        order = np.argsort(~valid, kind="stable")
        for array in arrays.values():
            array[:] = array[order]
