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
from loaders.cache.settings import Cache
from loaders.devices.select import is_accelerator, select_device
from loaders.errors import SettingError
from loaders.fields.value import Value
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.transform import Transform
from loaders.parallel.cpus import checked_workers
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.resume.cursor import Cursor
from loaders.resume.saver import ON_CHANGE
from loaders.running.batch import Batch
from loaders.running.budget import ErrorBudget
from loaders.running.collating import Collate
from loaders.running.groups import process_group, ranks_in
from loaders.running.ranks import Ranks, given_ranks
from loaders.sources.account import Skipped, summarize
from loaders.sources.captions import Captions
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import text_encoders
from loaders.trainers import checkpoints
from loaders.trainers.driven import Driven

log = logging.getLogger("loaders")

_OneSource = Union[str, "os.PathLike[str]", Source, Sized]

_MANY_TRUNCATED = 0.1
_ENOUGH_CAPTIONS = 200  # The share that is truncated is judged after so many, or after an epoch.


class SourceSummary(NamedTuple):
    """What `Loader.sources` tells of one source."""

    layout: str
    samples: int
    notes: tuple[str, ...]


class Loader(Driven):
    """Reads a dataset and gives batches for training, one epoch in each `for` loop.

    The same data, settings and seed give the same batches with any number of workers, and a restored loader goes on
    with exactly the next one. `len(loader)` is the number of batches in a whole epoch. After a loop that is left early,
    the next is a new epoch, but once in each epoch a look at the first batch is free. A new loop ends any older one.

    On several ranks, each loader already takes only its own share. It is not a torch `DataLoader`, so that accelerate
    does not divide it a second time, but it has the attributes that trainers read from one.
    Warnings go to the logger named `loaders`.

    Example:
        ```python
        from loaders import Crop, Loader, demo_folder

        loader = Loader(demo_folder(), batch_size=32, image_size=64, tokenizer="simple", crop=Crop(flip=0.5))
        for batch in loader:
            assert batch["image"].shape == (32, 3, 64, 64)
            assert batch["tokens"].shape == (32, 77)

        loader.sampler.set_epoch(3)
        assert len(loader.dataset) == loader.num_samples == 512
        assert len(loader.batch_sampler) == loader.num_batches == 16
        assert (loader.batch_size, loader.drop_last, loader.epoch) == (32, False, 3)
        ```

    A batch is a dict that belongs to you and is never overwritten. With B rows, it holds these entries:

    | Entry | Value |
    |---|---|
    | `image` | A contiguous (B, 3, H, W) RGB tensor. A `Source` can name other images, masks or latents |
    | `caption` | The chosen captions, as a list of strings |
    | `caption_dropped` | bool (B,), true where caption dropout emptied the caption |
    | `tokens`, `attention_mask` | int64 (B, `text_len`), or dicts of them. They need a `tokenizer` |
    | `key` | Each sample's name. By default it is the image's path within its source, with forward slashes |
    | `source_index` | int64 (B,), the position of each row's source in the list of sources |
    | `original_size`, `crop_offset`, `target_size` | int64 (B, 2), as SDXL takes them. Absent with a `transform` |
    | `valid` | bool (B,), false for the repeats that fill up a partial batch. Those rows come last |
    | Others | A source's `columns`, and the results of a cache's encoders |

    Args:
        source: The data: the path of a folder, a manifest or shards; records, such as a `datasets.Dataset`; a `Source`;
            or a list of these, which are mixed. `GeneratedData` and `SyntheticData` need no files.
        batch_size: The number of samples in each rank's batch. With `packs` it counts packs. On an IPU it is the
            micro-batch, which the Options multiply.
        image_size: The side of a square, or (height, width). With buckets, it sets their area. With None, each
            picture arrives at its own size, in a list. A column of lists then gives each row a list, perhaps empty.
        buckets: Batches pictures of like shape together, so that little is cropped away. Give True for generated sizes,
            a list of (height, width), or a `Buckets`.
        packs: A `Packs`, which lets a batch hold more pictures the smaller they are.
        split: A `Split`, which keeps only the training part or the validation part.
        dtype: The pixels' type: "float32", "float16", "bfloat16" or "uint8", or that torch dtype. The default is
            float32. With `image_size=None` and a `collate_fn` it is uint8, as processors take it, unless you also set
            `value_range`, `normalize` or a `transform`.
        value_range: The floats that black and white become, such as (-1, 1). The default is (0, 1). It cannot be set
            for uint8, which is always 0 to 255.
        normalize: (mean, std), each one number or one for each channel. Pixels in 0 to 1 become (pixel - mean) / std,
            as with torchvision's `Normalize`. It cannot go with `value_range` or uint8, and masks are left alone.
        crop: A `Crop`. The default keeps the centre and never flips.
        transform: Your own function, which gets the whole upright picture as a PIL RGB image and returns a PIL image or
            a (3, H, W) tensor. That is then cropped and resized, unless it has the right size and the crop is the
            default. Floats are not clipped. With a `value_range` or `normalize` they must lie in 0 to 1. Its random
            draws repeat and resume exactly, but those from `random` and NumPy need `processes=True`, and otherwise stop
            the run. It runs on several threads at once, and is several times slower than a `Crop`.
        decoding: A `Decoding`, which sets the background colour, the use of colour profiles and the pixel limit.
        errors: An `ErrorBudget`, which says how many lost samples stop the run. Until then, another sample takes a
            damaged one's row.
        tokenizer: "clip" for CLIP's BPE with its start and end ids, as open_clip gives them; "simple" for the same
            without those, as DALL-E takes it; the path of a YouTokenToMe model; a Hugging Face tokenizer; or any object
            whose `encode(text)` gives ids. A dict of name -> tokenizer gives a dict of tokens.
        text_len: The length that tokens are padded or cut to. With several tokenizers it may be a dict too. The default
            is the tokenizer's own limit, or 77 if it states none. If that limit is above 512, you must choose.
            "longest" pads to each batch's longest caption, and cuts only at the tokenizer's limit.
        captions: A `Captions`. By default, the layout's rule chooses among a file's lines, and a caption that is too
            long is cut.
        collate_fn: Your own function, which gets a batch's rows as a list of dicts, and returns the batch. The tensors
            in what it returns go to the device. It runs on a worker, with the same rules for random draws as a
            `transform`. Threads take turns in it, so pass `processes=True` if it is slow.
        shuffle: Whether each epoch has a new random order.
        seed: It decides the order, the captions, the crops and the flips. All ranks must have the same one.
        drop_last: Whether to drop each bucket's last, partial batch. Otherwise that batch is short on one CPU or GPU,
            and is filled with repeats on several ranks or an IPU.
        workers: The number of threads or processes that load. The default is this rank's share of the CPUs, and at most
            32 threads. With 0, the calling thread does the work. It never changes the data.
        processes: Whether the workers are processes. Choose them for a transform written in Python, a training loop
            that runs much Python, or more than about 20 workers. Unless multiprocessing forks, the transform and the
            tokenizer must be picklable, and the script needs an `if __name__ == "__main__":` guard.
        cache: A folder in which to keep resized pictures for later epochs and runs, or a `Cache`.
        device: Where batches arrive: "cpu", "cuda", "cuda:N", another torch device such as "mps", "ipu" or a
            `poptorch.Options`. An accelerate `Accelerator` gives its device and its ranks, and saves the loader in its
            checkpoints.
        rank: This process's number among the ranks that share the data. By default it comes from `group`, the
            accelerator, the poptorch Options, `torch.distributed` or the launcher's environment variables.
        world_size: The number of those ranks, found in the same way. Give both or neither, or `world_size=1` alone for
            a loader that sees everything.
        group: The data-parallel process group or device mesh, where several ranks share one model and must get the same
            batches. It cannot go with `rank` and `world_size`.
        fixed: Whether every pass gives the same batches, with the same captions, crops and flips, as for validation.
        exclude: The keys of samples to leave out, or their files' paths. At least one must match. Other samples take
            their rows, so nothing else moves and saved state still fits.
        on_change: The default of `load_state_dict`'s argument of that name, for trainers that call it themselves.

    `shuffle`, `drop_last` and `fixed` also take words such as "false", as config files give them.

    Raises:
        SettingError: An argument cannot be used, or cannot go with another. In a loop: ranks differ in seed, data or
            position.
        DatasetError: The dataset is missing or has no usable sample, or too many samples are damaged.
        DeviceError: The device is absent. The loader never falls back to another.
        StorageError: A file cannot be read, even after retries.
        SampleError: During an epoch, your own code raised on a sample, or a caption that may not be cut is too long.
    """

    def __init__(
        self,
        source: _OneSource | Sequence[_OneSource] | RandomData,
        batch_size: int,
        *,
        image_size: int | tuple[int, int] | None = 256,
        buckets: bool | Sequence[tuple[int, int]] | Buckets = False,
        packs: Packs | None = None,
        split: Split | None = None,
        dtype: str | torch.dtype | None = None,
        value_range: tuple[float, float] = UNIT_RANGE,
        normalize: tuple[float | Sequence[float], float | Sequence[float]] | None = None,
        crop: Crop = Crop(),
        transform: Transform | None = None,
        decoding: Decoding = Decoding(),
        errors: ErrorBudget = ErrorBudget(),
        tokenizer: Any = None,
        text_len: int | str | Mapping[str, int | str] | None = None,
        captions: Captions | None = None,
        collate_fn: Collate | None = None,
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
        on_change: str = "error",
    ) -> None:
        checks.instance("crop", crop, Crop)
        checks.instance("decoding", decoding, Decoding)
        checks.instance("errors", errors, ErrorBudget)
        for name, value, kind in (("captions", captions, Captions), ("packs", packs, Packs), ("split", split, Split)):
            if value is not None:
                checks.instance(name, value, kind)
        for name, function in (("transform", transform), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise SettingError(f"{name} must be callable, not {function!r}")
        is_for_processor = image_size is None and collate_fn is not None and transform is None
        pixels = _pixel_format(dtype, value_range, normalize, is_for_processor)
        accelerator = device if is_accelerator(device) else None
        ranks, peers = _ranks(given_ranks(rank, world_size), group, accelerator)
        recipe = Recipe(
            batch_size=checks.whole_number("batch_size", batch_size, limit=checks.MAX_ROWS),
            workers=checked_workers("workers", workers, checks.switch("processes", processes)),
            processes=processes,
            ranks=ranks,
            shuffle=checks.truth("shuffle", shuffle),
            drop_last=checks.truth("drop_last", drop_last),
            fixed=checks.truth("fixed", fixed),
            size=None if image_size is None else Size(*checks.image_size("image_size", image_size)),
            pixels=pixels,
            buckets=Buckets.parse(buckets),
            packs=packs,
            split=split,
            crop=crop,
            transform=transform,
            decoding=decoding,
            errors=errors,
            exclude=checked_keys(() if exclude is None else exclude),
            captions=captions,
            device=select_device(device if accelerator is None else accelerator.device),
            encoders=text_encoders(tokenizer, text_len),
            text_len=text_len,
            cache=Cache.parse(cache),
            collate=collate_fn,
        )
        self._is_fixed = recipe.fixed
        self._on_change = self._checked_on_change(on_change)
        self._device = recipe.device
        self._has_files = not isinstance(source, RandomData)
        self._device.check_shapes(recipe.buckets, packs)
        self.batch_size = recipe.batch_size
        self._own_feed = build(source, recipe)
        self._cursor = Cursor(self._own_feed, seed, peers)
        self._warned_batch: int | None = None
        self._warn_of_starved_buckets()
        self._knows_all_ranks = world_size is None and (group is not None or accelerator is not None)
        self._warns_of_truncation = not any(encoder.is_at_limit for encoder in recipe.encoders.values())
        self._is_accelerated = accelerator is not None
        if accelerator is not None:
            self._join(accelerator)

    def forever(self) -> Iterator[Any]:
        """Yields batches epoch after epoch, with no wait between epochs.

        Called again, it goes on where the last such iterator stopped. It also resumes exactly from saved state.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 128, image_size=32)  # An epoch has 4 batches.
            for step, batch in zip(range(6), loader.forever()):
                ...
            assert loader.epoch == 1
            ```
        """
        return self._forever(self._followed_driver())

    def load_state_dict(self, state: Mapping[str, Any], on_change: str | None = None) -> None:
        """Makes the next loop start with the batch after the last one that was delivered when `state` was saved.

        The skipped batches are not read, and the saved seed replaces the loader's. The number of ranks may differ, as
        long as `batch_size` times `world_size` is the same. Edits to files' contents or to a transform go unnoticed.

        Args:
            state: What `state_dict()` returned, on any rank.
            on_change: What to do if the samples or the settings have changed. "error" refuses. "continue" goes on with
                the samples that this epoch has not yet seen, and cannot go with `fixed`. "next_epoch" starts the next
                epoch. The default is the loader's own `on_change`.

        Raises:
            StateError: The state is damaged or does not fit. The message says what differs, and the loader stays as it
                was.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 8)
            batches = iter(loader)
            next(batches)
            state = loader.state_dict()

            resumed = Loader(demo_folder(), 8)
            resumed.load_state_dict(state)
            assert next(iter(resumed))["key"] == next(batches)["key"]
            ```
        """
        self._cursor.load(state, self._checked_on_change(self._on_change if on_change is None else on_change))
        checkpoints.take_over(self, state)

    @property
    def sources(self) -> list[SourceSummary]:
        """For each source: its `layout`, the number of its usable `samples`, and `notes` on what was inferred.

        The number is from before any split, and does not count repeats.

        Example:
            ```python
            from loaders import Loader, demo_folder

            (found,) = Loader(demo_folder(), 8).sources
            assert (found.layout, found.samples) == ("sidecar", 512)
            ```
        """
        tables = self._cursor.feed.builder.catalog.tables if self._has_files else ()
        return [SourceSummary(table.layout, table.count, tuple(map(str, table.account.notes))) for table in tables]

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
        """The number of samples of each (height, width), or of each latent shape. Repeats are not counted.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 8, image_size=256, buckets=True)
            assert set(loader.buckets) == {(224, 288), (256, 256), (288, 224)}
            ```
        """
        counts: Counter[tuple[int, ...]] = Counter()
        builder = self._cursor.feed.builder
        for bucket in builder.arrangement.buckets:
            counts[tuple(builder.dimensions(bucket.shape))] += len(bucket.samples)
        return dict(counts)

    @property
    def classes(self) -> dict[str, list[str]]:
        """For each batch entry that holds class numbers, the classes' names in the order of those numbers.

        Example:
            ```python
            from loaders import Loader, Source

            loader = Loader(Source("animals/", columns=["label"]), 2)  # It has the folders cat/ and owl/.
            assert loader.classes == {"label": ["cat", "owl"]}
            ```
        """
        values = (field for field in self._cursor.feed.builder.fields if isinstance(field, Value))
        return {value.name: list(value.classes) for value in values if value.classes}

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """The `path` and the `reason` of each file that was found but is in no epoch.

        The other part of a `Split` is not listed.

        Example:
            ```python
            from loaders import Loader

            for path, reason in Loader("photos/", 8).skipped:
                print(path, reason)
            ```
        """
        return (*self._cursor.feed.builder.skipped, *self._starved())

    @property
    def damaged(self) -> dict[str, str]:
        """The damaged samples that this rank has met so far, as a dict of key -> the file and the cause.

        Other samples took their rows. The keys can be given to a later loader's `exclude`.

        Example:
            ```python
            from loaders import Loader

            loader = Loader("photos/", 8)
            for batch in loader:
                ...
            for key, problem in loader.damaged.items():
                print(key, problem)
            ```
        """
        return dict(self._cursor.feed.builder.damaged)

    def _join(self, accelerator: Any) -> None:
        """Does for this loader what `accelerator.prepare` does for a torch `DataLoader`."""
        from loaders.trainers.accelerated import drop_filler_when_gathering, tell_deepspeed

        drop_filler_when_gathering(accelerator)
        tell_deepspeed(accelerator, self.batch_size, is_for_training=not self._is_fixed)
        # A fixed loader has nothing worth restoring, and may be built after a checkpoint is loaded.
        if not self._is_fixed:
            checkpoints.register(accelerator, self)

    def _checked_on_change(self, on_change: str) -> str:
        if self._is_fixed and on_change == "continue":
            raise SettingError(
                'with fixed=True all passes are alike, so none can go on after a change; use "next_epoch"'
            )
        return checks.one_of("on_change", on_change, ON_CHANGE)

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._cursor.load(state, self._on_change)

    def _batches(self, is_endless: bool) -> Iterator[Batch]:
        self._warn_of_starved_buckets()  # The ranks may be known only now.
        return self._cursor.deliver(self._device.epoch, is_endless)

    def _delivered(self, batches: Iterator[Batch]) -> Iterator[Any]:
        for batch in batches:
            if self._warns_of_truncation:
                self._warn_of_truncation()
            yield batch.delivered()

    def _warn_of_truncation(self) -> None:
        """Warns once if many captions have been cut."""
        stats = self.stats
        steps = self._cursor.meter.totals()["steps"]
        has_whole_epoch = self._cursor.position.step == 0 and steps >= len(self._cursor.feed.plan)
        can_judge = stats.samples >= _ENOUGH_CAPTIONS or has_whole_epoch
        if can_judge and stats.truncated > _MANY_TRUNCATED * stats.samples:
            self._warns_of_truncation = False
            log.warning(
                "%.0f%% of the captions so far (%d of %d) are longer than text_len and were truncated; raise text_len "
                "if the model allows, or shorten them. loader.stats.truncated keeps the count",
                100 * stats.truncated / stats.samples, stats.truncated, stats.samples,
            )  # fmt: skip

    def _starved(self) -> list[Skipped]:
        """Returns the samples that no epoch holds, since their buckets are too small for a step."""
        catalog = self._cursor.feed.builder.catalog
        starved = catalog.find_all(self._cursor.feed.plan.starved())
        reason = "its bucket does not fill one step, and drop_last is set"
        return [Skipped(catalog.label(source, table.keys[row]), reason) for source, table, row in starved]

    def _warn_of_starved_buckets(self) -> None:
        global_batch = self._cursor.feed.plan.global_batch
        if global_batch != self._warned_batch and (starved := self._starved()):
            log.warning("with a global batch of %d, no epoch holds %s", global_batch, summarize(starved))
        self._warned_batch = global_batch


def _pixel_format(dtype: Any, value_range: Any, normalize: Any, is_for_processor: bool) -> PixelFormat:
    """Returns the pixels' format. A processor gets bytes by default, as it would take floats in 0..1 for near black."""
    if dtype is not None:
        return PixelFormat.parse(dtype, value_range, normalize)
    pixels = PixelFormat.parse("float32", value_range, normalize)
    return pixels.as_bytes() if is_for_processor and not pixels.scaling else pixels


def _ranks(given: Ranks | None, group: Any, accelerator: Any) -> tuple[Ranks | None, Sequence[int]]:
    """Returns this loader's ranks if the arguments tell them, and the global ranks that must agree with it."""
    if group is not None:
        if given:
            raise SettingError("give group, or rank and world_size, but not both")
        group = process_group(group)
        return ranks_in(group), torch.distributed.get_process_group_ranks(group)
    if given or accelerator is None:
        return given, ()
    from loaders.trainers.accelerated import data_parallel_ranks

    return data_parallel_ranks(accelerator), range(accelerator.num_processes)
