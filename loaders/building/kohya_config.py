"""A kohya dataset TOML -> a source for each of its subsets."""

from __future__ import annotations

import dataclasses
import math
import os
import posixpath
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from loaders.building.kohya_toml import CAPTION_KEYS, read_datasets
from loaders.checks import image_size, number, one_of, string, switch, whole_number
from loaders.errors import DatasetError, SettingError
from loaders.images.crop import Crop
from loaders.plan.buckets import Buckets
from loaders.sources.account import log
from loaders.sources.captions import Captions
from loaders.sources.columns import Columns, typed
from loaders.sources.layouts.kohya_subsets import folder_subset, metadata_subset, sides_of
from loaders.sources.layouts.paired import IS_REG
from loaders.sources.picture import INTERPOLATIONS, Picture
from loaders.sources.select.filters import meets
from loaders.sources.select.lookup import SPLIT
from loaders.sources.source import Source
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import existing_file
from loaders.storage.paths import exists, full_path
from loaders.storage.urls import is_url

_INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic", "area": "bilinear", "box": "bilinear"}


class Subset(NamedTuple):
    source: Source
    table: SampleTable


def is_config(source: Source) -> bool:
    return source.layout is None and source.name.lower().endswith(".toml") and not is_url(source.name)


def read_config(base: Source, captions: Captions, crop: Crop, batch_size: int) -> list[Subset]:
    """The file's settings replace those of `base`, `captions` and `crop`."""
    path = existing_file(base.path)
    for name in ("images", "masks", "latents", "text", "root", "weight", "rows"):
        if getattr(base, name) is not None:
            raise SettingError(f"{path} lists its own folders and their shares, so Source.{name} cannot apply to it")
    datasets = read_datasets(path, base.encoding, batch_size)
    used = {key for subsets in datasets for settings in subsets.values() for key, value in settings.items() if value}
    base = dataclasses.replace(base, captions=base.captions or captions, crop=base.crop or crop)
    found = [subset for subsets in datasets for subset in _balanced(list(_subsets(path, subsets, base, used)), base)]
    if not found:
        raise DatasetError(f"{path} has no subset to use; each is a [[datasets.subsets]] with an image_dir")
    return [subset for subset in found if _count(subset.table, base)] or found


def _subsets(
    path: str, subsets: Mapping[str, Mapping[str, Any]], base: Source, used: set[str]
) -> Iterator[tuple[Subset, bool]]:
    """Yields one dataset's subsets, each with whether it is for regularisation. `used` keys are set in any subset."""
    seen = set()
    for where, settings in subsets.items():
        try:
            place = _located(path, settings, "metadata_file") or _located(path, settings, "image_dir")
            if not place:
                raise SettingError("it has no image_dir")
            if place in seen:
                log.warning("%s is left out, as in kohya, since its dataset has %s already", where, place)
            elif whole_number("num_repeats", settings.get("num_repeats", 1), 0):
                seen.add(place)
                source = _source(path, settings, base, used)
                table = _table(path, settings, source, used)
                yield Subset(dataclasses.replace(source, path=table.root), table), _is_on(settings, IS_REG)
        except (SettingError, DatasetError) as error:
            raise DatasetError(f"{where}: {error}") from error


def _is_on(settings: Mapping[str, Any], key: str) -> bool:
    return switch(key, settings.get(key, False))


def _text(settings: Mapping[str, Any], key: str) -> str:
    return string(key, settings.get(key, ""))


def _located(path: str, settings: Mapping[str, Any], key: str) -> str | None:
    """kohya starts from the working folder. The file's own is tried too."""
    place = os.path.expanduser(_text(settings, key).replace("\\", "/"))
    beside = os.path.join(os.path.dirname(path), place)
    return full_path(beside if exists(beside) and not exists(place) else place) if place else None


def _table(path: str, settings: Mapping[str, Any], source: Source, used: set[str]) -> SampleTable:
    assert source.captions is not None
    folder = _located(path, settings, "image_dir")
    if metadata := _located(path, settings, "metadata_file"):
        table = metadata_subset(metadata, folder, source.captions.separator, source.encoding)
    else:
        table = folder_subset(str(folder), _text(settings, "caption_extension"), _text(settings, "class_tokens"))
    table.layout = "kohya"
    table.lines = "random" if source.captions.wildcards else "first"
    if "alpha_mask" in used and not _is_on(settings, "alpha_mask"):
        table.files["mask"] = Strings([""] * len(table))
    cells: dict[str, Any] = {IS_REG: [_is_on(settings, IS_REG)] * len(table)} if IS_REG in used else {}
    if "validation_split" in used:
        share = number("validation_split", settings.get("validation_split", 0), 0, 1)
        seed = whole_number("validation_seed", settings.get("validation_seed", 0), 0)
        cells[SPLIT] = sides_of(table, 0 if _is_on(settings, IS_REG) and share < 1 else share, seed)
    for name, values in cells.items():
        table.columns = table.columns or Columns(table.root, len(table), {}, table.first_path)
        table.columns.put(name, values)
    return table


def _source(path: str, settings: Mapping[str, Any], base: Source, used: set[str]) -> Source:
    hints = _located(path, settings, "conditioning_data_dir")
    size = image_size("resolution", settings["resolution"])[::-1] if "resolution" in settings else base.image_size
    has_buckets = _is_on(settings, "enable_bucket")
    return dataclasses.replace(
        base,
        images={"image": Picture(), "conditioning": posixpath.join(hints, "{stem}.*")} if hints else None,
        masks=Picture(channel="alpha", optional=True) if "alpha_mask" in used else None,
        captions=_captions(settings, base.captions or Captions()),
        repeats=base.repeats * settings.get("num_repeats", 1),
        columns={**base.columns_by_name, **dict.fromkeys(used & {IS_REG}, IS_REG)},
        crop=_crop(settings, base.crop),
        image_size=size,
        buckets=_buckets(settings, size) if has_buckets else settings.get("enable_bucket", base.buckets),
    )


def _crop(settings: Mapping[str, Any], crop: Crop) -> Crop:
    changes: dict[str, Any] = {"flip": 0.5 * _is_on(settings, "flip_aug")} if "flip_aug" in settings else {}
    if _is_on(settings, "random_crop"):
        changes.update(random=True, jitter=0, scale=None, ratio=(1, 1), stretch=False)
    if wanted := _text(settings, "resize_interpolation"):
        changes["interpolation"] = one_of("resize_interpolation", _INTERPOLATIONS.get(wanted, wanted), INTERPOLATIONS)
    return dataclasses.replace(crop, **changes)


def _captions(settings: Mapping[str, Any], rules: Captions) -> Captions:
    changes = {
        name: check(key, settings[key]) for key, (name, check) in CAPTION_KEYS.items() if settings.get(key, "") != ""
    }
    if not (changes.get("shuffle_tags", rules.shuffle_tags) or changes.get("tag_dropout", rules.tag_dropout)):
        changes["keep_tags"] = 0
    if _is_on(settings, IS_REG):
        changes["trigger"] = None
    return dataclasses.replace(rules, missing="empty", **changes)


def _buckets(settings: Mapping[str, Any], size: Any) -> Buckets:
    """kohya's shapes are those of about the resolution's area whose sides lie between its two limits."""
    step = whole_number("bucket_reso_steps", settings.get("bucket_reso_steps", 64))
    if switch("bucket_no_upscale", settings.get("bucket_no_upscale", False)) or size is None:
        return Buckets(step=step, enlarge=not settings.get("bucket_no_upscale"))
    area = math.prod(image_size("resolution", size))
    whole_number("bucket_reso_steps", step, 1, math.isqrt(area))
    least = whole_number("min_bucket_reso", settings.get("min_bucket_reso", min(256, math.isqrt(area))))
    most = whole_number("max_bucket_reso", settings.get("max_bucket_reso", max(1024, math.isqrt(area))), least, 1 << 14)
    least = max(1, least // step) * step  # Both limits are rounded outwards.
    most = -(-most // step) * step
    sizes = {(math.isqrt(area) // step * step,) * 2}
    for width in range(least, most + 1, step):
        height = min(most // step, area // width // step) * step
        sizes |= {(height, width), (width, height)} if height >= least else set()
    return Buckets(sizes=sorted(sizes))


def _count(table: SampleTable, base: Source) -> int:
    """Counts the samples in the splits that the user asks for."""
    sides = table.columns and table.columns.find(SPLIT)
    rule = base.where.get(SPLIT) if isinstance(base.where, Mapping) else None
    if not sides or (base.held_out and rule is None):
        return table.count
    return int((table.is_usable() & meets(typed(sides.texts()), rule or "train")).sum())


def _balanced(opened: Sequence[tuple[Subset, bool]], base: Source) -> Iterator[Subset]:
    """As in kohya, a dataset's epoch holds as many regularisation pictures as others."""
    totals = {False: 0.0, True: 0.0}
    for (source, table), is_reg in opened:
        totals[is_reg] += _count(table, base) * source.repeats
    for (source, table), is_reg in opened:
        if is_reg and all(totals.values()):
            source = dataclasses.replace(source, repeats=source.repeats * totals[False] / totals[True])
        yield Subset(source, table)
