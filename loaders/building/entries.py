"""Opened sources -> the fields that make a batch's entries."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.building.recipe import Recipe
from loaders.checks import instance
from loaders.errors import SettingError
from loaders.fields.array import Array, ArrayFiles, read_stored
from loaders.fields.field import Field
from loaders.fields.picture import Cropping, CropRule, Pictures, presence
from loaders.fields.text import Text
from loaders.fields.unaligned import Unaligned, own_size
from loaders.fields.value import Value
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.survey import survey_images
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.running.builder import RESERVED_NAMES
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.sources.picture import Picture
from loaders.sources.source import Source
from loaders.sources.table import SampleTable

log = logging.getLogger("loaders")


def kinds_of(source: Source, table: SampleTable) -> dict[str, str]:
    """A layout may have found more images in a sample than were named."""
    kinds = {name: source.kinds.get(name, "image") for name in table.slots}
    return dict(sorted(kinds.items(), key=lambda item: ("image", "mask", "latent").index(item[1])))


def check_entries(sources: Sequence[Source], kinds: Sequence[Mapping[str, str]]) -> None:
    entries = []
    for source, own in zip(sources, kinds):
        looks = {name: dataclasses.replace(look, place="") for name, look in source.pictures.items()}
        described = {
            name: kind if looks.get(name, Picture()) == Picture() else looks[name] for name, kind in own.items()
        }
        entries.append({**described, **dict.fromkeys(sorted(source.columns_by_name), "column")})
        if list(entries[-1].items()) != list(entries[0].items()):
            raise SettingError(
                f"mixed sources must give the same entries, but {sources[0].name} gives {entries[0]} "
                f"and {source.name} gives {entries[-1]}"
            )
    flags = [presence(name) for name, look in sources[0].pictures.items() if look.optional]
    for name in entries[0]:
        if name in (*RESERVED_NAMES, *flags) or (name in kinds[0] and name in sources[0].columns_by_name):
            raise SettingError(
                f"batches already have an entry {name!r}; choose another name with a dict of name -> place"
            )


def check_content(sources: Sequence[Source], kinds: Mapping[str, str], recipe: Recipe) -> None:
    for source in sources:
        instance("Source.crop", source.crop or Crop(), Crop)
    for_pixels = {
        "crop": any((source.crop or recipe.crop) != Crop() for source in sources),
        "decoding": recipe.decoding != Decoding(),
        "transform": recipe.transform is not None,
        "value_range": recipe.pixels.value_range != UNIT_RANGE,
        'dtype="uint8"': recipe.pixels.dtype == torch.uint8,
        "any buckets but buckets=True": any(recipe.buckets_of(source) not in (None, Buckets()) for source in sources),
        "Source.image_size": any(source.image_size for source in sources),
    }
    for name, is_given in for_pixels.items():
        if is_given and not sources[0].pictures:
            raise SettingError(f"latents are delivered as they were encoded, so {name} cannot apply to them")
    aligned = [name for name, kind in kinds.items() if kind != "latent" and _look(sources[0], name).aligned]
    if recipe.transform is not None and len(aligned) > 1:
        raise SettingError("a transform takes one image, so a sample's others would not line up with it; use Crop")
    for name in kinds:
        _pixels(sources[0], name, kinds[name], recipe)


def _look(source: Source, name: str) -> Picture:
    return source.pictures.get(name, Picture())


def _pixels(source: Source, name: str, kind: str, recipe: Recipe) -> PixelFormat:
    pixels, value_range = (
        recipe.pixels.for_masks() if kind == "mask" else recipe.pixels,
        _look(source, name).value_range,
    )
    if value_range is None:
        return pixels
    return dataclasses.replace(PixelFormat.parse(pixels.dtype, value_range), channels=pixels.channels)


@dataclasses.dataclass
class FieldMaker:
    """`array_headers` are those of latents that lie beside pictures, as `Array` takes them."""

    sources: Sequence[Source]
    rules: Sequence[Captions]
    catalog: Catalog
    arrangement: Arrangement
    array_headers: Mapping[Any, Sequence[Any]] | None
    recipe: Recipe

    def fields(self) -> list[Field]:
        """The first decides a sample's bucket, and the second is the text."""
        first, tables = self.sources[0], self.catalog.tables
        kinds = kinds_of(first, tables[0])
        pictures = {name: kind for name, kind in kinds.items() if kind != "latent"}
        values = {
            name: Value(name, [each.columns_by_name[name] for each in self.sources], self.catalog)
            for name in first.columns_by_name
        }
        rules = [each.for_table(table) for each, table in zip(self.rules, tables)]
        content: list[Field] = [self._aligned(pictures)] if pictures else []
        content += [self._unaligned(name, kind) for name, kind in pictures.items() if not _look(first, name).aligned]
        content += [self._arrays([name for name in kinds if name not in pictures])] if kinds != pictures else []
        return [
            content[0],
            Text(rules, self.recipe.encoders, self.recipe.details, values),
            *content[1:],
            *values.values(),
        ]

    def _cropping(self) -> Cropping:
        def rule(crop: Crop, buckets: Buckets | None) -> CropRule:
            # A source's portion of a batch may be cropped to a bucket that is not its own.
            return CropRule(crop, buckets is None or buckets.enlarge or bool(self.arrangement.rows))

        rules = [rule(each.crop or self.recipe.crop, self.recipe.buckets_of(each)) for each in self.sources]
        return Cropping(rules[0], {source: each for source, each in enumerate(rules) if each != rules[0]})

    def _aligned(self, kinds: Mapping[str, str]) -> Pictures:
        first, recipe = self.sources[0], self.recipe
        formats = {
            name: _pixels(first, name, kind, recipe) for name, kind in kinds.items() if _look(first, name).aligned
        }
        looks = {name: look for name, look in first.pictures.items() if name in formats}
        areas = {
            None
            if (buckets := recipe.buckets_of(each)) and (buckets.sizes or buckets.resolutions)
            else math.prod(recipe.size_of(each))
            for each in self.sources
        }
        side = math.sqrt(area) if len(areas) == 1 and (area := areas.pop()) else None
        return Pictures(formats, self._cropping(), recipe.transform, recipe.decoding, recipe.details, looks, side)

    def _unaligned(self, name: str, kind: str) -> Unaligned:
        first, recipe = self.sources[0], self.recipe
        look, step = _look(first, name), (recipe.buckets_of(first) or Buckets()).step
        is_list = any(table.slots[name] != [name] for table in self.catalog.tables)
        size = Size(*look.size) if isinstance(look.size, tuple) else None
        area = look.size**2 if isinstance(look.size, int) else math.prod(size or recipe.size_of(first))
        if size is None and not is_list:
            surveys = (
                survey_images(each, _having(each, name), recipe.workers, name=name) for each in self.catalog.tables
            )
            sizes = {
                own_size(survey.shapes[n], area, step) for survey in surveys for n in np.unique(survey.numbers).tolist()
            }
            size = sizes.pop() if len(sizes) == 1 else None
        pixels = _pixels(first, name, kind, recipe)
        return Unaligned(name, look, pixels, self._cropping(), recipe.decoding, area, step, size, is_list)

    def _arrays(self, names: list[str]) -> Array:
        files, catalog = ArrayFiles(), self.catalog
        if any(each.preload for each in self.sources):
            samples = [
                each for each in self.arrangement.samples().tolist() if self.sources[catalog.find(each)[0]].preload
            ]
            wanted = ((sample, name) for sample in samples for name in names)
            if damage := files.preload(
                wanted, self.recipe.workers, lambda each: read_stored(*catalog.find(each[0])[1:], each[1])
            ):
                log.warning("%d damaged latents will be replaced, such as %s", len(damage), damage[0])
        headers = [header for own in (self.array_headers or {}).values() for header in own]
        if self._cropping().is_random and any(header and len(header) > 3 for header in headers):
            log.warning(
                "latents are delivered as they are stored, so they do not follow their pictures' crops and flips"
            )
        dtype = torch.float32 if self.recipe.pixels.dtype == torch.uint8 else self.recipe.pixels.dtype
        return Array(names, dtype, files, self.array_headers)


def _having(table: SampleTable, name: str) -> np.ndarray:
    return np.flatnonzero(table.is_usable() & ~table.files[name].are_blank())
