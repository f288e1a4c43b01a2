"""`Loader`: a source, settings and a device, put together."""

from __future__ import annotations

import logging
import os
from collections import Counter
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Sized, Union

import torch

from loaders import checks
from loaders.building.build import build
from loaders.building.exclusion import checked_keys
from loaders.building.recipe import Recipe
from loaders.cache.prepare import Preparable
from loaders.cache.settings import Cache
from loaders.devices.select import is_accelerator, select_device
from loaders.errors import SettingError
from loaders.fields.value import Value
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.draws import warn_of_global_draws
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.transform import Transform
from loaders.parallel.cpus import checked_workers
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.plan.steps import Position
from loaders.running.budget import ErrorBudget
from loaders.running.builder import Batch
from loaders.running.cursor import Cursor
from loaders.running.feed import Ranks, given_ranks
from loaders.running.groups import ranks_in
from loaders.sources.captions import Captions
from loaders.sources.index import Skipped
from loaders.sources.reasons import summarize
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import text_encoders

log = logging.getLogger("loaders")

_OneSource = Union[str, "os.PathLike[str]", Source, Sized]

_MANY_TRUNCATED, _ENOUGH_CAPTIONS = 0.1, 200  # The share is judged after so many, or after an epoch.
_RESTARTS_TO_WARN, _PEEKS_TO_WARN = 2, 4


class SourceSummary(NamedTuple):
    layout: str
    samples: int
    notes: tuple[str, ...]


class Loader(Preparable):
    """Iterates one epoch of batches: dicts of "image", "caption", "key", "valid", "tokens" and more.

    It is not a torch DataLoader, because accelerate would shard one a second time. See docs/loader.md.
    """

    def __init__(
        self,
        source: _OneSource | Sequence[_OneSource] | RandomData,
        batch_size: int,
        *,
        image_size: int | tuple[int, int] = 256,
        buckets: bool | Sequence[tuple[int, int]] | Buckets = False,
        packs: Packs | None = None,
        split: Split | None = None,
        dtype: str | torch.dtype = "float32",
        value_range: tuple[float, float] = UNIT_RANGE,
        crop: Crop = Crop(),
        transform: Transform | None = None,
        decoding: Decoding = Decoding(),
        errors: ErrorBudget = ErrorBudget(),
        tokenizer: Any = None,
        text_len: int | Mapping[str, int] = 77,
        captions: Captions | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        workers: int | None = None,
        processes: bool = False,
        cache: str | os.PathLike[str] | Cache | None = None,
        device: Any = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        fixed: bool = False,
        exclude: Iterable[str] | None = None,
    ) -> None:
        checks.instance("crop", crop, Crop)
        checks.instance("decoding", decoding, Decoding)
        checks.instance("errors", errors, ErrorBudget)
        for name, value, kind in (("captions", captions, Captions), ("packs", packs, Packs), ("split", split, Split)):
            if value is not None:
                checks.instance(name, value, kind)
        if transform is not None and not callable(transform):
            raise SettingError(f"transform must be callable, not {transform!r}")
        accelerator = device if is_accelerator(device) else None
        recipe = Recipe(
            batch_size=checks.whole_number("batch_size", batch_size),
            workers=checked_workers("workers", workers, checks.switch("processes", processes)),
            processes=processes,
            ranks=_ranks(given_ranks(rank, world_size), group, accelerator),
            shuffle=checks.truth("shuffle", shuffle),
            drop_last=checks.truth("drop_last", drop_last),
            fixed=checks.truth("fixed", fixed),
            size=Size(*checks.image_size("image_size", image_size)),
            pixels=PixelFormat.parse(dtype, value_range),
            buckets=Buckets.parse(buckets),
            packs=packs,
            split=split,
            crop=crop,
            transform=transform,
            decoding=decoding,
            errors=errors,
            stops_if_mostly_damaged=True,
            exclude=checked_keys(() if exclude is None else exclude),
            captions=captions,
            device=select_device(device if accelerator is None else accelerator.device),
            encoders=text_encoders(tokenizer, text_len),
            text_len=text_len,
            cache=Cache.parse(cache),
        )
        self._device, self._has_files = recipe.device, not isinstance(source, RandomData)
        self._device.check_shapes(recipe.buckets, packs)
        self._unchecked_transform = transform is not None and not (processes and recipe.workers)
        self._cursor = Cursor(build(source, recipe), seed)
        self._warned_batch: int | None = None
        self._warn_of_starved_buckets()
        self._knows_all_ranks = world_size is None and (group is not None or accelerator is not None)
        self._is_fixed = recipe.fixed
        self._left_at: list[int] = []  # the steps at which the current epoch was left and begun again
        self._warns_of_restarts, self._warns_of_truncation = not recipe.fixed, True
        self._forever_at: Position | None = None
        self._is_accelerated = accelerator is not None
        if accelerator is not None:
            from loaders.devices.accelerated import drop_filler_when_gathering

            drop_filler_when_gathering(accelerator)
            if not recipe.fixed:  # It has nothing worth restoring, and may be built after a checkpoint is loaded.
                accelerator.register_for_checkpointing(self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._warn_of_starved_buckets()  # the ranks may be known only now
        batches = self._cursor.deliver(self._device.epoch)
        if self._unchecked_transform:
            self._unchecked_transform = False
            batches = warn_of_global_draws(batches)
        if self._is_accelerated:
            from loaders.devices.accelerated import shown_to_accelerate

            batches = shown_to_accelerate(batches, self._cursor)
        return self._watched(batches)

    def forever(self) -> Iterator[dict[str, Any]]:
        """Epoch after epoch, with no gap in prefetch. Called again, it goes on where the last such iterator stopped."""
        if self._cursor.position == self._forever_at and self._cursor.position.step:
            self._cursor.move_to(self._cursor.position)
        while True:
            for batch in self:
                self._forever_at = self._cursor.position
                yield batch

    def load_state_dict(self, state: Mapping[str, Any], on_change: str = "error") -> None:
        """The next iteration starts at the saved step. See docs/resume.md for what `on_change` allows."""
        if self._is_fixed and on_change == "continue":
            raise SettingError(
                'with fixed=True all passes are alike, so none can go on after a change; use "next_epoch"'
            )
        super().load_state_dict(state, on_change)

    @property
    def sampler(self) -> Preparable:
        """For trainers that call `loader.sampler.set_epoch`."""
        return self

    @property
    def sources(self) -> list[SourceSummary]:
        """For each source: its layout, its usable samples, and what was inferred about it."""
        indexes = self._cursor.feed.builder.catalog.indexes if self._has_files else ()
        return [SourceSummary(index.layout, index.count, index.notes) for index in indexes]

    @property
    def samples(self) -> int:
        """How many samples take part over all ranks, each counted once, whatever its repeats.

        It takes the place of `len(dataset)`, since `len(loader)` counts steps.

        Example:
            ```python
            from loaders import Loader, Split, demo_folder

            loader = Loader(demo_folder(), 8, split=Split("train", 0.1))
            print(f"{loader.samples} samples, in {len(loader)} steps")
            ```
        """
        return len(self._cursor.feed.builder.arrangement.samples())

    @property
    def buckets(self) -> dict[tuple[int, ...], int]:
        """(height, width), or a latent's shape -> the samples that it holds, each counted once."""
        counts: Counter[tuple[int, ...]] = Counter()
        for bucket in self._cursor.feed.builder.arrangement.buckets:
            counts[tuple(bucket.shape) if isinstance(bucket.shape, Size) else bucket.shape[0][1:]] += len(
                bucket.samples
            )
        return dict(counts)

    @property
    def classes(self) -> dict[str, list[str]]:
        """Batch entry -> the names of its classes, in the order of their numbers."""
        values = (field for field in self._cursor.feed.builder.fields if isinstance(field, Value))
        return {value.name: list(value.classes) for value in values if value.classes}

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """(path, reason) for each file that was found but is in no epoch."""
        return (*self._cursor.feed.builder.skipped, *self._starved())

    @property
    def damaged(self) -> dict[str, str]:
        """Key -> the file and the cause, for each damaged sample that this rank has met so far."""
        return dict(self._cursor.feed.builder.damaged)

    def _watched(self, batches: Iterator[Batch]) -> Iterator[dict[str, Any]]:
        before = self._cursor.position
        for count, batch in enumerate(batches):
            now, stats = self._cursor.position, self._cursor.stats
            is_last = now.epoch != before.epoch
            if not count:
                self._note_start(before.step if now.step == 1 and not is_last else 0)
            if stats.truncated > _MANY_TRUNCATED * stats.samples and (is_last or stats.samples >= _ENOUGH_CAPTIONS):
                self._warn_of_truncation()
            yield batch.as_dict()

    def _note_start(self, left_at: int) -> None:
        """`left_at` is the step that this epoch had reached, if it has now begun again."""
        self._left_at = [*self._left_at[-_PEEKS_TO_WARN:], left_at] if left_at else []
        times = len(self._left_at)
        if self._warns_of_restarts and (
            times >= _PEEKS_TO_WARN or sum(step > 1 for step in self._left_at) >= _RESTARTS_TO_WARN
        ):
            self._warns_of_restarts = False
            log.warning(
                "epoch %d was left early %d times, after at most %d of its %d steps, and each new loop gives the same "
                "batches again. To go on instead, iterate loader.forever(), or call loader.set_epoch() with a new "
                "number before each loop; for validation, pass fixed=True",
                self.epoch, times, max(self._left_at), len(self),
            )  # fmt: skip

    def _warn_of_truncation(self) -> None:
        if self._warns_of_truncation:
            self._warns_of_truncation, stats = False, self.stats
            log.warning(
                "%.0f%% of the captions so far (%d of %d) are longer than text_len and were truncated; raise text_len "
                "if the model allows, or shorten them. loader.stats.truncated keeps the count",
                100 * stats.truncated / stats.samples, stats.truncated, stats.samples,
            )  # fmt: skip

    def _starved(self) -> list[Skipped]:
        catalog, starved = self._cursor.feed.builder.catalog, self._cursor.feed.plan.starved()
        reason = "its bucket does not fill one step, and drop_last is set"
        return [Skipped(catalog.label(n, index.names[row]), reason) for n, index, row in catalog.find_all(starved)]

    def _warn_of_starved_buckets(self) -> None:
        global_batch = self._cursor.feed.plan.global_batch
        if global_batch != self._warned_batch and (starved := self._starved()):
            log.warning("with a global batch of %d, no epoch holds %s", global_batch, summarize(starved))
        self._warned_batch = global_batch


def _ranks(given: Ranks | None, group: Any, accelerator: Any) -> Ranks | None:
    if group is not None:
        if given:
            raise SettingError("give group, or rank and world_size, but not both")
        return ranks_in(group)
    if given or accelerator is None:
        return given
    from loaders.devices.accelerated import data_parallel_ranks

    return data_parallel_ranks(accelerator)
