"""Stops a run whose user code gives other results for the same sample and seed, since that could not be resumed."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Iterable, List

import numpy as np
import torch
import xxhash

from loaders.errors import SettingError
from loaders.fields.field import map_cells
from loaders.fields.rows import HIDDEN, Rows
from loaders.images.draws import global_states
from loaders.memory import as_bytes
from loaders.plan.steps import Slots

Digests = Dict[int, List[Any]]  # by row
Fill = Callable[[Slots], Digests]

_FIRST_TRIES = 8
_MOST_REPEATS = 6
_OWN_GENERATOR = (
    "If it has a generator of its own, as an albumentations pipeline does, seed that on each call with "
    "int(torch.randint(2**31, ()))"
)


class Repeatability:
    """Fills some rows again, and compares. It takes each process's first task, and any during which something drew.

    A draw is only a cue, since it may have been the training loop's.
    """

    def __init__(self, subject: str, takes_whole_steps: bool = False) -> None:
        self._subject = subject  # the user's code, as the refusal names it
        self._takes_whole_steps = takes_whole_steps
        self._has_checked = False
        self._cues = [0, 0, 0]  # for each global generator

    def check(self, fill: Fill, slots: Slots, before: list[bytes] | None, first_fill: Fill | None = None) -> None:
        """`before` are the global generators' states before `slots` were filled, or None if those were seeded.

        `first_fill` gives the digests of what was made then, if that is still at hand.
        """
        is_suspect = before is not None and self._is_suspect(before)
        if self._has_checked and not is_suspect:
            return
        if not (is_suspect or self._takes_whole_steps):
            slots = slots[:_FIRST_TRIES]
        least = 1 if self._has_checked or self._takes_whole_steps else math.ceil(_FIRST_TRIES / len(slots))
        most = max(least, _MOST_REPEATS) if is_suspect else least
        if not _repeats((first_fill or fill)(slots), fill, slots, least, most):
            shared = ". Threads share the generators of `random` and NumPy, so for those, pass processes=True"
            raise SettingError(
                f"your {self._subject} gives other results when it is called again for the same sample, "
                f"so the run would not repeat or resume. {_OWN_GENERATOR}{shared if before else ''}"
            )
        self._has_checked = True

    def _is_suspect(self, before: list[bytes]) -> bool:
        """A generator that the loop draws from at each step is heeded ever less: at its cues number 1, 2, 4, 8..."""
        moved = [number for number, now in enumerate(global_states()) if now != before[number]]
        for number in moved:
            self._cues[number] += 1
        return any(self._cues[number] & (self._cues[number] - 1) == 0 for number in moved)


def _repeats(first: Digests, fill: Fill, slots: Slots, least: int, most: int) -> bool:
    """Whether the rows come out the same. `least` repeats are enough, unless something draws during them."""
    for count in range(1, most + 1):
        before = global_states()
        again = fill(slots)
        if any(first[row] != again[row] for row in first.keys() & again.keys()):
            return False
        if count >= least and global_states() == before:
            break
    return True


def digests_of_rows(rows: Rows) -> Digests:
    """Returns the content of each row that has not failed."""
    columns: Iterable[np.ndarray] = [array for name, array in rows.arrays.items() if name[0] != HIDDEN]
    return {
        row: [map_cells(digest_of, (np.ndarray, np.generic), each[row]) for each in columns] for row in rows.pending()
    }


def digest_of(value: Any) -> int:
    """Hashes a tensor, an array or a plain value."""
    if isinstance(value, torch.Tensor):
        value = as_bytes(value.detach().cpu().to_dense()) if value.numel() else value.shape
    is_array = isinstance(value, (np.ndarray, np.generic)) and value.dtype != object
    return xxhash.xxh3_64_intdigest(value.tobytes() if is_array else ascii(value).encode())
