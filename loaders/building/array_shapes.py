"""Works out the shape that each entry of arrays has in each bucket."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from loaders.building.recipe import Recipe
from loaders.fields.array import ArrayBucketing, Header, Headers, of_any_length
from loaders.images.survey import Survey
from loaders.plan.arrangement import Bucket
from loaders.sources.account import Skipped
from loaders.sources.catalog import Catalog
from loaders.sources.source import Source


class ArrayShapes:
    """The shapes of a loader's arrays.

    Without pictures, the arrays decide the buckets, so a bucket's shape is their headers. Beside pictures, a bucket
    may hold arrays of several shapes, which shows only in a survey of their own.
    """

    def __init__(self, sources: Sequence[Source], catalog: Catalog, recipe: Recipe) -> None:
        self._sources = sources
        self._catalog = catalog
        self._recipe = recipe
        self._surveys: dict[int, Survey] = {}  # by source

    def survey_beside_pictures(self, source: int, rows: np.ndarray) -> tuple[np.ndarray, list[Skipped]]:
        """Notes the shapes of any arrays that lie beside pictures. Returns the readable rows, and the others' files."""
        arrays = self._sources[source].arrays
        file_types = self._sources[source].file_types
        if not (arrays and self._sources[source].pictures):
            return rows, []
        survey = ArrayBucketing(arrays, file_types).survey(self._catalog.tables[source], rows, self._recipe.workers)
        self._surveys[source] = survey
        return survey.rows, survey.skipped

    def most_axes(self, name: str) -> int:
        """Returns the most axes that an entry's arrays have, or 0 unless they lie beside pictures."""
        index = self._sources[0].arrays.index(name)
        return max((len(shape[index]) - 1 for survey in self._surveys.values() for shape in survey.shapes), default=0)

    def headers(self, buckets: Sequence[Bucket]) -> dict[str, Headers]:
        """Returns each entry's header in each bucket."""
        by_bucket = self._distinct_shapes(buckets)
        headers: dict[str, Headers] = {}
        for index, name in enumerate(self._sources[0].arrays):
            distinct = [{shape[index] for shape in shapes} for shapes in by_bucket]
            headers[name] = dict(zip((bucket.shape for bucket in buckets), self._one_each(distinct)))
        return headers

    def _distinct_shapes(self, buckets: Sequence[Bucket]) -> list[list[Any]]:
        """Returns the shapes that each bucket's samples have. A shape has a header for each entry."""
        if not self._surveys:
            return [[bucket.shape] for bucket in buckets]
        shapes: list[Any] = []
        shape_of_sample = np.zeros(self._catalog.starts[-1], np.int64)
        for source, survey in self._surveys.items():
            shape_of_sample[survey.rows + self._catalog.starts[source]] = survey.shape_indices + len(shapes)
            shapes += survey.shapes
        return [[shapes[index] for index in np.unique(shape_of_sample[bucket.samples])] for bucket in buckets]

    def _one_each(self, by_bucket: Sequence[set[Header]]) -> Sequence[Header | None]:
        """Takes an entry's distinct headers in each bucket, and returns one for each.

        If they differ within any bucket, the entry is a list in all of them, which None stands for.
        """
        if self._recipe.pads_to_longest and any(len(headers) > 1 for headers in by_bucket):
            by_bucket = [set(map(of_any_length, headers)) for headers in by_bucket]
        if any(len(headers) > 1 for headers in by_bucket):
            return [None] * len(by_bucket)
        return [headers.pop() for headers in by_bucket]
