"""The settings that name a store of pictures or of their latents, and how its entries are found."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

from loaders.cache.finder import Finder, Variants
from loaders.cache.store import Store
from loaders.checks import non_defaults
from loaders.fields.layer import Layer
from loaders.fields.picture import Pictures
from loaders.fields.unaligned import Unaligned


def picture_settings(pictures: Pictures, sizes: str) -> dict[str, Any]:
    """Returns all that an entry of aligned pictures depends on, apart from its sample and shape.

    `sizes` describes the settings that lead to the buckets' shapes. Users' stores are named by the result, so a new
    setting must be left out while it has its default.
    """
    crop, enlarge = pictures.cropping.rules[0]
    crop_settings = {name: value for name, value in dataclasses.asdict(crop).items() if name not in ("flip", "random")}
    settings: dict[str, Any] = {
        "channels": [[layer.name, layer.pixels.channels] for layer in pictures.layers],
        "sizes": sizes,
        "crop": {**crop_settings, "jitter": crop.moves, "enlarge": enlarge},
        "decoding": dataclasses.asdict(pictures.first.decoding),
    }
    if options := pictures.described_options():
        settings["pictures"] = [options, pictures.side]
    if pictures.first.name not in pictures.pixel_formats:
        settings["guide"] = pictures.first.name
    return settings


def unaligned_settings(field: Unaligned) -> dict[str, Any]:
    """Returns all that an entry of a picture with its own shape depends on, apart from its sample."""
    layer = field.layer
    step = field.buckets.step if field.buckets else None
    return {
        "name": layer.name,
        "channels": layer.pixels.channels,
        "is_list": field.is_list,
        "sizes": [field.size, field.area, step],
        "crop": non_defaults(dataclasses.replace(field.cropping.rules[0].crop, flip=0)),
        "decoding": non_defaults(layer.decoding),
        "options": layer.described_options(),
    }


def finder_of(layers: Sequence[Layer], slots: Sequence[str], store: Store, variants: Variants) -> Finder:
    """Returns the finder of entries that are made from these pictures, which read these slots."""
    masks = [layer.name for layer in layers if layer.may_be_faint]
    return Finder(store, slots, variants, masks, layers[0].decoding.max_pixels)
