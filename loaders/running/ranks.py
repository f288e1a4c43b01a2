"""Which rank this process is, and how many share the data."""

from __future__ import annotations

import logging
import os
from functools import lru_cache
from typing import NamedTuple

import torch.distributed

from loaders.checks import whole_number
from loaders.errors import SettingError

log = logging.getLogger("loaders")

# An sbatch script is one task, though it has SLURM_NTASKS too. Only srun sets the step's count.
_SLURM_VARIABLES = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
_LAUNCHER_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), _SLURM_VARIABLES)


class Ranks(NamedTuple):
    rank: int
    world_size: int


def given_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size in (None, 1):
        return None if world_size is None else Ranks(0, 1)
    if rank is None or world_size is None:
        raise SettingError(f"give both rank and world_size or neither, not rank={rank}, world_size={world_size}")
    return checked_ranks(rank, world_size)


def checked_ranks(rank: int, world_size: int) -> Ranks:
    world_size = whole_number("world_size", world_size)
    return Ranks(whole_number("rank", rank, 0, world_size - 1), world_size)


def launcher_ranks() -> Ranks:
    """From torch.distributed if it is set up, else from torchrun's, MPI's or srun's environment."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        rank, size = os.environ.get(rank_name), os.environ.get(size_name)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise SettingError(f"the environment's {rank_name}={rank} and {size_name}={size} name no rank")
            if rank_name in _SLURM_VARIABLES:
                if "SLURM_PTY_PORT" in os.environ:  # What is typed into srun --pty runs in one task alone.
                    break
                _announce_srun(int(rank), int(size))
            return Ranks(int(rank), int(size))
    return Ranks(0, 1)


@lru_cache(maxsize=None)
def _announce_srun(rank: int, size: int) -> None:
    if size > 1:
        log.warning(
            "this is task %d of srun's %d, so it takes that rank's share; if the tasks are separate runs, "
            "pass world_size=1",
            rank,
            size,
        )
