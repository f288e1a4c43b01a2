"""Finds each sample's shape, and the bucket that it falls in."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from loaders.building.array_shapes import ArrayShapes
from loaders.building.recipe import Recipe
from loaders.errors import DatasetError
from loaders.fields.array import ArrayBucketing
from loaders.fields.bucketing import Bucketing, OneBucket, PictureBucketing
from loaders.images.survey import Survey
from loaders.sources.account import Skipped, Stage, summarize, warn_of_skipped
from loaders.sources.catalog import Catalog
from loaders.sources.select.identity import in_part
from loaders.sources.source import Source

TOO_SMALL = "too small for any bucket without enlarging"


class Placed(NamedTuple):
    """One source's samples or packs, each with the id of its bucket's shape.

    With several resolutions, an item is listed once for each.
    """

    items: np.ndarray
    shape_ids: np.ndarray


class Placer:
    """Gives samples their buckets' shapes, and keeps account of those that get none.

    With `is_quiet` it warns of nothing, as when an earlier set is arranged again.
    """

    def __init__(self, sources: Sequence[Source], catalog: Catalog, recipe: Recipe, is_quiet: bool = False) -> None:
        self.sources = sources
        self.catalog = catalog
        self.recipe = recipe
        self.is_quiet = is_quiet
        self._bucketings = [_bucketing_of(source, recipe) for source in sources]
        # The first source decides what kind of buckets there are.
        self.bucketing = self._bucketings[0]
        self.buckets = recipe.buckets_of(sources[0])
        self.shape_ids: dict[Any, int] = {}
        self.array_shapes = ArrayShapes(sources, catalog, recipe)
        self.stages: list[list[Stage]] = [[] for _ in sources]  # what each source has lost here

    def place_all(self) -> list[Placed]:
        """Returns each source's samples. Shapes that can share a batch have one id."""
        placed = [self._place(source) for source in range(len(self.sources))]
        shapes = self.bucketing.merged(list(self.shape_ids))
        if shapes == list(self.shape_ids):
            return placed
        self.shape_ids = {}
        new_ids = self._ids_of(shapes)
        return [Placed(samples, new_ids[shape_ids]) for samples, shape_ids in placed]

    def survey(self, source: int, rows: np.ndarray) -> Survey:
        """Returns the shapes that decide these rows' buckets."""
        rows, unreadable = self.array_shapes.survey_beside_pictures(source, rows)
        survey = self._bucketings[source].survey(self.catalog.tables[source], rows, self.recipe.workers)
        return survey._replace(skipped=unreadable + survey.skipped)

    def assign(self, source: int, shapes: list[Any]) -> Placed:
        """Gives surveyed shapes their buckets. The items are indexes in `shapes`."""
        indexes, bucket_shapes = self._bucketings[source].assign(shapes)
        return Placed(indexes, self._ids_of(bucket_shapes))

    def report(self, source: int, used: int, skipped: list[Skipped]) -> None:
        """Notes how many of a source's samples have a bucket, and which have none. Stops if none has."""
        name = self.sources[source].name
        if not used:
            example = f". {skipped[0].path}: {skipped[0].reason}" if skipped else ""
            raise DatasetError(f"no sample of {name} can be used: {summarize(skipped)}{example}")
        if not self.is_quiet:
            warn_of_skipped(name, used, skipped)
        self.stages[source].append(Stage(skipped, used))

    def _place(self, source: int) -> Placed:
        """Returns the samples of one source that are in the split and fit a bucket."""
        rows = self._rows_in_split(source)
        survey = self.survey(source, rows)
        indexes, shape_ids = self._assign_rows(source, survey)
        names = self.catalog.tables[source].names
        too_small = [Skipped(names[row], TOO_SMALL) for row in np.delete(survey.rows, indexes).tolist()]
        if len(rows):
            self.report(source, len(survey.rows) - len(too_small), survey.skipped + too_small)
        return Placed(survey.rows[indexes] + self.catalog.starts[source], shape_ids)

    def _rows_in_split(self, source: int) -> np.ndarray:
        table = self.catalog.tables[source]
        usable = table.usable()
        split = self.recipe.split
        if not split:
            return usable
        rows = usable[in_part(table, usable, split.holds)]
        if not len(rows) and len(self.sources) == 1:
            raise DatasetError(f"none of the {len(usable)} samples in {self.sources[0].name} falls in {split}")
        return rows

    def _assign_rows(self, source: int, survey: Survey) -> Placed:
        """Gives a survey's rows their buckets, working on each distinct shape once. The items are indexes in it."""
        assigned = self.assign(source, survey.shapes)
        # The shapes are listed in rising order, and anew for each resolution.
        restarts = np.flatnonzero(np.diff(assigned.items) <= 0) + 1
        indexes = []
        shape_ids = []
        for distinct, their_ids in zip(np.split(assigned.items, restarts), np.split(assigned.shape_ids, restarts)):
            id_of_distinct = np.full(len(survey.shapes), -1, np.int32)
            id_of_distinct[distinct] = their_ids
            id_of_row = id_of_distinct[survey.shape_indices]
            indexes.append(np.flatnonzero(id_of_row >= 0))
            shape_ids.append(id_of_row[indexes[-1]])
        return Placed(np.concatenate(indexes), np.concatenate(shape_ids))

    def _ids_of(self, shapes: list[Any]) -> np.ndarray:
        """Returns each shape's id. A new shape gets the next one."""
        return np.array([self.shape_ids.setdefault(shape, len(self.shape_ids)) for shape in shapes], np.int64)


def _bucketing_of(source: Source, recipe: Recipe) -> Bucketing:
    """Returns the bucketing of the entry whose shape decides a sample's bucket."""
    if not source.pictures:
        return ArrayBucketing(source.arrays, source.file_types)
    size = recipe.size_of(source)
    if size is None:
        return OneBucket()
    return PictureBucketing(size, recipe.buckets_of(source), recipe.decoding)
