"""The entries that sources give a batch, and the settings that cannot go with them."""

from __future__ import annotations

import dataclasses
from typing import Mapping, Sequence

import torch

from loaders.building.recipe import Recipe
from loaders.checks import instance
from loaders.errors import SettingError
from loaders.fields.details import presence
from loaders.images.crop import Crop
from loaders.images.decoding import Decoding
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.plan.buckets import Buckets
from loaders.running.builder import RESERVED_NAMES
from loaders.sources.picture import Picture
from loaders.sources.source import Source
from loaders.sources.table import SampleTable


def kinds_of(source: Source, table: SampleTable) -> dict[str, str]:
    """A layout may have found more images in a sample than were named."""
    kinds = {name: source.kinds.get(name, "image") for name in table.slots}
    return dict(sorted(kinds.items(), key=lambda item: ("image", "mask", "latent").index(item[1])))


def check_entries(sources: Sequence[Source], kinds: Sequence[Mapping[str, str]]) -> None:
    entries = []
    for source, own in zip(sources, kinds):
        options = {name: dataclasses.replace(picture, place="") for name, picture in source.pictures.items()}
        described = {
            name: kind if options.get(name, Picture()) == Picture() else options[name] for name, kind in own.items()
        }
        entries.append({**described, **dict.fromkeys(sorted(source.columns_by_name), "column")})
        if list(entries[-1].items()) != list(entries[0].items()):
            raise SettingError(
                f"mixed sources must give the same entries, but {sources[0].name} gives {entries[0]} "
                f"and {source.name} gives {entries[-1]}"
            )
    flags = [presence(name) for name, picture in sources[0].pictures.items() if picture.optional]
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
        "normalize": recipe.pixels.normalize is not None,
        'dtype="uint8"': recipe.pixels.dtype == torch.uint8,
        "any buckets but buckets=True": any(recipe.buckets_of(source) not in (None, Buckets()) for source in sources),
        "Source.image_size": any(source.image_size for source in sources),
    }
    for name, is_given in for_pixels.items():
        if is_given and not sources[0].pictures:
            raise SettingError(f"latents are delivered as they were encoded, so {name} cannot apply to them")
    if sources[0].pictures:
        check = _check_one_size if recipe.size else _check_own_sizes
        check(sources, recipe)
    aligned = [name for name, kind in kinds.items() if kind != "latent" and options_of(sources[0], name).aligned]
    if recipe.transform is not None and len(aligned) > 1:
        raise SettingError("a transform takes one image, so a sample's others would not line up with it; use Crop")
    for name in kinds:
        pixels_of(sources[0], name, kinds[name], recipe)


def _check_one_size(sources: Sequence[Source], recipe: Recipe) -> None:
    name, first = next(iter(sources[0].pictures.items()))
    if first.optional:
        raise SettingError(f"{name!r} is a sample's first image, so it can be optional only with image_size=None")


def _check_own_sizes(sources: Sequence[Source], recipe: Recipe) -> None:
    """Refuses whatever would crop or resize a picture, under `image_size=None`."""
    crops = [source.crop or recipe.crop for source in sources]
    pictures = sources[0].pictures.values()
    reshaping = {
        "buckets": any(map(recipe.buckets_of, sources)),
        "packs": recipe.packs is not None,
        "Source.image_size": any(source.image_size for source in sources),
        "any Crop but a flip": any(crop != Crop(flip=crop.flip) for crop in crops),
        "the size of an aligned Picture": any(picture.aligned and picture.size for picture in pictures),
        "a view": bool(sources[0].views),
    }
    for name, is_given in reshaping.items():
        if is_given:
            raise SettingError(f"with image_size=None each picture arrives whole, so {name} cannot apply; give a size")


def options_of(source: Source, name: str) -> Picture:
    return source.pictures.get(name, Picture())


def pixels_of(source: Source, name: str, kind: str, recipe: Recipe) -> PixelFormat:
    pixels, value_range = (
        recipe.pixels.for_masks() if kind == "mask" else recipe.pixels,
        options_of(source, name).value_range,
    )
    if value_range is None:
        return pixels
    return dataclasses.replace(PixelFormat.parse(pixels.dtype, value_range), channels=pixels.channels)
