"""`Cache(variants=n)`: gives each sample only so many crops and captions, so that a cache can hold them all."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np
import xxhash

from loaders.checks import non_defaults
from loaders.fields.cropping import Cropping, CropRule
from loaders.fields.field import Entry, Field
from loaders.fields.rows import Name, Rows
from loaders.plan.randomness import Purpose, mix, uniform

_SEEDS_SEARCHED = 1 << 18


@dataclasses.dataclass
class FixedDraws(Field):
    """Replaces rows' seeds by one of each sample's fixed ones, for the fields that come after it. It adds no entry.

    crops, captions: the number of fixed seeds for each, or 0 to leave them alone.
    """

    cropping: Cropping
    crops: int
    captions: int

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {}

    def fingerprint(self) -> dict[str, Any]:
        return {"crop variants": self.crops or None, "caption variants": self.captions or None}

    def will_read(self, rows: Rows) -> list[int]:
        self.fill(rows)  # The later fields' answers depend on it.
        return []

    def fill(self, rows: Rows) -> None:
        if self.crops:
            varies = [self.cropping.rule(rows, row).crop.varies for row in range(len(rows))]
            rows.crop_seeds = np.where(varies, _drawn_seeds(rows, self.crops, Purpose.CROP), rows.slots.seeds)
        if self.captions:
            rows.caption_seeds = _drawn_seeds(rows, self.captions, Purpose.TAGS)

    def seeds_of_every_crop(self, with_flips: bool) -> list[int]:
        """Returns slots' seeds that between them give any sample each crop that it can get, and perhaps each flip."""
        candidates = np.arange(_SEEDS_SEARCHED, dtype=np.uint64)
        seeds = [0]
        if self.crops:
            seeds = np.unique(_turns(candidates, self.crops, Purpose.CROP), return_index=True)[1].tolist()
        if with_flips and any(0 < crop.flip < 1 and not crop.varies for crop, _ in self.cropping.distinct):
            draws = uniform(candidates, Purpose.CROP)
            seeds = [int(draws.argmax()), int(draws.argmin()), *(seeds if self.crops else ())]
        return seeds

    def picture_variants(self, rows: Rows) -> list[str]:
        """Returns what tells each row's unflipped pixels from others of the same files. Stored keys hold it."""
        variants = ["x".join(map(str, rows.shape))] * len(rows)
        if not (rows.catalog.has_turns or self.crops or self.cropping.distinct[1:]):
            return variants
        for row, (_, table, place) in enumerate(rows.catalog.find_all(rows.slots.samples)):
            rule = self.cropping.rule(rows, row)
            if turn := table.turn(place):
                variants[row] += f" turned {turn}"
            if self.crops and rule.crop.varies:
                variants[row] += f" {_label(rule)} draw {rows.crop_seeds.item(row):x}"
            elif rule != self.cropping.rules[0]:
                variants[row] += f" {_label(rule)}"
        return variants

    def flipped_variants(self, rows: Rows) -> list[str]:
        """Returns the same for entries that are stored with their flip."""
        flips = self.cropping.flips(rows, range(len(rows))).tolist()
        return [variant + " flipped" * flip for variant, flip in zip(self.picture_variants(rows), flips)]


def fixed_seeds(keys: Sequence[str], turns: np.ndarray) -> np.ndarray:
    """Returns each key's fixed seed of this number. So a cache of the results serves any seed, order or mix."""
    hashes = [xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) for key in keys]
    return mix(np.array(hashes, np.uint64), turns)


def _drawn_seeds(rows: Rows, count: int, purpose: Purpose) -> np.ndarray:
    return fixed_seeds(rows.catalog.keys(rows.slots.samples), _turns(rows.slots.seeds, count, purpose))


def _turns(slot_seeds: np.ndarray, count: int, purpose: Purpose) -> np.ndarray:
    """Returns which of its sample's fixed seeds each slot takes."""
    return (uniform(mix(slot_seeds, Purpose.VARIANT), purpose)[:, 0] * count).astype(np.int64)


def _label(rule: CropRule) -> str:
    return f"{non_defaults(dataclasses.replace(rule.crop, flip=0))} {rule.enlarge}"
