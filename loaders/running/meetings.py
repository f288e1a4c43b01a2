"""Lets ranks exchange counts and notes through the store of torch.distributed.

A collective would hang if a rank never came, pair with the user's own barriers, and end the job at NCCL's timeout.
The store does none of that.
"""

from __future__ import annotations

import inspect
import json
import os
import time
import traceback
from collections import Counter
from typing import Callable

import torch.distributed
import xxhash

_MEETING_SECONDS = 2.0
_POLL_SECONDS = 0.05

_visits: Counter[str] = Counter()  # how often this process has named a meeting by each digest of facts


def call_site() -> str:
    """Returns a name that is the same on all ranks that reach this call along the same lines.

    A count of calls would not do: a call that only some ranks make, as for rank 0's validation, would shift it.
    """
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
    return ascii(lines)


def next_visit(*facts: object) -> str:
    """Returns a meeting's name. It is the same on all ranks that have given these facts equally often."""
    digest = xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())
    _visits[digest] += 1
    return f"{digest}/{_visits[digest]}"


def wait_until(is_ready: Callable[[], bool], seconds: float) -> bool:
    """Polls a condition, and returns whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


class Meeting:
    """The counts and notes of the ranks that use one name. Its methods raise RuntimeError if the store is gone."""

    def __init__(self, name: str) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # A store may outlive a job that is restarted.
        store = torch.distributed.distributed_c10d._get_default_store()  # torch 2.0 has no public way to it.
        self._store = torch.distributed.PrefixStore(f"loaders/{attempt}/{name}", store)

    def join(self, expected: int) -> None:
        """Counts this rank as "joined", and waits a moment for the others. They may never come."""
        self.add("joined")
        wait_until(lambda: self.count("joined") >= expected, _MEETING_SECONDS)

    def add(self, name: str, amount: int = 1) -> int:
        """Adds to a count, and returns the sum."""
        return int(self._store.add(name, amount))

    def count(self, name: str) -> int:
        return self.add(name, 0)

    def propose(self, name: str, note: str) -> str:
        """Writes a note unless another rank has, and returns the one that stands."""
        return bytes(self._store.compare_set(name, "", note)).decode()

    def write(self, name: str, note: str) -> None:
        """Writes a note, over any earlier one."""
        self._store.set(name, note)

    def read(self, name: str) -> str:
        """Returns a note that is known to be there."""
        return bytes(self._store.get(name)).decode()
