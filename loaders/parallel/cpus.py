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
_PROCESS_GROUPS = Path("/proc/self/cgroup")
_GPU_DEVICES = "/dev/nvidia[0-9]*"
# They are set by torchrun, DeepSpeed, Open MPI, MPICH or Intel MPI, and MVAPICH.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)


def default_workers(processes: bool = False) -> int:
    """Returns this rank's share of the CPUs that the host's ranks have together, and no more than it may run on.

    So a rank that its launcher has bound to cores of its own uses them all.
    """
    usable = system.usable_cpus()
    share = min(len(usable), _cpus_of_all_ranks(usable) // _local_ranks())
    if not processes:
        share = min(share, _MOST_USEFUL_THREADS)
    return max(1, share)


def checked_workers(name: str, workers: int | None, processes: bool) -> int:
    """Returns the number of workers that the user's setting `name` asks for, or the default for None."""
    if workers is None:
        return default_workers(processes)
    return whole_number(name, workers, 0, limit=MAX_WORKERS)


def _cpus_of_all_ranks(usable: set[int]) -> int:
    """Returns how many CPUs this host's ranks have together, given those that this process may run on."""
    count = os.cpu_count() or 1
    cpuset = _cpuset()
    if usable <= cpuset:
        count = min(count, len(cpuset))
    count = max(count, len(usable))
    from_slurm = _int_variable("SLURM_CPUS_ON_NODE") or count
    return min(count, from_slurm, *_quotas())


def _local_ranks() -> int:
    """Returns the number of ranks on this host.

    One launcher may start another, as a single task of srun does torchrun, so Slurm is asked after the others.
    """
    for variable in _LOCAL_SIZE_VARIABLES:
        if ranks := _int_variable(variable):
            return ranks
    tasks = _slurm_tasks()
    if tasks == 1 and "LOCAL_RANK" in os.environ:
        return _estimated_local_ranks()
    return tasks


def _slurm_tasks() -> int:
    """Returns the number of Slurm's tasks on this node, from a list such as "8(x2),4".

    Only srun sets that list. A batch script is one task.
    """
    node = _int_variable("SLURM_NODEID")
    tasks_per_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node):
        node -= int(nodes or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1


def _estimated_local_ranks() -> int:
    """Estimates the ranks on this host under Lightning, which tells only the size of the whole job."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = glob.glob(_GPU_DEVICES) if visible is None else [gpu for gpu in visible.split(",") if gpu]
    most = _int_variable("WORLD_SIZE") // (_int_variable("NODE_RANK") + 1)
    if gpus:  # A host has at most a rank for each GPU.
        most = min(most, len(gpus))
    return max(_int_variable("LOCAL_RANK") + 1, most)


def _int_variable(name: str) -> int:
    """Returns the whole number in an environment variable, or 0."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0


def _quotas() -> Iterator[int]:
    """Yields the CPUs that each of this process's groups may use, for those that have a limit."""
    for group in _groups("cpu"):
        words = _words_in(group / _CGROUP_QUOTA.name)
        if not words:  # cgroup v1
            words = _words_in(group / "cpu.cfs_quota_us") + _words_in(group / "cpu.cfs_period_us")
        with contextlib.suppress(ValueError, ZeroDivisionError):  # There is no such file, or it says "max".
            quota, period = map(int, words)
            if quota > 0:
                yield math.ceil(quota / period)


def _cpuset() -> set[int]:
    """Returns the CPUs of this process's container or job, or none if it has neither."""
    cpus: set[int] = set()
    for group in _groups("cpuset"):
        if words := _words_in(group / "cpuset.cpus.effective") or _words_in(group / "cpuset.effective_cpus"):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", words[0]):  # such as "0-15,50"
                cpus.update(range(int(first), int(last or first) + 1))
            break
    return cpus


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of all above it. Some containers are shown only the root."""
    for line in _words_in(_PROCESS_GROUPS) or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        is_v2 = not controllers
        if path and (is_v2 or controller in controllers.split(",")):
            root = _CGROUP_QUOTA.parent if is_v2 else _CGROUP_QUOTA.parent / controller
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / folder


def _words_in(path: Path) -> list[str]:
    """Returns a file's words, or none if it cannot be read."""
    try:
        return path.read_text(encoding="utf-8").split()
    except (OSError, ValueError):
        return []
