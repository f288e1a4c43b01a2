"""A `Source` -> its index."""

from __future__ import annotations

from loaders.errors import SettingError
from loaders.images.header import measure_picture
from loaders.sources.captions import Captions
from loaders.sources.detect import open_layout
from loaders.sources.index import Index
from loaders.sources.layouts.request import Request
from loaders.sources.listing import IMAGE_EXTENSIONS, LATENT_EXTENSIONS, existing_folder
from loaders.sources.reasons import announce
from loaders.sources.source import Source
from loaders.storage.urls import absolute, without_secrets


def open_source(source: Source, captions: Captions = Captions(), sidecar_first: bool = False) -> Index:
    """With `sidecar_first`, other layouts are considered only if no image has a caption file."""
    path = absolute(source.path)
    places = {name: place for places in source.places_by_kind.values() for name, place in places.items()}
    root = None if source.root is None else existing_folder(source.root)
    extensions = IMAGE_EXTENSIONS if source.latents is None else LATENT_EXTENSIONS
    columns = tuple(source.columns_by_name.values())
    request = Request(places, source.text, root, captions.missing == "empty", measure_picture, columns)
    index = open_layout(path, source.layout, request, extensions, sidecar_first, source.shards)
    if not index.is_loose and source.latents is not None:
        raise SettingError(f"{source.name} holds shards of images; to train on latents, use Cache(latents=...)")
    if index.is_loose and source.shards.chooses_samples:
        raise SettingError(f"{source.name} is in the {index.layout} layout, so Shards' filters cannot apply to it")
    return announce(without_secrets(path), index)
