"""The settings that name a store of pictures or of their latents, and how its entries are found."""

from __future__ import annotations

import dataclasses
from typing import Any

from loaders.cache.finder import Finder, Variants
from loaders.cache.store import Store
from loaders.fields.picture import Pictures


def picture_settings(pictures: Pictures, sizes: str) -> dict[str, Any]:
    """Returns all that an entry depends on, apart from its sample and shape. `sizes` lead to the buckets' shapes.

    Users' stores are named by it, so a new setting must be left out while it has its default.
    """
    crop, enlarge = pictures.cropping.rules[0]
    of_crop = {name: value for name, value in dataclasses.asdict(crop).items() if name not in ("flip", "random")}
    settings: dict[str, Any] = {
        "channels": [[layer.name, layer.pixels.channels] for layer in pictures.layers],
        "sizes": sizes,
        "crop": {**of_crop, "jitter": crop.moves, "enlarge": enlarge},
        "decoding": dataclasses.asdict(pictures.first.decoding),
    }
    if options := pictures.described_options():
        settings["pictures"] = [options, pictures.side]
    if pictures.first.name not in pictures.pixel_formats:
        settings["guide"] = pictures.first.name
    return settings


def finder_of(pictures: Pictures, store: Store, variants: Variants) -> Finder:
    masks = [layer.name for layer in pictures.layers if layer.may_be_faint]
    return Finder(store, pictures.files, variants, masks, pictures.first.decoding.max_pixels)
