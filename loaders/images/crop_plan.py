"""`CropPlan`: the crop and flip of each of many pictures, as arrays."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np


class CropPlan(NamedTuple):
    """The crops of many pictures. Each of its columns has a row for each picture."""

    sizes: np.ndarray  # (height, width), upright
    boxes: np.ndarray  # (top, left, height, width)
    flips: np.ndarray
    interpolations: Sequence[str]

    @classmethod
    def of_one(cls, size: Sequence[int], box: Sequence[float], flip: bool, interpolation: str) -> CropPlan:
        """Returns a plan for a single picture."""
        return cls(np.array([size]), np.array([box]), np.array([flip]), [interpolation])

    def one(self, index: int) -> CropPlan:
        """Returns the plan of one picture alone."""
        return CropPlan(*(column[index : index + 1] for column in self))  # type: ignore[arg-type]

    def carried_to(self, sizes: np.ndarray) -> CropPlan:
        """Returns the same crops, in proportion, of pictures that have other sizes."""
        return self._replace(sizes=sizes, boxes=self.boxes * np.tile(sizes, 2) / np.tile(self.sizes, 2))

    def offsets(self, outputs: np.ndarray) -> np.ndarray:
        """Returns each crop's (top, left) as SDXL defines it: in the resized and flipped picture."""
        corners = self.boxes[:, :2]
        sides = self.boxes[:, 2:]
        if np.count_nonzero(self.flips):
            right_margins = self.sizes[:, 1] - corners[:, 1] - sides[:, 1]
            corners = corners.copy()
            np.copyto(corners[:, 1], right_margins, where=self.flips)
        return np.rint(corners * outputs / sides)
