"""Process groups: a rank's place in one, and long work that all ranks share."""

from __future__ import annotations

import time
from typing import Any, Callable

import torch.distributed

from loaders.errors import CacheError, SettingError
from loaders.running.ranks import Ranks

_POLL_SECONDS = 0.1
_LONGEST_WAIT_HOURS = 24  # A rank that was killed leaves no word, and not every launcher then ends the others.


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def ranks_in(group: Any) -> Ranks:
    """`group` is a process group, or a device mesh of one dimension."""
    if not is_distributed():
        raise SettingError("group needs torch.distributed to be set up; call init_process_group() first")
    if getattr(group, "ndim", None) == 1 and hasattr(group, "get_group"):
        group = group.get_group()
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise SettingError(
            "group must be the data-parallel process group that this rank belongs to, or a device mesh of one "
            f"dimension, not {type(group).__name__}"
        )
    return Ranks(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))


def share_out(pieces: int, work: Callable[[Ranks], int]) -> int:
    """Every rank calls this, and takes pieces until none is left. Returns the sum of all their results.

    `work` gets a piece's number and the count of pieces. The ranks meet in a collective only at the start. After that
    they count in the group's store, since waiting in a collective would end the job at NCCL's timeout.
    """
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    store = torch.distributed.distributed_c10d._get_default_store()  # torch 2.0 has no public way to it.
    store.add("loaders/round", int(rank == 0))  # A store may outlive a job that is restarted.
    torch.distributed.barrier()
    prefix = f"loaders/{store.add('loaders/round', 0)}"

    def count(name: str, more: int = 0) -> int:
        return int(store.add(f"{prefix}/{name}", more))

    def wait_for_all(name: str) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT_HOURS * 3600
        while count(name) < world_size:
            if count("failed"):
                raise CacheError(f"preparing failed on another rank, {store.get(f'{prefix}/error').decode()}")
            if time.monotonic() > deadline:
                raise CacheError(f"another rank has not finished preparing after {_LONGEST_WAIT_HOURS} more hours")
            time.sleep(_POLL_SECONDS)

    try:
        piece = rank
        while piece < pieces and not count("failed"):
            count("total", work(Ranks(piece, pieces)))
            piece = world_size - 1 + count("taken", 1)
    except BaseException as error:
        store.set(f"{prefix}/error", f"number {rank}: {error!a}")
        count("failed", 1)
        raise
    count("finished", 1)
    wait_for_all("finished")
    total = count("total")
    count("left", 1)
    if rank == 0:  # It may host the store, and exit next.
        wait_for_all("left")
    return total
