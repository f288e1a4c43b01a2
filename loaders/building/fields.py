"""Opened sources -> the fields that make a batch's entries."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Any, Sequence

import numpy as np
import torch

from loaders.building.arrange import Arranger
from loaders.building.entries import kinds_of, options_of, pixels_of
from loaders.errors import SettingError
from loaders.fields.array import Array, ArrayFiles, read_sample
from loaders.fields.cropping import Cropping, CropRule
from loaders.fields.details import Conditioning, Presence
from loaders.fields.field import Field
from loaders.fields.layer import Layer
from loaders.fields.picture import Pictures
from loaders.fields.text import Text
from loaders.fields.unaligned import Unaligned
from loaders.fields.value import Value
from loaders.images.crop import Size
from loaders.images.survey import survey_images
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.sources.captions import Captions
from loaders.sources.source import Source


class FieldMaker:
    """`arranger` has the sources, their catalog and the recipe, and knows the shapes of arrays beside pictures."""

    def __init__(self, arranger: Arranger, arrangement: Arrangement) -> None:
        self._arranger = arranger
        self._arrangement = arrangement
        self._sources = arranger.sources
        self._catalog = arranger.catalog
        self._recipe = arranger.recipe
        self._cropping = Cropping(list(map(self._crop_rule, self._sources)))

    def fields(self, rules: Sequence[Captions]) -> list[Field]:
        """Returns them in the order in which they fill a row. `rules` are each source's."""
        first = self._sources[0]
        kinds = kinds_of(first, self._catalog.tables[0])
        layers = [self._layer(name, kind) for name, kind in kinds.items() if kind != "latent"]
        aligned = [layer for layer in layers if layer.options.aligned and self._recipe.size]
        arrays = [name for name, kind in kinds.items() if kind == "latent"]
        values = {name: self._value(name) for name in first.columns_by_name}

        fields: list[Field] = []
        if aligned:
            fields.append(Pictures(aligned[0], aligned, self._cropping, self._side()))
        if aligned and self._recipe.details and not self._recipe.transform:  # It may change the geometry.
            fields.append(Conditioning(self._cropping))
        fields += [self._unaligned(layer) for layer in layers if layer not in aligned]
        fields += [Presence(layer, self._slots(layer.name)) for layer in layers if layer.options.optional]
        if arrays:
            fields.append(self._arrays(arrays))
        rules = [each.for_table(table) for each, table in zip(rules, self._catalog.tables)]
        return [*fields, Text(rules, self._recipe.encoders, self._recipe.details, values), *values.values()]

    def _crop_rule(self, source: Source) -> CropRule:
        buckets = self._recipe.buckets_of(source)
        # A source's portion of a batch may be cropped to a bucket that is not its own.
        enlarge = buckets is None or buckets.enlarge or bool(self._arrangement.rows)
        return CropRule(source.crop or self._recipe.crop, enlarge)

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
        first = self._sources[0]
        cropping = Cropping([CropRule(rule.crop) for rule in self._cropping.rules])
        field = Unaligned(layer, self._slots(layer.name), cropping)
        wanted: Any = layer.options.size
        usual = self._recipe.size_of(first)
        if layer.name in first.views:
            field = dataclasses.replace(field, view=1 + first.views.index(layer.name))
            wanted = wanted or usual
        if wanted is None and usual is None:
            return field
        size = Size(*wanted) if isinstance(wanted, tuple) else None
        area = wanted**2 if isinstance(wanted, int) else math.prod(size or usual or ())
        buckets = Buckets(step=(self._recipe.buckets_of(first) or Buckets()).step)
        field = dataclasses.replace(field, buckets=buckets, area=area, size=size)
        if size is None and field.slots == [layer.name]:
            sizes = np.unique(field.output_sizes(self._picture_sizes(layer.name)), axis=0).tolist()
            if len(sizes) == 1:
                return dataclasses.replace(field, size=Size(*sizes[0]))
        return field

    def _picture_sizes(self, name: str) -> np.ndarray:
        """Returns the distinct sizes of an entry's pictures in each source."""
        sizes = []
        for table in self._catalog.tables:
            having = np.flatnonzero(table.is_usable() & ~table.files[name].are_blank())
            survey = survey_images(table, having, self._recipe.workers, name=name)
            sizes += [survey.shapes[number] for number in np.unique(survey.numbers).tolist()]
        return np.array(sizes, np.int64).reshape(-1, 2)

    def _arrays(self, names: list[str]) -> Array:
        if self._arranger.has_spatial_arrays and (self._cropping.varies or self._cropping.has_flips):
            raise SettingError(
                "stored latents cannot follow their pictures' random crops or flips; leave those out of Crop, or let "
                "Cache(latents=Encoder(...)) encode each crop"
            )
        files = ArrayFiles(functools.partial(read_sample, self._catalog.without_columns()))
        if any(source.preload for source in self._sources):
            samples = self._arrangement.samples().tolist()
            wanted = (sample for sample in samples if self._sources[self._catalog.find(sample)[0]].preload)
            files.preload(itertools.product(wanted, names), self._recipe.workers)
        dtype = self._recipe.pixels.dtype
        return Array(names, torch.float32 if dtype == torch.uint8 else dtype, self._arranger.array_headers, files)
