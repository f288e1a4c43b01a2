"""How many workers to start when the user does not say."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
from pathlib import Path
from typing import Iterator

from loaders import system
from loaders.checks import MAX_WORKERS, whole_number

_MOST_USEFUL_THREADS = 32  # beyond this they queue for the GIL
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # of the root group, below which the others lie
_OWN_GROUPS = Path("/proc/self/cgroup")
_GPU_DEVICES = "/dev/nvidia[0-9]*"
# They are set by torchrun, DeepSpeed, Open MPI, MPICH or Intel MPI, and MVAPICH.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)


def default_workers(processes: bool = False) -> int:
    """This rank's share of the CPUs that the host's ranks have together, and no more than it may run on.

    So a rank that its launcher has bound to cores of its own uses them all.
    """
    machine = os.cpu_count() or 1
    allowed = system.usable_cpus()
    cpuset = _cpuset()
    together = max(len(allowed), min(machine, len(cpuset)) if allowed <= cpuset else machine)
    together = int(min(together, _quota(), _number("SLURM_CPUS_ON_NODE") or math.inf))
    share = min(len(allowed), together // _local_ranks())
    return max(1, share if processes else min(share, _MOST_USEFUL_THREADS))


def checked_workers(name: str, workers: int | None, processes: bool) -> int:
    return default_workers(processes) if workers is None else whole_number(name, workers, 0, limit=MAX_WORKERS)


def _local_ranks() -> int:
    """One launcher may start another, as a single task of srun does torchrun."""
    if stated := next(filter(None, map(_number, _LOCAL_SIZES)), 0):
        return stated
    tasks = _slurm_tasks()
    return tasks if tasks > 1 or "LOCAL_RANK" not in os.environ else _estimated_ranks()


def _slurm_tasks() -> int:
    """Those on this node, from a list such as "8(x2),4". Only srun sets it: a batch script is one task."""
    node = _number("SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1


def _estimated_ranks() -> int:
    """Lightning tells only the size of the whole job. A host has at most a rank for each GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = len(glob.glob(_GPU_DEVICES) if visible is None else list(filter(None, visible.split(","))))
    most = _number("WORLD_SIZE") // (_number("NODE_RANK") + 1)
    return max(_number("LOCAL_RANK") + 1, min(most, gpus or most))


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def _quota() -> float:
    """The smallest of any group that this process is in, under cgroup v2 or v1."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        words = _words(group / _CGROUP_QUOTA.name) or [
            word for name in ("quota", "period") for word in _words(group / f"cpu.cfs_{name}_us")
        ]
        with contextlib.suppress(ValueError, ZeroDivisionError):  # There is no such file, or it says "max".
            allowance, period = map(int, words)
            quotas.append(math.ceil(allowance / period) if allowance > 0 else math.inf)
    return min(quotas)


def _cpuset() -> set[int]:
    """The CPUs of this process's container or job, if it has one."""
    for group in _groups("cpuset"):
        for text in _words(group / "cpuset.cpus.effective") or _words(group / "cpuset.effective_cpus"):
            spans = re.findall(r"(\d+)(?:-(\d+))?", text)
            return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}
    return set()


def _groups(controller: str) -> Iterator[Path]:
    """From this process's own group up to the root, which is all that some containers are shown."""
    for line in _words(_OWN_GROUPS) or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            names = Path(path).parts[1:]
            for depth in range(len(names), -1, -1):
                yield Path(_CGROUP_QUOTA.parent, controller if controllers else "", *names[:depth])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").split()
    except (OSError, ValueError):
        return []
