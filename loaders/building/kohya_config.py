"""A kohya dataset TOML -> a source for each of its subsets."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import posixpath
import sys
from typing import Any, Iterator, Mapping, NamedTuple

from loaders.checks import image_size, instance, one_of, suggestion, switch, whole_number
from loaders.errors import DamagedContent, DatasetError, SettingError
from loaders.images.crop import Crop
from loaders.plan.buckets import Buckets
from loaders.sources.captions import CaptionReader, Captions
from loaders.sources.index import Index, PathColumn
from loaders.sources.layouts.kohya import open_metadata_subset, open_subset
from loaders.sources.picture import INTERPOLATIONS, Picture
from loaders.sources.source import Source
from loaders.sources.tables.json_text import existing_file
from loaders.sources.tables.table import Table
from loaders.storage.paths import exists, full_path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger("loaders")

IS_REG = "is_reg"
_CAPTION_KEYS = {
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "keep_tags",
    "caption_prefix": "prefix",
    "caption_suffix": "suffix",
    "caption_dropout_rate": "dropout",
    "caption_tag_dropout_rate": "tag_dropout",
    "enable_wildcard": "wildcards",
    "caption_separator": "separator",
    "keep_tokens_separator": "keep_separator",
    "secondary_separator": "group_separator",
}
_HONOURED = (
    *_CAPTION_KEYS,
    *("image_dir", "metadata_file", "conditioning_data_dir", "num_repeats", "class_tokens", "caption_extension"),
    *(IS_REG, "alpha_mask", "flip_aug", "random_crop", "resize_interpolation", "resolution", "enable_bucket"),
    *("min_bucket_reso", "max_bucket_reso", "bucket_reso_steps", "bucket_no_upscale"),
)
_INSTEAD = {
    "batch_size": "the loader's own batch size counts",
    "validation_split": "use Loader(split=)",
    "cache_info": "headers are remembered in any case",
    "color_aug": "use Loader(transform=)",
}
_IDLE_WHEN_OFF = (
    *("color_aug", "cache_info", "debug_dataset", "custom_attributes", "validation_split", "token_warmup_step"),
    "caption_dropout_every_n_epochs",
)


class Subset(NamedTuple):
    source: Source
    found: Index


def is_config(source: Source) -> bool:
    return not source.holds_records and source.layout is None and os.fspath(source.path).lower().endswith(".toml")


def read_config(base: Source, captions: Captions, crop: Crop, batch_size: int) -> list[Subset]:
    """The file's settings replace those of `base`, `captions` and `crop`."""
    path = existing_file(base.path)
    for name in ("images", "masks", "latents", "text", "root", "weight", "rows"):
        if getattr(base, name) is not None:
            raise SettingError(f"{path} lists its own folders and their shares, so Source.{name} cannot apply to it")
    datasets = list(_datasets(path, base.encoding, batch_size))
    every = [settings for subsets in datasets for _, settings in subsets]
    shared = {name for name in (IS_REG, "alpha_mask") if any(settings.get(name) for settings in every)}
    found = []
    for subsets in datasets:
        opened = []
        for where, settings in subsets:
            try:
                if whole_number("num_repeats", settings.get("num_repeats", 1), 0):
                    opened.append((_subset(path, settings, base, captions, crop, shared), settings.get(IS_REG, False)))
                else:
                    log.warning("%s has num_repeats = 0, so it is left out", where)
            except (SettingError, DatasetError) as error:
                raise DatasetError(f"{where}: {error}") from error
        found += _balanced(opened)
    if not found:
        raise DatasetError(f"{path} has no subset to use; each is a [[datasets.subsets]] with an image_dir")
    return found


def _datasets(path: str, encoding: str | None, batch_size: int) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Each subset's place in the file, and its settings with those that it inherits."""
    try:
        content = tomllib.loads(CaptionReader().text(path, None, encoding))
    except (ValueError, RecursionError, DamagedContent) as error:
        raise DatasetError(f"{path} is not valid TOML: {error}. Put Windows paths in single quotes") from error
    general, unused = content.pop("general", {}), {}
    for dataset_number, dataset in enumerate(_tables(path, content, "datasets"), 1):
        subsets = []
        for subset_number, subset in enumerate(_tables(path, dataset, "subsets"), 1):
            if not isinstance(general, Mapping):
                raise DatasetError(f"{path}: general must be a [general] table")
            settings = {**general, **dataset, **subset}
            subsets.append((f"{path}, dataset {dataset_number}, subset {subset_number}", settings))
            asked = {key: value for key, value in settings.items() if value or key not in _IDLE_WHEN_OFF}
            unused.update({key: value for key, value in asked.items() if key not in _HONOURED})
        yield subsets
    unused = {key: value for key, value in {**content, **unused}.items() if (key, value) != ("batch_size", batch_size)}
    if unused:
        remarks = {key: f"; {_INSTEAD[key]}" if key in _INSTEAD else suggestion(key, _HONOURED) for key in unused}
        named = ", ".join(key + f" ({remark[2:]})" * bool(remark) for key, remark in remarks.items())
        log.warning("%s: these keys are not applied: %s", path, named)


def _tables(path: str, outer: dict[str, Any], name: str) -> list[dict[str, Any]]:
    tables = outer.pop(name, None)
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        header = "datasets" if name == "datasets" else "datasets.subsets"
        raise DatasetError(f"{path} is no kohya dataset file: it needs [[{header}]] tables, and has {list(outer)}")
    return tables


def _subset(
    path: str, settings: Mapping[str, Any], base: Source, captions: Captions, crop: Crop, shared: set[str]
) -> Subset:
    def is_on(name: str) -> bool:
        return switch(name, settings.get(name, False))

    def located(name: str) -> str | None:
        """kohya starts from the working folder. The file's own is tried too."""
        instance(name, settings.get(name), (str, type(None)), "a path")
        place = os.path.expanduser(settings.get(name, "").replace("\\", "/"))
        beside = os.path.join(os.path.dirname(path), place)
        return full_path(beside if exists(beside) and not exists(place) else place) if place else None

    rules = _captions(settings, base.captions or captions, is_on(IS_REG))
    folder, metadata, hints = map(located, ("image_dir", "metadata_file", "conditioning_data_dir"))
    for name in ("class_tokens", "caption_extension"):
        instance(name, settings.get(name), (str, type(None)), "text")
    if metadata:
        index = open_metadata_subset(metadata, folder, rules.separator)
    elif folder:
        index = open_subset(folder, settings.get("caption_extension"), settings.get("class_tokens"))
    else:
        raise SettingError("it has no image_dir")
    if "alpha_mask" in shared and not is_on("alpha_mask"):
        index = dataclasses.replace(index, files={**index.files, "mask": PathColumn([""] * len(index))})
    columns = dict(base.columns_by_name)
    if IS_REG in shared:
        table = index.records or Table(index.root, "image").filled(({}, row) for row in range(len(index)))
        columns[IS_REG] = IS_REG
        index = dataclasses.replace(index, records=table.with_columns({IS_REG: [is_on(IS_REG)] * len(index)}))
    crop = base.crop or crop
    changes: dict[str, Any] = {"flip": 0.5 * is_on("flip_aug")} if "flip_aug" in settings else {}
    if is_on("random_crop"):
        changes.update(random=True, jitter=0, scale=None, ratio=(1, 1), stretch=False)
    if "resize_interpolation" in settings:
        others = {"linear": "bilinear", "cubic": "bicubic", "area": "bilinear", "box": "bilinear"}
        wanted = str(settings["resize_interpolation"])
        changes["interpolation"] = one_of("resize_interpolation", others.get(wanted, wanted), INTERPOLATIONS)
    size = image_size("resolution", settings["resolution"])[::-1] if "resolution" in settings else base.image_size
    source = dataclasses.replace(
        base,
        path=index.root,
        images={"image": Picture(), "conditioning": posixpath.join(hints, "{stem}.*")} if hints else None,
        masks=Picture(channel="alpha", optional=True) if "alpha_mask" in shared else None,
        captions=rules,
        repeats=base.repeats * settings.get("num_repeats", 1),
        columns=columns,
        crop=dataclasses.replace(crop, **changes),
        image_size=size,
        buckets=_buckets(settings, size) if is_on("enable_bucket") else settings.get("enable_bucket", base.buckets),
    )
    return Subset(source, index)


def _captions(settings: Mapping[str, Any], rules: Captions, is_reg: bool) -> Captions:
    changes = {name: settings[key] for key, name in _CAPTION_KEYS.items() if settings.get(key, "") != ""}
    is_drawn = changes.get("shuffle_tags", rules.shuffle_tags) or changes.get("tag_dropout", rules.tag_dropout)
    changes.update({} if is_drawn else {"keep_tags": 0}, missing="empty", trigger=None if is_reg else rules.trigger)
    try:
        return dataclasses.replace(
            rules, lines=rules.lines or ("random" if changes.get("wildcards") else "first"), **changes
        )
    except SettingError as error:
        setting, _, fault = str(error).partition(" ")
        keys = {f"Captions.{name}": key for key, name in _CAPTION_KEYS.items()}
        raise SettingError(f"{keys.get(setting, setting)} {fault}") from None


def _buckets(settings: Mapping[str, Any], size: Any) -> Buckets:
    """kohya's shapes are those of about the resolution's area whose sides lie between its two limits."""
    step = whole_number("bucket_reso_steps", settings.get("bucket_reso_steps", 64))
    if switch("bucket_no_upscale", settings.get("bucket_no_upscale", False)) or size is None:
        return Buckets(step=step, enlarge=not settings.get("bucket_no_upscale"))
    area = math.prod(image_size("resolution", size))
    whole_number("bucket_reso_steps", step, 1, math.isqrt(area))
    least = whole_number("min_bucket_reso", settings.get("min_bucket_reso", min(256, math.isqrt(area))))
    most = whole_number("max_bucket_reso", settings.get("max_bucket_reso", max(1024, math.isqrt(area))), least, 1 << 14)
    sizes = {(math.isqrt(area) // step * step,) * 2}
    for width in range(-(-least // step) * step, most + 1, step):
        height = min(most // step, area // width // step) * step
        sizes |= {(height, width), (width, height)} if height >= least else set()
    return Buckets(sizes=sorted(sizes))


def _balanced(opened: list[tuple[Subset, bool]]) -> list[Subset]:
    """As in kohya, a dataset's epoch holds as many regularisation pictures as others."""
    own, others = (
        sum(each.found.count * each.source.repeats for each, reg in opened if reg == kind) for kind in (False, True)
    )
    return [
        subset._replace(source=dataclasses.replace(subset.source, repeats=subset.source.repeats * own / others))
        if is_reg and own
        else subset
        for subset, is_reg in opened
    ]
