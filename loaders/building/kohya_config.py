"""Turns a kohya dataset TOML into a source and a sample table for each of its subsets."""

from __future__ import annotations

import dataclasses
import itertools
import math
import posixpath
from typing import Any, Mapping, NamedTuple

from loaders.building.kohya_toml import CAPTION_KEYS, Settings, read_datasets
from loaders.checks import image_size, number, one_of, whole_number
from loaders.errors import DatasetError, SettingError
from loaders.images.crop import Crop
from loaders.plan.buckets import Buckets
from loaders.sources.account import log
from loaders.sources.captions import Captions
from loaders.sources.columns import Columns, typed
from loaders.sources.layouts.kohya import IS_REG
from loaders.sources.layouts.kohya_subsets import folder_subset, metadata_subset, sides_of
from loaders.sources.picture import INTERPOLATIONS, Picture
from loaders.sources.select.filters import meets
from loaders.sources.select.lookup import SPLIT
from loaders.sources.source import Source
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import existing_file
from loaders.storage.urls import is_url

# kohya's names that differ from ours.
_INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic", "area": "bilinear", "box": "bilinear"}


class Subset(NamedTuple):
    """One subset, with its samples listed."""

    source: Source
    table: SampleTable


def is_config(source: Source) -> bool:
    """Whether a source is a kohya dataset TOML."""
    return source.layout is None and source.name.lower().endswith(".toml") and not is_url(source.name)


def read_config(base: Source, captions: Captions, crop: Crop, batch_size: int) -> list[Subset]:
    """Returns the subsets of the file `base`. Their settings replace those of `base`, `captions` and `crop`."""
    path = existing_file(base.path)
    for name in ("images", "masks", "latents", "text", "root", "weight", "rows"):
        if getattr(base, name) is not None:
            raise SettingError(f"{path} lists its own folders and their shares, so Source.{name} cannot apply to it")
    if not base.pictures:
        raise SettingError(f'{path} lists pictures, so a FileType needs a place beside them, such as "{{stem}}.wav"')
    datasets = read_datasets(path, base.encoding, batch_size)
    # All sources must give the same entries, so a key that is set in any subset has an effect on each.
    keys_in_use: set[str] = set()
    for settings in itertools.chain.from_iterable(datasets):
        keys_in_use.update(key for key, value in settings.values.items() if value)
    base = dataclasses.replace(base, captions=base.captions or captions, crop=base.crop or crop)
    subsets = [subset for dataset in datasets for subset in _open_dataset(dataset, base, keys_in_use)]
    if not subsets:
        raise DatasetError(f"{path} has no subset to use; each is a [[datasets.subsets]] with an image_dir")
    with_samples = [subset for subset in subsets if _count_samples(subset.table, base)]
    return with_samples or subsets  # If none has any, opening them says why.


def _open_dataset(dataset: list[Settings], base: Source, keys_in_use: set[str]) -> list[Subset]:
    """Returns one dataset's subsets, without those that have no repeats or that repeat an earlier one's path."""
    subsets = []
    are_reg = []
    seen_paths = set()
    for settings in dataset:
        try:
            path = settings.path("metadata_file") or settings.path("image_dir")
            if not path:
                raise SettingError("it has no image_dir")
            if path in seen_paths:
                log.warning("%s is left out, as in kohya, since its dataset has %s already", settings.where, path)
            elif settings.whole_number("num_repeats", 1, 0):
                seen_paths.add(path)
                source = _source(settings, base, keys_in_use)
                table = _table(settings, source, keys_in_use)
                subsets.append(Subset(dataclasses.replace(source, path=table.root), table))
                are_reg.append(settings.is_on(IS_REG))
        except (SettingError, DatasetError) as error:
            raise DatasetError(f"{settings.where}: {error}") from error
    return _balanced(subsets, are_reg, base)


def _balanced(subsets: list[Subset], are_reg: list[bool], base: Source) -> list[Subset]:
    """Repeats the subsets for regularisation so that, as in kohya, an epoch holds as many of them as of the others."""
    totals = {True: 0.0, False: 0.0}  # an epoch's pictures, by whether they are for regularisation
    for (source, table), is_reg in zip(subsets, are_reg):
        totals[is_reg] += _count_samples(table, base) * source.repeats
    balanced = []
    for (source, table), is_reg in zip(subsets, are_reg):
        if is_reg and all(totals.values()):
            source = dataclasses.replace(source, repeats=source.repeats * totals[False] / totals[True])
        balanced.append(Subset(source, table))
    return balanced


def _count_samples(table: SampleTable, base: Source) -> int:
    """Counts the samples in the splits that the user asks for."""
    splits = table.columns.find(SPLIT) if table.columns else None
    condition = base.where.get(SPLIT) if isinstance(base.where, Mapping) else None
    if not splits or (base.held_out and condition is None):
        return table.count
    is_asked_for = meets(typed(splits.texts()), condition or "train")
    return int((table.is_usable() & is_asked_for).sum())


def _table(settings: Settings, source: Source, keys_in_use: set[str]) -> SampleTable:
    """Lists a subset's samples, with the columns and masks that the file's settings bring."""
    assert source.captions is not None
    folder = settings.path("image_dir")
    if metadata := settings.path("metadata_file"):
        table = metadata_subset(metadata, folder, source.captions.separator, source.encoding)
    else:
        table = folder_subset(str(folder), settings.text("caption_extension"), settings.text("class_tokens"))
    table.layout = "kohya"
    table.lines = "random" if source.captions.wildcards else "first"
    if "alpha_mask" in keys_in_use and not settings.is_on("alpha_mask"):
        table.files["mask"] = Strings([""] * len(table))
    if IS_REG in keys_in_use:
        _add_column(table, IS_REG, [settings.is_on(IS_REG)] * len(table))
    if "validation_split" in keys_in_use:
        share = number("validation_split", settings.values.get("validation_split", 0), 0, 1)
        seed = settings.whole_number("validation_seed", 0, 0)
        if settings.is_on(IS_REG) and share < 1:  # Regularisation pictures are held out only with their whole dataset.
            share = 0
        _add_column(table, SPLIT, sides_of(table, share, seed))
    return table


def _add_column(table: SampleTable, name: str, cells: list[Any]) -> None:
    if not table.columns:
        table.columns = Columns(table.root, len(table), {}, table.first_path)
    table.columns.put(name, cells)


def _source(settings: Settings, base: Source, keys_in_use: set[str]) -> Source:
    """Returns `base` with a subset's settings."""
    images: Any = None
    if conditioning := settings.path("conditioning_data_dir"):
        images = {"image": Picture(), "conditioning": posixpath.join(conditioning, "{stem}.*")}
    size = base.image_size
    if "resolution" in settings.values:
        width, height = image_size("resolution", settings.values["resolution"])
        size = (height, width)
    columns = dict(base.columns_by_name)
    if IS_REG in keys_in_use:
        columns[IS_REG] = IS_REG
    has_buckets = settings.is_on("enable_bucket")
    return dataclasses.replace(
        base,
        images=images,
        masks=Picture(channel="alpha", optional=True) if "alpha_mask" in keys_in_use else None,
        captions=_captions(settings, base.captions or Captions()),
        repeats=base.repeats * settings.values.get("num_repeats", 1),
        columns=columns,
        crop=_crop(settings, base.crop),
        image_size=size,
        buckets=_buckets(settings, size) if has_buckets else settings.values.get("enable_bucket", base.buckets),
    )


def _crop(settings: Settings, crop: Crop) -> Crop:
    """Returns the crop with a subset's settings."""
    changes: dict[str, Any] = {}
    if "flip_aug" in settings.values:
        changes["flip"] = 0.5 if settings.is_on("flip_aug") else 0.0
    if settings.is_on("random_crop"):
        changes.update(random=True, jitter=0, scale=None, ratio=(1, 1), stretch=False)
    if name := settings.text("resize_interpolation"):
        changes["interpolation"] = one_of("resize_interpolation", _INTERPOLATIONS.get(name, name), INTERPOLATIONS)
    return dataclasses.replace(crop, **changes)


def _captions(settings: Settings, rules: Captions) -> Captions:
    """Returns the rules for captions with a subset's settings."""
    changes = {}
    for key, (name, check) in CAPTION_KEYS.items():
        value = settings.values.get(key, "")
        if value != "":
            changes[name] = check(key, value)
    draws_tags = changes.get("shuffle_tags", rules.shuffle_tags) or changes.get("tag_dropout", rules.tag_dropout)
    if not draws_tags:  # kohya then ignores keep_tokens, which `Captions` would refuse.
        changes["keep_tags"] = 0
    if settings.is_on(IS_REG):
        changes["trigger"] = None
    return dataclasses.replace(rules, missing="empty", **changes)


def _buckets(settings: Settings, size: int | tuple[int, int] | None) -> Buckets:
    """Returns kohya's buckets: the shapes of about the resolution's area whose sides lie between its two limits."""
    step = settings.whole_number("bucket_reso_steps", 64)
    enlarges = not settings.is_on("bucket_no_upscale")
    if not enlarges or size is None:
        return Buckets(step=step, enlarge=enlarges)
    area = math.prod(image_size("resolution", size))
    side = math.isqrt(area)
    whole_number("bucket_reso_steps", step, 1, side)
    shortest = settings.whole_number("min_bucket_reso", min(256, side))
    longest = settings.whole_number("max_bucket_reso", max(1024, side), shortest, 1 << 14)
    shortest = max(1, shortest // step) * step  # Both limits are rounded outwards.
    longest = math.ceil(longest / step) * step

    square_side = side // step * step
    sizes = {(square_side, square_side)}
    for width in range(shortest, longest + 1, step):
        height = min(longest, area // width // step * step)
        if height >= shortest:
            sizes |= {(height, width), (width, height)}
    return Buckets(sizes=sorted(sizes))
