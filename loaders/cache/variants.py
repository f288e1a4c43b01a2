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
    crops: int = 0
    captions: int = 0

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

    def seeds_of_every_crop(self) -> list[int]:
        """Returns slots' seeds that between them give any sample each crop that it can get."""
        if not self.crops:
            return [0]
        _, first_seeds = np.unique(_variant_indices(_candidates(), self.crops, Purpose.CROP), return_index=True)
        return list(first_seeds.tolist())

    def seeds_of_every_crop_and_flip(self) -> list[int]:
        """Returns slots' seeds that also give any sample each flip. A crop that varies has its flip fixed with it."""
        if not any(0 < crop.flip < 1 and not crop.varies for crop, _ in self.cropping.distinct):
            return self.seeds_of_every_crop()
        draws = uniform(_candidates(), Purpose.CROP)
        seeds = [int(draws.argmax()), int(draws.argmin())]  # unflipped and flipped, whatever the chance
        if self.crops:
            seeds += self.seeds_of_every_crop()
        return seeds

    def picture_variants(self, rows: Rows) -> list[str]:
        """Returns what tells each row's unflipped pixels from others of the same files. Stored keys hold it."""
        variants = ["x".join(map(str, rows.shape))] * len(rows)
        rows_differ = rows.catalog.has_exif_values or self.crops or len(self.cropping.distinct) > 1
        if not rows_differ:
            return variants
        for row, (_, table, table_row) in enumerate(rows.catalog.find_all(rows.slots.samples)):
            rule = self.cropping.rule(rows, row)
            if exif_value := table.exif_value(table_row):
                variants[row] += f" turned {exif_value}"
            if self.crops and rule.crop.varies:
                variants[row] += f" {_label(rule)} draw {rows.crop_seeds.item(row):x}"
            elif rule != self.cropping.rules[0]:
                variants[row] += f" {_label(rule)}"
        return variants

    def flipped_variants(self, rows: Rows) -> list[str]:
        """Returns the rows' variants for entries that are stored with their flip."""
        flips = self.cropping.flips(rows, range(len(rows))).tolist()
        variants = self.picture_variants(rows)
        return [f"{variant} flipped" if is_flipped else variant for variant, is_flipped in zip(variants, flips)]


def fixed_seeds(keys: Sequence[str], indices: np.ndarray) -> np.ndarray:
    """Returns each key's fixed seed of this index.

    It depends on nothing else, so a cache of the results serves any seed, order or mix.
    """
    hashes = [xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) for key in keys]
    return mix(np.array(hashes, np.uint64), indices)


def _drawn_seeds(rows: Rows, count: int, purpose: Purpose) -> np.ndarray:
    """Returns the one among its sample's `count` fixed seeds that each row draws."""
    return fixed_seeds(rows.catalog.keys(rows.slots.samples), _variant_indices(rows.slots.seeds, count, purpose))


def _variant_indices(slot_seeds: np.ndarray, count: int, purpose: Purpose) -> np.ndarray:
    """Returns which of its sample's fixed seeds each slot takes."""
    draws = uniform(mix(slot_seeds, Purpose.VARIANT), purpose)[:, 0]
    return (draws * count).astype(np.int64)


def _candidates() -> np.ndarray:
    """Returns the slots' seeds that are searched. Each is its own index."""
    return np.arange(_SEEDS_SEARCHED, dtype=np.uint64)


def _label(rule: CropRule) -> str:
    """Returns how a key names a rule, without its flip."""
    return f"{non_defaults(dataclasses.replace(rule.crop, flip=0))} {rule.enlarge}"
