"""`Origin`: arranges today's samples by an earlier run's settings, so that its epoch can be planned again."""

from __future__ import annotations

import contextlib
import copy
from typing import Iterator, Sequence

import numpy as np

from loaders.building import saved_settings
from loaders.building.arrange import arrange
from loaders.building.opening import open_for_loader
from loaders.building.placing import Placer
from loaders.building.recipe import Recipe
from loaders.building.saved_settings import Saved
from loaders.errors import SettingError, StateError
from loaders.plan.arrangement import Arrangement
from loaders.plan.locality import Locality, joined_runs
from loaders.sources.catalog import Catalog
from loaders.sources.select.apply import limit
from loaders.sources.source import Source
from loaders.sources.table import SampleTable

# The rest of a recipe holds models and devices, which must not be kept alive from here.
_ARRANGING = "size", "pixels", "buckets", "packs", "split", "decoding", "captions", "workers"


class Origin:
    """The sources and settings that an arrangement was made from.

    In its methods, `saved` are an earlier run's `settings`, and `indexes` tell which of today's sources that run had.
    Callers check each result against a digest in the saved state.
    """

    def __init__(self, sources: Sequence[Source], recipe: Recipe) -> None:
        self._sources = sources
        self._needs_text = bool(recipe.encoders)
        self._recipe = Recipe(**{name: getattr(recipe, name) for name in _ARRANGING})
        self.settings = saved_settings.save_settings(sources, recipe)

    def reopened(self, saved: Saved, indexes: Sequence[int], catalog: Catalog) -> list[SampleTable]:
        """Returns each source's table under its earlier filters.

        Its limit is applied later, since that depends on which shards there were.
        """
        tables = []
        with _blaming_state():
            for index, earlier in zip(indexes, saved["sources"]):
                table = catalog.tables[index]
                if not saved_settings.filters_as_saved(earlier, self.settings["sources"][index]):
                    source = saved_settings.source_filtered_as_saved(earlier, self._sources[index])
                    keeps_sizes = self._recipe.size is None
                    table, _ = open_for_loader(source, self._recipe.captions, self._needs_text, keeps_sizes)
                tables.append(table)
        return tables

    def arranged(
        self,
        saved: Saved,
        indexes: Sequence[int],
        tables: Sequence[SampleTable],
        rows: Sequence[Sequence[range]],
        window: int,
    ) -> Arrangement:
        """Returns the earlier arrangement, as if each table held only its `rows`."""
        with _blaming_state():
            today = [self._sources[index] for index in indexes]
            sources = list(map(saved_settings.source_mixed_as_saved, saved["sources"], today))
            recipe = saved_settings.recipe_as_saved(saved, self._recipe)
        masks = list(map(_mask_of, tables, rows))
        catalog = Catalog(list(map(_narrowed, tables, masks, sources)))
        arrangement = arrange(Placer(sources, catalog, recipe, is_quiet=True))

        buckets = arrangement.buckets
        has_new_rows = not all(mask.all() for mask in masks)
        if has_new_rows:
            numbers = _earlier_numbers(np.concatenate(masks))
            buckets = tuple(bucket.renumbered(numbers) for bucket in buckets)
        locality = None
        if arrangement.locality:
            runs = joined_runs(list(map(_earlier_runs, tables, masks))) if has_new_rows else arrangement.locality.runs
            locality = Locality(runs, window)
        return Arrangement(buckets, arrangement.packs, locality=locality, made_with=dict(saved))


@contextlib.contextmanager
def _blaming_state() -> Iterator[None]:
    """Turns the errors that edited or damaged settings cause into a StateError."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, SettingError) as error:
        raise StateError(f"the saved settings cannot be used: {error}") from error


def _mask_of(table: SampleTable, stretches: Sequence[range]) -> np.ndarray:
    mask = np.zeros(len(table), bool)
    for stretch in stretches:
        mask[stretch.start : stretch.stop] = True
    return mask


def _narrowed(table: SampleTable, mask: np.ndarray, source: Source) -> SampleTable:
    """Returns a copy of a table that keeps only the masked rows, up to the source's limit."""
    table = copy.copy(table)
    table.keep(mask)
    limit(table, source.limit)
    return table


def _earlier_numbers(mask: np.ndarray) -> np.ndarray:
    """Returns the number that each masked sample had when there were no others."""
    numbers: np.ndarray = np.cumsum(mask, dtype=np.int32 if len(mask) < 2**31 else np.int64)
    numbers -= 1
    return numbers


def _earlier_runs(table: SampleTable, mask: np.ndarray) -> np.ndarray:
    """Returns each masked row's run, numbered as when the table held no other rows."""
    if not table.reader.window:
        return np.arange(np.count_nonzero(mask))
    runs: np.ndarray = table.reader.runs[mask]
    runs[1:] = np.cumsum(runs[1:] != runs[:-1], dtype=runs.dtype)
    runs[0] = 0
    return runs
