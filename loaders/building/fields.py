"""Chooses the fields that make a batch's entries."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Sequence

import numpy as np
import torch

from loaders.building.entries import kinds_of, options_of, pixels_of
from loaders.building.placing import Placer
from loaders.errors import SettingError
from loaders.fields.array import Array, ArrayFiles, Headers, read_sample
from loaders.fields.cropping import Cropping, CropRule
from loaders.fields.details import Conditioning, Presence
from loaders.fields.field import Field
from loaders.fields.layer import Layer
from loaders.fields.picture import Pictures
from loaders.fields.text import Text
from loaders.fields.unaligned import Unaligned
from loaders.fields.user_files import UserArrays, UserFiles
from loaders.fields.value import Value
from loaders.images.crop import Size
from loaders.images.survey import survey_images
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.sources.captions import Captions
from loaders.sources.source import PICTURE_KINDS, Source

_LATENTS_CANNOT_FOLLOW = (
    "stored latents cannot follow their pictures' random crops or flips; leave those out of Crop, or let "
    "Cache(latents=Encoder(...)) encode each crop"
)
_FILES_CANNOT_FOLLOW = (
    "a FileType's arrays cannot follow their pictures' random crops or flips; leave those out of Crop, and make them "
    "in a collate_fn"
)


class FieldMaker:
    """Makes the fields for the sources that a placer has arranged."""

    def __init__(self, placer: Placer, arrangement: Arrangement) -> None:
        self._arrangement = arrangement
        self._sources = placer.sources
        self._catalog = placer.catalog
        self._recipe = placer.recipe
        self._array_shapes = placer.array_shapes
        self._cropping = Cropping(list(map(self._crop_rule, self._sources)))

    def fields(self, captions: Sequence[Captions]) -> list[Field]:
        """Returns the fields, in the order in which they fill a row. `captions` has each source's rules."""
        values = {name: self._value(name) for name in self._sources[0].columns_by_name}
        fields = [*self._picture_fields(), *self._array_fields()]
        rules = [rule.for_table(table) for rule, table in zip(captions, self._catalog.tables)]
        return [*fields, Text(rules, self._recipe.encoders, self._recipe.details, values), *values.values()]

    def _picture_fields(self) -> list[Field]:
        kinds = kinds_of(self._sources[0], self._catalog.tables[0])
        layers = [self._layer(name, kind) for name, kind in kinds.items() if kind in PICTURE_KINDS]
        aligned = [layer for layer in layers if layer.options.aligned and self._recipe.size]
        fields: list[Field] = []
        if aligned:
            fields.append(Pictures(aligned[0], aligned, self._cropping, self._side()))
        # A transform may change the geometry, so that the crop's sizes would be wrong.
        if aligned and self._recipe.details and not self._recipe.transform:
            fields.append(Conditioning(self._cropping))
        fields += [self._unaligned(layer) for layer in layers if layer not in aligned]
        fields += [Presence(layer, self._slots(layer.name)) for layer in layers if layer.options.optional]
        return fields

    def _crop_rule(self, source: Source) -> CropRule:
        buckets = self._recipe.buckets_of(source)
        # A source's portion of a batch may be cropped to a bucket that is not its own.
        enlarge = buckets is None or buckets.enlarge or bool(self._arrangement.rows)
        return CropRule(self._recipe.crop_of(source), enlarge)

    def _layer(self, name: str, kind: str) -> Layer:
        first = self._sources[0]
        options = options_of(first, name)
        transform = self._recipe.transform if options.aligned else None
        return Layer(name, pixels_of(first, name, kind, self._recipe), options, self._recipe.decoding, transform)

    def _value(self, name: str) -> Value:
        return Value(name, [source.columns_by_name[name] for source in self._sources], self._catalog)

    def _slots(self, name: str) -> list[str]:
        """Returns an entry's slots in any of the sources."""
        return list(dict.fromkeys(slot for table in self._catalog.tables for slot in table.slots[name]))

    def _side(self) -> float | None:
        """Returns the side of a square with the buckets' area, if all have the same."""
        areas = set()
        for source in self._sources:
            buckets = self._recipe.buckets_of(source)
            if buckets and (buckets.sizes or buckets.resolutions):
                return None
            areas.add(math.prod(self._recipe.size_of(source) or ()))
        return math.sqrt(areas.pop()) if len(areas) == 1 else None

    def _unaligned(self, layer: Layer) -> Unaligned:
        """Returns the field of a picture with a crop of its own. It has one size wherever all its pictures get one."""
        first = self._sources[0]
        cropping = Cropping([CropRule(rule.crop) for rule in self._cropping.rules])
        field = Unaligned(layer, self._slots(layer.name), cropping)
        size = layer.options.size or self._recipe.size_of(first)
        if size is None:
            return field

        is_view = layer.name in first.views
        if is_view:
            field = dataclasses.replace(field, view=1 + first.views.index(layer.name))
        buckets = Buckets(step=(self._recipe.buckets_of(first) or Buckets()).step)
        area = size**2 if isinstance(size, int) else math.prod(size)
        field = dataclasses.replace(field, buckets=buckets, area=area)
        # A view takes the loader's height and width. Any other picture takes only their area.
        if isinstance(size, tuple) and (layer.options.size or is_view):
            return dataclasses.replace(field, size=Size(*size))
        if not field.is_list:
            outputs = np.unique(field.output_sizes(self._picture_sizes(layer.name)), axis=0).tolist()
            if len(outputs) == 1:
                return dataclasses.replace(field, size=Size(*outputs[0]))
        return field

    def _picture_sizes(self, name: str) -> np.ndarray:
        """Returns the distinct sizes of an entry's pictures in each source."""
        sizes = []
        for table in self._catalog.tables:
            rows = np.flatnonzero(table.is_usable() & ~table.files[name].are_blank())
            survey = survey_images(table, rows, self._recipe.workers, name=name)
            sizes += [survey.shapes[index] for index in np.unique(survey.shape_indices).tolist()]
        return np.array(sizes, np.int64).reshape(-1, 2)

    def _array_fields(self) -> list[Field]:
        fields: list[Field] = []
        is_random = self._cropping.varies or self._cropping.has_flips
        for name, headers in self._array_shapes.headers(self._arrangement.buckets).items():
            is_latent = name not in self._sources[0].file_types
            # A latent with two axes is a text's embedding. A user's own array may be a map, such as of depths.
            may_be_spatial = self._array_shapes.most_axes(name) >= (3 if is_latent else 2)
            if is_random and may_be_spatial:
                raise SettingError(_LATENTS_CANNOT_FOLLOW if is_latent else _FILES_CANNOT_FOLLOW)
            fields.append(self._latents(name, headers) if is_latent else self._user_files(name, headers))
        return fields

    def _user_files(self, name: str, headers: Headers) -> UserFiles:
        return UserFiles(UserArrays(name, [source.file_types[name] for source in self._sources]), headers)

    def _latents(self, name: str, headers: Headers) -> Array:
        files = ArrayFiles(functools.partial(read_sample, self._catalog.without_columns()))
        if any(source.preload for source in self._sources):
            samples = self._arrangement.samples()
            is_preloaded = np.array([source.preload for source in self._sources])[self._catalog.source_indices(samples)]
            files.preload([(sample, name) for sample in samples[is_preloaded].tolist()], self._recipe.workers)
        dtype = self._recipe.pixels.dtype
        return Array(name, torch.float32 if dtype == torch.uint8 else dtype, headers, files)
