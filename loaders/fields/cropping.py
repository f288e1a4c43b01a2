"""Each row's crop: its source's settings, and its draws."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any, Mapping, NamedTuple, Sequence

from loaders.checks import non_defaults
from loaders.fields.field import Rows
from loaders.images.crop import Crop, Framing, Size, fixed_conditioning
from loaders.plan.randomness import Purpose, uniform

_UNFLIPPED = 1 - 2.0**-53  # the largest draw


class CropRule(NamedTuple):
    crop: Crop = Crop()
    enlarge: bool = True


@dataclasses.dataclass(frozen=True)
class Cropping:
    """`own` has the rules of the sources that differ from the `usual` one.

    fixed_draws: a crop that varies is one of only so many for each sample, so that a cache can hold them all.
    turn: takes this one of those draws, or of the two flips, whatever the slot is.
    """

    usual: CropRule = CropRule()
    own: Mapping[int, CropRule] = dataclasses.field(default_factory=dict)
    fixed_draws: int = 0
    turn: int | None = None

    @cached_property
    def crops(self) -> list[Crop]:
        return [rule.crop for rule in (self.usual, *self.own.values())]

    @cached_property
    def varies(self) -> bool:
        return any(crop.varies for crop in self.crops)

    @cached_property
    def is_random(self) -> bool:
        return self.varies or any(crop.flip for crop in self.crops)

    @property
    def turns(self) -> int:
        """How many results a sample can have, if its draws are fixed."""
        return max(self.fixed_draws if crop.varies else 1 + (0 < crop.flip < 1) for crop in self.crops)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "crop": non_defaults(self.usual.crop),
            "sources' crops": {source: non_defaults(rule.crop) for source, rule in self.own.items()} or None,
            "crop variants": self.fixed_draws or None,
        }

    def rule(self, rows: Rows, row: int) -> CropRule:
        return self.own.get(rows.picks[row][0], self.usual)

    def draws(self, rows: Rows, purpose: Purpose = Purpose.CROP) -> Sequence[Sequence[float]]:
        """For each row's flip, and then its box."""
        if not self.is_random:
            return [(0.0,)] * len(rows)
        count = max(crop.draws_needed for crop in self.crops)
        draws: list[list[float]] = uniform(rows.slots.seeds, purpose, count).tolist()
        if not (self.own or self.fixed_draws or self.turn is not None):
            return draws
        fixed = uniform(self._fixed_seeds(rows), purpose, count).tolist() if self.fixed_draws else draws
        for row in range(len(rows)):
            crop = self.rule(rows, row).crop
            if crop.varies:
                draws[row] = fixed[row][: crop.draws_needed]
            else:
                draws[row] = draws[row][:1] if self.turn is None else [0.0 if self.turn % 2 else _UNFLIPPED]
        return draws

    def _fixed_seeds(self, rows: Rows) -> Any:
        return rows.fixed_seeds(self.fixed_draws, Purpose.CROP, self.turn)

    def flips(self, rows: Rows) -> list[bool]:
        if not self.is_random:
            return [False] * len(rows)
        return [self.rule(rows, row).crop.flips(draws) for row, draws in enumerate(self.draws(rows))]

    def framings(self, rows: Rows) -> list[Framing]:
        rules = (self.rule(rows, row) for row in range(len(rows))) if self.own else [self.usual] * len(rows)
        return [Framing(crop, rows.shape, draws, enlarge) for (crop, enlarge), draws in zip(rules, self.draws(rows))]

    def labels(self, rows: Rows) -> list[str]:
        """What tells each row's box from the usual rule's one box, for a cache."""
        seeds = self._fixed_seeds(rows).tolist() if self.fixed_draws else None
        rules = (self.rule(rows, row) for row in range(len(rows)))
        return [
            f" {_label(rule)} draw {seeds[row]:x}"
            if seeds and rule.crop.varies
            else f" {_label(rule)}" * (rule is not self.usual)
            for row, rule in enumerate(rules)
        ]

    def conditioning(self, rows: Rows, sizes: Mapping[int, Sequence[int]], flips: Sequence[bool]) -> dict[int, Any]:
        """`Framing.conditioning()` for rows whose pictures had these sizes."""
        if not (self.varies or self.own):
            rest = rows.shape, self.usual.crop.stretch, self.usual.enlarge
            return {row: fixed_conditioning(*size, *rest, flips[row]) for row, size in sizes.items()}
        framings = self.framings(rows)
        for row, size in sizes.items():
            framings[row].box(Size(*size))
        return {row: framings[row].conditioning() for row in sizes}


def _label(rule: CropRule) -> str:
    return f"{non_defaults(dataclasses.replace(rule.crop, flip=0))} {rule.enlarge}"
