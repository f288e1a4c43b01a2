"""Tells what entries a source gives, and refuses settings that do not suit them."""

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
from loaders.sources.source import PICTURE_KINDS, Source
from loaders.sources.table import SampleTable

_ORDER_OF_KINDS = "image", "mask", "latent", "file"


def kinds_of(source: Source, table: SampleTable) -> dict[str, str]:
    """Returns the kind of each entry that has files, with the images first.

    A layout may have found more images in a sample than were named.
    """
    kinds = {name: source.kinds.get(name, "image") for name in table.slots}
    return dict(sorted(kinds.items(), key=lambda item: _ORDER_OF_KINDS.index(item[1])))


def options_of(source: Source, name: str) -> Picture:
    return source.pictures.get(name, Picture())


def pixels_of(source: Source, name: str, kind: str, recipe: Recipe) -> PixelFormat:
    """Returns the format of one entry's pixels."""
    pixels = recipe.pixels.for_masks() if kind == "mask" else recipe.pixels
    value_range = options_of(source, name).value_range
    if value_range is None:
        return pixels
    return dataclasses.replace(PixelFormat.parse(pixels.dtype, value_range), channels=pixels.channels)


def check_entries(sources: Sequence[Source], kinds: Sequence[Mapping[str, str]]) -> None:
    """Refuses sources that give different entries, and an entry whose name is taken. `kinds` are each source's."""
    first = sources[0]
    expected = _described_entries(first, kinds[0])
    for source, source_kinds in zip(sources, kinds):
        entries = _described_entries(source, source_kinds)
        if list(entries.items()) != list(expected.items()):
            raise SettingError(
                f"mixed sources must give the same entries, but {first.name} gives {expected} "
                f"and {source.name} gives {entries}"
            )
    _check_versions(sources)
    flags = [presence(name) for name, picture in first.pictures.items() if picture.optional]
    named_twice = kinds[0].keys() & first.columns_by_name.keys()
    for name in expected:
        if name in (*RESERVED_NAMES, *flags, *named_twice):
            raise SettingError(
                f"batches already have an entry {name!r}; choose another name with a dict of name -> place"
            )


def _check_versions(sources: Sequence[Source]) -> None:
    """Refuses different functions under one version, since one's results would be stored for the other."""
    readers: dict[tuple[str, str], object] = {}
    for source in sources:
        for name, file_type in source.file_types.items():
            if readers.setdefault((name, file_type.identity), file_type.read) != file_type.read:
                raise SettingError(f"the sources read {name!r} with different functions, so give each its own version")


def _described_entries(source: Source, kinds: Mapping[str, str]) -> dict[str, str | Picture]:
    """Returns each entry's kind, or its options if it has any."""
    entries: dict[str, str | Picture] = {}
    for name, kind in kinds.items():
        options = dataclasses.replace(options_of(source, name), place="")
        entries[name] = kind if options == Picture() else options
    entries.update({name: f"file of {file_type.dtype}" for name, file_type in source.file_types.items()})
    entries.update(dict.fromkeys(sorted(source.columns_by_name), "column"))
    return entries


def check_content(sources: Sequence[Source], kinds: Mapping[str, str], recipe: Recipe) -> None:
    """Refuses settings that cannot apply to entries of these kinds."""
    for source in sources:
        instance("Source.crop", source.crop or Crop(), Crop)
    first = sources[0]
    if not first.pictures:
        _check_no_pixel_settings(sources, recipe)
    elif recipe.size:
        _check_first_is_required(first)
    else:
        _check_no_resizing(sources, recipe)
    aligned = [name for name, kind in kinds.items() if kind in PICTURE_KINDS and options_of(first, name).aligned]
    if recipe.transform is not None and len(aligned) > 1:
        raise SettingError("a transform takes one image, so a sample's others would not line up with it; use Crop")
    for name, kind in kinds.items():
        pixels_of(first, name, kind, recipe)  # It refuses a range that the dtype cannot have.


def _check_no_pixel_settings(sources: Sequence[Source], recipe: Recipe) -> None:
    """Refuses whatever applies only to pictures, for sources that have none."""
    is_set = {
        "crop": any(recipe.crop_of(source) != Crop() for source in sources),
        "decoding": recipe.decoding != Decoding(),
        "transform": recipe.transform is not None,
        "value_range": recipe.pixels.value_range != UNIT_RANGE,
        "normalize": recipe.pixels.normalize is not None,
        'dtype="uint8"': recipe.pixels.dtype == torch.uint8,
        "any buckets but buckets=True": any(recipe.buckets_of(source) not in (None, Buckets()) for source in sources),
        "Source.image_size": any(source.image_size for source in sources),
    }
    if name := next(filter(is_set.get, is_set), None):
        if sources[0].files:
            raise SettingError(f"a FileType's arrays are delivered as they are read, so {name} cannot apply to them")
        raise SettingError(f"latents are delivered as they were encoded, so {name} cannot apply to them")


def _check_first_is_required(source: Source) -> None:
    name, first = next(iter(source.pictures.items()))
    if first.optional:
        raise SettingError(f"{name!r} is a sample's first image, so it can be optional only with image_size=None")


def _check_no_resizing(sources: Sequence[Source], recipe: Recipe) -> None:
    """Refuses whatever would crop or resize a picture, under `image_size=None`."""
    pictures = sources[0].pictures.values()
    is_set = {
        "buckets": any(map(recipe.buckets_of, sources)),
        "packs": recipe.packs is not None,
        "Source.image_size": any(source.image_size for source in sources),
        "any Crop but a flip": any(crop != Crop(flip=crop.flip) for crop in map(recipe.crop_of, sources)),
        "the size of an aligned Picture": any(picture.aligned and picture.size for picture in pictures),
        "a view": bool(sources[0].views),
    }
    if name := next(filter(is_set.get, is_set), None):
        raise SettingError(f"with image_size=None each picture arrives whole, so {name} cannot apply; give a size")
