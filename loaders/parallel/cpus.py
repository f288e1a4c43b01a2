"""How many workers to start when the user does not say."""

from __future__ import annotations

import math
import os
from pathlib import Path

from loaders.checks import whole_number

_MOST_USEFUL_THREADS = 32  # beyond this they queue for the GIL
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def default_workers(processes: bool = False) -> int:
    """This rank's share of the CPUs, within the process's affinity and its container's quota."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or "1"
    share = int(min(allowed, _quota())) // max(1, int(local_ranks))
    return max(1, share if processes else min(share, _MOST_USEFUL_THREADS))


def checked_workers(name: str, workers: int | None, processes: bool) -> int:
    return default_workers(processes) if workers is None else whole_number(name, workers, 0)


def _quota() -> float:
    try:
        allowance, period = _CGROUP_QUOTA.read_text().split()
        return math.ceil(int(allowance) / int(period))
    except (OSError, ValueError):  # no such file, or "max"
        return math.inf
