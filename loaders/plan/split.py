"""A validation split that depends on each key alone."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Iterable

import numpy as np

from loaders.checks import number, one_of


@dataclass(frozen=True)
class Split:
    """The training part or the validation part of a dataset, for `Loader(split=...)`.

    A sample's part depends on that sample alone: on its `Source(key=)`, or else its picture's path, or else its
    picture's content. So adding, removing or reordering samples, or changing the seed, moves no other sample, though
    renaming a file can move it. Rows of one picture are never parted.

    Args:
        part: "train" or "validation".
        validation: The approximate share of the samples that is held out. Give both loaders the same one.

    Example:
        ```python
        from loaders import Loader, Split, demo_folder

        train = Loader(demo_folder(), 8, split=Split("train", 0.1))
        validation = Loader(demo_folder(), 8, split=Split("validation", 0.1), fixed=True)
        assert sum(train.buckets.values()) + sum(validation.buckets.values()) == 512
        ```
    """

    part: str
    validation: float = 0.05

    def __post_init__(self) -> None:
        one_of("Split.part", self.part, ("train", "validation"))
        object.__setattr__(self, "validation", number("Split.validation", self.validation, 0, 1))

    def holds(self, keys: Iterable[str]) -> np.ndarray:
        """Returns whether each key belongs to this part.

        Changing the hash would leak users' validation images into training.
        """
        digests = b"".join(hashlib.sha256(key.encode("utf-8", "surrogateescape")).digest()[:4] for key in keys)
        held_out = np.frombuffer(digests, ">u4") / 2**32 < self.validation
        return held_out if self.part == "validation" else ~held_out
