"""Gathers the facts about a loader that `report()`'s advice depends on."""

from __future__ import annotations

import os

import torch

from loaders.building.recipe import Recipe
from loaders.running.builder import Builder
from loaders.running.read_ahead import fetchers_of
from loaders.running.traits import Traits


def traits_of(recipe: Recipe, builder: Builder, has_files: bool) -> Traits:
    """Returns what a loader does already, and what it could do to be faster."""
    has_pictures = has_files and builder.makes_pixels
    has_transform = recipe.transform is not None
    cache = recipe.cache
    picture_cache = None
    if cache and (cache.latents or (cache.pixels and has_pictures)):
        picture_cache = os.path.abspath(os.path.expanduser(cache.folder))
    writes_floats = builder.makes_pixels and recipe.pixels.dtype != torch.uint8 and not recipe.device.converts_pixels
    return Traits(
        has_files=has_files,
        has_transform=has_transform,
        has_collate_fn=recipe.collate is not None,
        has_cache=cache is not None,
        picture_cache=picture_cache,
        could_cache_pictures=has_pictures and not (has_transform or picture_cache),
        could_send_bytes=writes_floats and not has_transform,
        fetches_ahead=bool(fetchers_of(builder.catalog)),
    )
