"""A loader's settings -> the facts about it that advice depends on."""

from __future__ import annotations

from loaders.building.recipe import Recipe
from loaders.running.builder import Builder
from loaders.running.traits import Traits


def traits_of(recipe: Recipe, builder: Builder, has_files: bool) -> Traits:
    has_pictures = has_files and builder.makes_pixels
    cache = recipe.cache
    return Traits(
        has_pictures=has_pictures,
        has_transform=recipe.transform is not None,
        has_cache=cache is not None,
        caches_pictures=cache is not None and (cache.latents is not None or (cache.pixels and has_pictures)),
        converts_on_device=recipe.device.converts_pixels,
    )
