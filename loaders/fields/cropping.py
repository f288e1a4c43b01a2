"""Plans the crops and flips of a task's rows, each by its source's rule."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from loaders.checks import non_defaults
from loaders.fields.rows import Rows, as_index
from loaders.images.crop import Crop
from loaders.images.crop_plan import CropPlan
from loaders.plan.arrangement import equal_runs
from loaders.plan.randomness import Purpose, uniform


class CropRule(NamedTuple):
    """One source's crop, and whether it may enlarge a picture."""

    crop: Crop = Crop()
    enlarge: bool = True


@dataclasses.dataclass(frozen=True)
class Cropping:
    """Chooses rows' crops and flips. `rules` has one for each source, and `members` are always some of the rows."""

    rules: Sequence[CropRule]

    @cached_property
    def distinct(self) -> list[CropRule]:
        return list(dict.fromkeys(self.rules))

    @cached_property
    def varies(self) -> bool:
        """Whether a picture can get different boxes."""
        return any(rule.crop.varies for rule in self.distinct)

    @cached_property
    def has_flips(self) -> bool:
        return any(rule.crop.flip for rule in self.distinct)

    def unflipped(self) -> Cropping:
        return Cropping([CropRule(dataclasses.replace(crop, flip=0), enlarge) for crop, enlarge in self.rules])

    def fingerprint(self) -> dict[str, Any]:
        """Returns the first source's crop, and those that differ from it, for saved state."""
        first = self.rules[0]
        others = {source: non_defaults(rule.crop) for source, rule in enumerate(self.rules) if rule != first}
        return {"crop": non_defaults(first.crop), "sources' crops": others or None}

    def rule(self, rows: Rows, row: int) -> CropRule:
        return self.rules[rows.sources.item(row)]

    def by_rule(self, rows: Rows, members: Sequence[int]) -> Iterator[tuple[CropRule, Any]]:
        """Yields each rule that some of these rows have, with their indexes among them."""
        if len(self.distinct) == 1:
            yield self.rules[0], slice(None)
            return
        rule_ids = list(map(self.distinct.index, self._rules_of(rows, members)))
        for rule_id, indexes in equal_runs(np.array(rule_ids)):
            yield self.distinct[rule_id], indexes

    def flips(self, rows: Rows, members: Sequence[int]) -> np.ndarray:
        """Returns whether each of these rows is mirrored. All of a sample's pictures share that."""
        if not self.has_flips:
            return np.zeros(len(members), bool)
        chances = [rule.crop.flip for rule in self._rules_of(rows, members)]
        return uniform(rows.crop_seeds[as_index(members)], Purpose.CROP)[:, 0] < chances

    def plan(self, rows: Rows, members: Sequence[int], sizes: np.ndarray) -> CropPlan:
        """Returns the crops of these rows' first pictures, which have these sizes. Several fields ask for the same."""
        key = id(self), tuple(members), sizes.tobytes()
        if key not in rows.plans:
            outputs = np.full(sizes.shape, rows.shape, np.int64)
            rows.plans[key] = self._plan(rows, members, sizes, outputs, rows.crop_seeds, Purpose.CROP)
        return rows.plans[key]

    def plan_own(
        self, rows: Rows, members: Sequence[int], sizes: np.ndarray, outputs: np.ndarray, seeds: np.ndarray
    ) -> CropPlan:
        """Returns the crops of pictures that have their own output sizes and `seeds`, and share only the flip."""
        return self._plan(rows, members, sizes, outputs, seeds, Purpose.OWN_CROP)

    def _plan(
        self,
        rows: Rows,
        members: Sequence[int],
        sizes: np.ndarray,
        outputs: np.ndarray,
        seeds: np.ndarray,
        purpose: Purpose,
    ) -> CropPlan:
        """Returns the crops that turn pictures of these `sizes` into `outputs`. Every row has a seed."""
        draws = np.empty((len(members), 0))
        if self.varies:
            count = max(rule.crop.draws_needed for rule in self.distinct)
            draws = uniform(seeds[as_index(members)], purpose, count)
        boxes = np.empty((len(members), 4), np.int64)
        for (crop, enlarge), indexes in self.by_rule(rows, members):
            boxes[indexes] = crop.boxes(sizes[indexes], outputs[indexes], draws[indexes], enlarge)
        interpolations = [rule.crop.interpolation for rule in self._rules_of(rows, members)]
        return CropPlan(sizes, boxes, self.flips(rows, members), interpolations)

    def _rules_of(self, rows: Rows, members: Sequence[int]) -> list[CropRule]:
        if len(self.distinct) == 1:
            return self.distinct * len(members)
        return list(map(self.rules.__getitem__, rows.sources[members].tolist()))
