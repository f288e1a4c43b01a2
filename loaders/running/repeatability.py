"""Stops a run whose user code gives other results for the same sample and seed, since that could not be resumed."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, List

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
Remake = Callable[[Slots], Digests]  # makes these rows anew

_FIRST_ROWS = 8  # that a process makes again at first. A smaller task is repeated until that many have been.
_MOST_REPEATS = 6
_OWN_GENERATOR = (
    "If it has a generator of its own, as an albumentations pipeline does, seed that on each call with "
    "int(torch.randint(2**31, ()))"
)
_SHARED_GENERATORS = ". Threads share the generators of `random` and NumPy, so for those, pass processes=True"


class Repeatability:
    """Makes some rows again, and compares them.

    It checks each process's first task, and any during which something drew from a global generator. Such a draw is
    only a *cue*, since it may have been the training loop's.
    """

    def __init__(self, subject: str, takes_whole_steps: bool = False) -> None:
        self._subject = subject  # the user's code, as the refusal names it
        self._takes_whole_steps = takes_whole_steps
        self._has_checked = False
        self._cues = [0, 0, 0]  # how many each global generator has given

    def check(
        self,
        remake: Remake,
        slots: Slots,
        states_before: list[bytes] | None,
        digests_of_first: Callable[[], Digests] | None = None,
    ) -> None:
        """Raises SettingError if a task's rows do not repeat. For most tasks it does nothing.

        Args:
            remake: Makes rows anew, and returns their digests.
            slots: The rows that have just been filled.
            states_before: The global generators' states before that, or None if those were seeded.
            digests_of_first: Gives the digests of what was made then, if that is still at hand.
        """
        is_suspect = states_before is not None and self._is_suspect(states_before)
        if self._has_checked and not is_suspect:
            return
        fewest_repeats = 1
        if not self._takes_whole_steps:
            if not is_suspect:
                slots = slots[:_FIRST_ROWS]
            if not self._has_checked:
                fewest_repeats = math.ceil(_FIRST_ROWS / len(slots))
        most_repeats = max(fewest_repeats, _MOST_REPEATS) if is_suspect else fewest_repeats
        first = digests_of_first() if digests_of_first else remake(slots)
        if not _repeats(first, remake, slots, fewest_repeats, most_repeats):
            for_threads = _SHARED_GENERATORS if states_before else ""
            raise SettingError(
                f"your {self._subject} gives other results when it is called again for the same sample, "
                f"so the run would not repeat or resume. {_OWN_GENERATOR}{for_threads}"
            )
        self._has_checked = True

    def _is_suspect(self, states_before: list[bytes]) -> bool:
        """Counts a cue for each global generator that has moved, and returns whether to heed any.

        A generator that the loop draws from at each step is heeded ever less: at its cues number 1, 2, 4, 8 and so on.
        """
        is_suspect = False
        for generator, state in enumerate(global_states()):
            if state != states_before[generator]:
                self._cues[generator] += 1
                is_suspect |= is_power_of_two(self._cues[generator])
        return is_suspect


def is_power_of_two(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0


def _repeats(first: Digests, remake: Remake, slots: Slots, fewest: int, most: int) -> bool:
    """Whether the rows come out as they did at `first`. The `fewest` repeats do, unless something draws during them."""
    for count in range(1, most + 1):
        states_before = global_states()
        again = remake(slots)
        if any(first[row] != again[row] for row in first.keys() & again.keys()):
            return False
        if count >= fewest and global_states() == states_before:
            break
    return True


def digests_of_rows(rows: Rows) -> Digests:
    """Returns the digests of the delivered entries of each row that has not failed."""
    delivered = [array for name, array in rows.arrays.items() if name[0] != HIDDEN]
    digests = {}
    for row in rows.pending():
        digests[row] = [map_cells(digest_of, (np.ndarray, np.generic), array[row]) for array in delivered]
    return digests


def digest_of(value: Any) -> int:
    """Hashes a tensor, an array or a plain value."""
    if isinstance(value, torch.Tensor):
        value = as_bytes(value.detach().cpu().to_dense()) if value.numel() else value.shape
    is_array = isinstance(value, (np.ndarray, np.generic)) and value.dtype != object
    return xxhash.xxh3_64_intdigest(value.tobytes() if is_array else ascii(value).encode())
