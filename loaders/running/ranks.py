"""Which rank this process is, and how many share the data."""

from __future__ import annotations

import os
from typing import Mapping, NamedTuple

import torch.distributed

from loaders.checks import MAX_RANKS, whole_number
from loaders.errors import SettingError

# For each variable that holds a rank, the one that holds the world size.
_LAUNCHER_VARIABLES = {"RANK": "WORLD_SIZE", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE"}
# An sbatch script is one task, though it has SLURM_NTASKS too. Only srun sets the step's count.
_SRUN_VARIABLES = {"SLURM_PROCID": "SLURM_STEP_NUM_TASKS"}


class Ranks(NamedTuple):
    """A process's index among those that share the data, and how many they are."""

    rank: int
    world_size: int


def given_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    """Returns the ranks that a user's arguments give, or None if they give none. `world_size=1` needs no rank."""
    if rank is None and world_size is None:
        return None
    if rank is None and world_size == 1:
        return Ranks(0, 1)
    if rank is None or world_size is None:
        raise SettingError(f"give both rank and world_size or neither, not rank={rank}, world_size={world_size}")
    return checked_ranks(rank, world_size)


def checked_ranks(rank: int, world_size: int) -> Ranks:
    """Returns these ranks, or raises SettingError if they cannot be."""
    world_size = whole_number("world_size", world_size, limit=MAX_RANKS)
    return Ranks(whole_number("rank", rank, 0, world_size - 1), world_size)


def is_distributed() -> bool:
    """Whether torch.distributed has been set up."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def launcher_ranks() -> Ranks:
    """Returns the ranks of torch.distributed if it is set up, else those in torchrun's, MPI's or srun's variables."""
    if is_distributed():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return _from_variables(_LAUNCHER_VARIABLES) or _from_srun() or Ranks(0, 1)


def check_launcher() -> None:
    """Refuses ranks that only srun's variables give, since its tasks may as well be separate runs."""
    if is_distributed() or _from_variables(_LAUNCHER_VARIABLES):
        return
    ranks = _from_srun()
    if ranks and ranks.world_size > 1:
        raise SettingError(
            f"this is task {ranks.rank} of srun's {ranks.world_size}, and there is no process group, so it is unclear "
            "whether the tasks share the data. If they do, call torch.distributed.init_process_group() before the "
            f"first batch, or pass rank={ranks.rank}, world_size={ranks.world_size}. If they are separate runs, pass "
            "world_size=1. The variables RANK and WORLD_SIZE say the same to get_data and the command"
        )


def _from_srun() -> Ranks | None:
    if "SLURM_PTY_PORT" in os.environ:  # What is typed into srun --pty runs in one task alone.
        return None
    return _from_variables(_SRUN_VARIABLES)


def _from_variables(names: Mapping[str, str]) -> Ranks | None:
    """Returns the ranks in the first pair of these variables that is set, if any is."""
    for rank_name, size_name in names.items():
        rank = os.environ.get(rank_name)
        size = os.environ.get(size_name)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise SettingError(f"the environment's {rank_name}={rank} and {size_name}={size} name no rank")
            return Ranks(int(rank), int(size))
    return None
