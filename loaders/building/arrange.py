"""Opened sources and the loader's settings -> the arrangement that plans are drawn from."""

from __future__ import annotations

import dataclasses
import logging
from fractions import Fraction
from typing import Any, NamedTuple, Sequence

import numpy as np

from loaders.building.origin import Origin
from loaders.building.portions import nearest_shape, with_parts
from loaders.building.recipe import Recipe
from loaders.checks import non_defaults
from loaders.errors import DatasetError, SettingError
from loaders.fields.array import ArrayBucketing, of_any_length
from loaders.fields.bucketing import Bucketing, OneBucket, PictureBucketing
from loaders.images.survey import Survey
from loaders.plan.arrangement import Arrangement, Bucket, PackList, sort_into_buckets
from loaders.plan.buckets import misfit
from loaders.plan.locality import Locality, joined_runs
from loaders.plan.portions import describe_rows
from loaders.sources.account import Skipped, Stage, summarize, warn_of_skipped
from loaders.sources.catalog import Catalog
from loaders.sources.pack_list import read_pack_list
from loaders.sources.select.identity import in_part
from loaders.sources.source import Source
from loaders.sources.table import SampleTable

log = logging.getLogger("loaders")

_TOO_SMALL = "too small for any bucket without enlarging"
_NOTABLE_MISFIT = 1.5
_MOST_REPEATED = 100_000_000  # shuffling them takes gigabytes


class _Placed(NamedTuple):
    """One source's samples or packs, each with the number of its shape. Several resolutions list one several times."""

    units: np.ndarray
    shape_numbers: np.ndarray


@dataclasses.dataclass
class Arranger:
    sources: Sequence[Source]
    catalog: Catalog
    recipe: Recipe
    rows: tuple[int, ...] = ()
    reports: bool = True  # False where an earlier set is arranged again

    def __post_init__(self) -> None:
        self.stages: list[list[Stage]] = [[] for _ in self.sources]  # what each source has lost here
        self.array_headers: dict[Any, list[Any]] | None = None
        self.packs, self.split, self.workers = self.recipe.packs, self.recipe.split, self.recipe.workers
        self.has_spatial_arrays = False  # Some that lie beside pictures have the shape of a latent.
        self._bucketings = [_bucketing_of(source, self.recipe) for source in self.sources]
        self.bucketing = self._bucketings[0]  # The first source decides the buckets' shapes.
        self._buckets = self.recipe.buckets_of(self.sources[0])
        self._shape_numbers: dict[Any, int] = {}
        self._surveyed_arrays: dict[int, Survey] = {}  # by source, where they lie beside pictures
        self._warned_of_mixed_pack = False

    def arrange(self) -> Arrangement:
        if self.packs and self.packs.batches is not None:
            buckets, pack_list = self._listed(self.packs.batches)
        else:
            placed = self._merged([self._place(number) for number in range(len(self.sources))])
            buckets, pack_list = self._mixed(self._in_first_shapes(placed) if self.rows else placed), None
            if self.packs:
                rows = [self.packs.rows(*(1, *self.bucketing.dimensions(bucket.shape))[-2:]) for bucket in buckets]
                buckets = [dataclasses.replace(bucket, pack_rows=count) for bucket, count in zip(buckets, rows)]
        if len(buckets) > 1 and not (self.bucketing.can_crop or self._buckets):
            examples = " and ".join(self._describe_latent(bucket) for bucket in buckets[:2])
            raise DatasetError(f"the latents differ in shape, such as {examples}; buckets=True batches them by shape")
        if self.rows:
            buckets = with_parts(buckets, self.catalog, self.bucketing.can_crop)
        if self._surveyed_arrays:
            self.array_headers = self._array_headers(buckets)
        locality = None if pack_list else _locality_of(self.catalog)
        origin = Origin(self.sources, self.recipe, _arrange_again)
        arrangement = Arrangement(
            tuple(buckets), pack_list, self._settings(), locality, self.rows, origin.settings(), origin
        )
        if arrangement.size > max(_MOST_REPEATED, 100 * self.catalog.starts[-1]):
            raise DatasetError(f"with these repeats an epoch would hold {arrangement.size:,} samples; lower them")
        return arrangement

    def _settings(self) -> dict[str, Any]:
        shares = [source.weight or source.repeats for source in self.sources]
        listed = self.packs and self.packs.batches is not None
        sizes = [self.recipe.size_of(source) for source in self.sources]
        return {
            "image_size": self.bucketing.size,
            "buckets": self._buckets and (non_defaults(self._buckets) or True),
            "packs": "listed" if listed else self.packs and non_defaults(self.packs),
            "split": self.split and f"{self.split.part} {self.split.validation}",
            "weights" if self.sources[0].weight else "repeats": shares if set(shares) != {1} else None,
            "rows": describe_rows(self.rows),
            "sources' sizes": sizes if len(set(map(str, sizes))) > 1 else None,
        }

    def _place(self, source: int) -> _Placed:
        table = self.catalog.tables[source]
        rows = table.usable()
        if self.split:
            count = len(rows)
            rows = rows[in_part(table, rows, self.split.holds)]
            if not len(rows) and len(self.sources) == 1:
                raise DatasetError(f"none of the {count} samples in {self._name(source)} falls in {self.split}")
        survey = self._survey(source, rows)
        places, shape_numbers = self._assign_distinct(source, survey.shapes, survey.numbers)
        small = [Skipped(table.names[row], _TOO_SMALL) for row in np.delete(survey.rows, places).tolist()]
        if len(rows):
            self._report(source, len(survey.rows) - len(small), survey.skipped + small)
        return _Placed(survey.rows[places] + self.catalog.starts[source], shape_numbers)

    def _merged(self, placed: list[_Placed]) -> list[_Placed]:
        """Gives one number to the shapes that can share a batch."""
        shapes = self.bucketing.merged(list(self._shape_numbers))
        if shapes == list(self._shape_numbers):
            return placed
        self._shape_numbers = {}
        numbers = self._numbered(shapes)
        return [part._replace(shape_numbers=numbers[part.shape_numbers]) for part in placed]

    def _survey(self, source: int, rows: np.ndarray) -> Survey:
        """Finds the shapes that decide the rows' buckets, and those of any arrays that lie beside pictures."""
        table = self.catalog.tables[source]
        names = list(self.sources[source].places_by_kind["latent"])
        skipped = []
        if names and self.sources[source].pictures:
            arrays = self._surveyed_arrays[source] = ArrayBucketing(names).survey(table, rows, self.workers)
            self.has_spatial_arrays |= any(len(header) > 3 for shape in arrays.shapes for header in shape)
            rows, skipped = arrays.rows, arrays.skipped
        survey = self._bucketings[source].survey(table, rows, self.workers)
        return survey._replace(skipped=skipped + survey.skipped)

    def _array_headers(self, buckets: Sequence[Bucket]) -> dict[Any, list[Any]]:
        """For latents beside pictures. An entry whose shapes differ within any bucket has None in all."""
        numbers = np.zeros(self.catalog.starts[-1], np.int64)
        shapes: list[Any] = []
        for source, survey in self._surveyed_arrays.items():
            numbers[survey.rows + self.catalog.starts[source]] = survey.numbers + len(shapes)
            shapes += survey.shapes
        met = {
            bucket.shape: list(map(set, zip(*map(shapes.__getitem__, np.unique(numbers[bucket.samples]).tolist()))))
            for bucket in buckets
        }
        by_entry = [self._shared_headers(own) for own in zip(*met.values())]
        return dict(zip(met, map(list, zip(*by_entry))))

    def _shared_headers(self, by_bucket: Sequence[set[Any]]) -> list[Any]:
        """Takes an entry's distinct headers in each bucket, and returns one for each bucket."""
        if self.recipe.pads_to_longest and any(len(headers) > 1 for headers in by_bucket):
            by_bucket = [set(map(of_any_length, headers)) for headers in by_bucket]
        if any(len(headers) > 1 for headers in by_bucket):
            return [None] * len(by_bucket)
        return [headers.pop() for headers in by_bucket]

    def _in_first_shapes(self, placed: list[_Placed]) -> list[_Placed]:
        """A batch needs rows from the first source, so the others' pictures go to the nearest bucket that it has."""
        shapes, own = list(self._shape_numbers), np.unique(placed[0].shape_numbers)
        if not (self.bucketing.can_crop and len(own)):
            return placed
        nearest = own[[nearest_shape(shape, [shapes[number] for number in own.tolist()]) for shape in shapes]]
        return [part._replace(shape_numbers=nearest[part.shape_numbers]) for part in placed]

    def _assign(self, source: int, found: list[Any]) -> _Placed:
        """Gives surveyed shapes their buckets. The units are places in `found`."""
        places, shapes = self._bucketings[source].assign(found)
        return _Placed(places, self._numbered(shapes))

    def _assign_distinct(self, source: int, shapes: list[Any], numbers: np.ndarray) -> _Placed:
        """Gives samples their buckets, from the distinct `shapes` and each sample's number among them."""
        chosen, assigned = self._assign(source, shapes)
        passes, parts = np.flatnonzero(np.diff(chosen) <= 0) + 1, []  # one for each resolution
        for own, theirs in zip(np.split(chosen, passes), np.split(assigned, passes)):
            table = np.full(len(shapes), -1, np.int32)
            table[own] = theirs
            places = np.flatnonzero(table[numbers] >= 0)
            parts.append((places, table[numbers[places]]))
        return _Placed(*map(np.concatenate, zip(*parts)))

    def _numbered(self, shapes: list[Any]) -> np.ndarray:
        return np.array([self._shape_numbers.setdefault(shape, len(self._shape_numbers)) for shape in shapes], np.int64)

    def _mixed(self, placed: list[_Placed], per_sample: bool = True) -> Sequence[Bucket]:
        counts = [len(part.units) for part in placed]
        if not any(counts):
            raise DatasetError(f"no sample of any source falls in {self.split}")
        groups, totals = [], []
        own_repeats: list[list[Fraction]] = []
        for source, (table, part) in enumerate(zip(self.catalog.tables, placed)):
            numbers: np.ndarray = np.zeros(len(part.units), np.int32)
            values, sizes = np.ones(1), np.array([len(part.units)])
            if per_sample and table.repeats is not None:
                factors = table.repeats[part.units - self.catalog.starts[source]]
                values, numbers, sizes = np.unique(factors, return_inverse=True, return_counts=True)
            groups.append(numbers + sum(map(len, own_repeats)))
            own_repeats.append([Fraction(str(value)) for value in values.tolist()])
            totals.append(sum(factor * size for factor, size in zip(own_repeats[-1], sizes.tolist())))
        scales = [Fraction(str(source.repeats)) for source in self.sources]
        if self.sources[0].weight:
            weights = [Fraction(str(source.weight)) * bool(count) for source, count in zip(self.sources, counts)]
            scales = [sum(totals) * weight / sum(weights) / (total or 1) for weight, total in zip(weights, totals)]
        repeats = [scale * factor for scale, own in zip(scales, own_repeats) for factor in own]
        for source, count in enumerate(counts):
            if not count and self.reports:
                log.warning("no sample of %s falls in %s", self._name(source), self.split)
        units, shape_numbers = (np.concatenate(column) for column in zip(*placed))
        shapes = sorted(
            self._shape_numbers, key=self._buckets.sort_key if self._buckets else None
        )  # not by which came first
        ranks = np.argsort([self._shape_numbers[shape] for shape in shapes]).astype(np.int32)
        return sort_into_buckets(units, ranks[shape_numbers], shapes, np.concatenate(groups), repeats)

    def _listed(self, batches: Any) -> tuple[Sequence[Bucket], PackList]:
        several_sizes = self._buckets and len(self._buckets.resolutions or ()) > 1
        if len(self.sources) > 1 or self.split or several_sizes:
            raise SettingError(
                "Packs.batches fixes the samples of every batch, so it takes one source, one resolution and no split; "
                "Packs(pixels=...) and Packs(tokens=...) work with all of these"
            )
        table = self.catalog.tables[0]
        listed = read_pack_list(batches, table)
        wanted = np.intersect1d(table.usable(), [sample for pack in listed for sample in pack])
        survey = self._survey(0, wanted)
        shapes = dict(zip(survey.rows.tolist(), self.bucketing.merged(survey.each_shape())))
        packs = list(filter(None, ([sample for sample in pack if sample in shapes] for pack in listed)))
        placed = self._assign(0, [self._pack_shape(table, pack, shapes) for pack in packs])
        used = [sample for pack in placed.units.tolist() for sample in packs[pack]]
        reasons = {
            "in no listed pack": np.setdiff1d(table.usable(), wanted),
            _TOO_SMALL: np.setdiff1d(survey.rows, used),
        }
        left_out = [Skipped(table.names[row], reason) for reason, rows in reasons.items() for row in rows.tolist()]
        self._report(0, len(set(used)), survey.skipped + left_out)
        pack_list = PackList.of(packs)
        # Substitutes are samples, not packs.
        return [
            dataclasses.replace(bucket, samples=np.unique(np.concatenate([pack_list[n] for n in bucket.samples])))
            for bucket in self._mixed([placed], per_sample=False)
        ], pack_list

    def _pack_shape(self, table: SampleTable, pack: list[int], shapes: dict[int, Any]) -> Any:
        """What the pack as a whole is bucketed as: for images, the one of median aspect."""
        if not self.bucketing.can_crop:
            for sample in pack:
                if shapes[sample] != shapes[pack[0]]:
                    keys = f"{table.names[pack[0]]} and {table.names[sample]}"
                    raise DatasetError(f"Packs.batches puts {keys} in one batch, but they differ in shape")
            return shapes[pack[0]]
        if not self._buckets:
            return shapes[pack[0]]
        sizes = np.array([shapes[sample] for sample in pack])
        median = sizes[np.argsort(sizes[:, 1] / sizes[:, 0], kind="stable")[len(pack) // 2]]
        worst = int(misfit(sizes, median).argmax())
        if misfit(sizes[worst], median) > _NOTABLE_MISFIT and not self._warned_of_mixed_pack:
            self._warned_of_mixed_pack = True
            log.warning(
                "Packs.batches mixes shapes, so images such as %s lose much to the crop", table.names[pack[worst]]
            )
        return median if self._buckets.enlarge else np.minimum(median, sizes.min(axis=0))

    def _report(self, source: int, used: int, skipped: list[Skipped]) -> None:
        if not used:
            detail = f". {skipped[0].path}: {skipped[0].reason}" if skipped else ""
            raise DatasetError(f"no sample of {self._name(source)} can be used: {summarize(skipped)}{detail}")
        if self.reports:
            warn_of_skipped(self._name(source), used, skipped)
        self.stages[source].append(Stage(skipped, used))

    def _describe_latent(self, bucket: Bucket) -> str:
        _, table, row = self.catalog.find(int(bucket.samples[0]))
        return f"{table.first_path(row)}, {self.bucketing.describe(bucket.shape)},"

    def _name(self, source: int) -> str:
        return self.sources[source].name


def _bucketing_of(source: Source, recipe: Recipe) -> Bucketing:
    """Returns that of the field whose shape decides a sample's bucket."""
    if not source.pictures:
        return ArrayBucketing(list(source.places_by_kind["latent"]))
    size = recipe.size_of(source)
    return OneBucket() if size is None else PictureBucketing(size, recipe.buckets_of(source), recipe.decoding)


def _arrange_again(sources: Sequence[Source], catalog: Catalog, recipe: Recipe) -> Arrangement:
    return Arranger(sources, catalog, recipe, reports=False).arrange()


def _locality_of(catalog: Catalog) -> Locality | None:
    """None without shards. A loose file is a run of its own."""
    tables: Any = catalog.tables
    windows = [table.reader.window for table in tables if table.reader.window]
    if not windows:
        return None
    parts = [table.reader.runs if table.reader.window else np.arange(len(table)) for table in tables]
    return Locality(joined_runs(parts), max(windows))
