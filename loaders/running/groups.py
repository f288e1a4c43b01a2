"""Process groups: a rank's index in one, and long work that all ranks share."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed

from loaders.errors import CacheError, SettingError
from loaders.running.meetings import Meeting, call_site, next_visit, wait_until
from loaders.running.ranks import Ranks, is_distributed

_LONGEST_WAIT_HOURS = 24  # A rank that was killed leaves no word, and not every launcher then ends the others.


def process_group(group: Any) -> torch.distributed.ProcessGroup:
    """Returns the process group that a `group` argument means: itself, or that of a device mesh of one dimension."""
    if not is_distributed():
        raise SettingError("group needs torch.distributed to be set up; call init_process_group() first")
    if getattr(group, "ndim", None) == 1 and hasattr(group, "get_group"):
        return group.get_group()
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise SettingError(
            "group must be the data-parallel process group that this rank belongs to, or a device mesh of one "
            f"dimension, not {type(group).__name__}"
        )
    return group


def ranks_in(group: torch.distributed.ProcessGroup) -> Ranks:
    """Returns this process's rank in a group, and the group's size."""
    return Ranks(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))


def share_out(pieces: int, work: Callable[[Ranks], int], subject: object) -> int:
    """Does work in pieces, together with the other ranks that call this, and returns the sum of all results.

    Only ranks with the same `subject`, which is any JSON value, share their work.

    `work` gets a piece's index and the count of pieces. Ranks wait a moment for each other, and then each takes
    pieces until none is left. So a rank that is alone does them all, and one that is a little late joins in. One that
    comes after the end goes through all pieces by itself, as inside accelerate's `main_process_first()`.
    """
    name = next_visit(call_site(), subject, pieces)
    try:
        meeting = Meeting(name)
        is_over = meeting.count("done") >= pieces
    except RuntimeError:  # The rank that hosted the store has finished, and is gone.
        is_over = True
    if is_over:
        return sum(work(Ranks(piece, pieces)) for piece in range(pieces))

    meeting.join(torch.distributed.get_world_size())
    _take_pieces(meeting, pieces, work)
    _wait_for_others(meeting, lambda: meeting.count("done") >= pieces)
    total = meeting.count("total")
    meeting.add("left")
    if torch.distributed.get_rank() == 0:  # It may host the store, and exit next.
        _wait_for_others(meeting, lambda: meeting.count("left") >= meeting.count("joined"))
    return total


def _take_pieces(meeting: Meeting, pieces: int, work: Callable[[Ranks], int]) -> None:
    """Does pieces until none is left, or a rank has failed. If this one fails, it tells the others."""
    try:
        while not meeting.count("failed"):
            piece = meeting.add("taken") - 1
            if piece >= pieces:
                return
            meeting.add("total", work(Ranks(piece, pieces)))
            meeting.add("done")
    except BaseException as error:
        meeting.propose("error", f"number {torch.distributed.get_rank()}: {error!a}")
        meeting.add("failed")
        raise


def _wait_for_others(meeting: Meeting, are_ready: Callable[[], bool]) -> None:
    """Waits for a condition. Raises CacheError if another rank fails first, or takes too long."""
    if not wait_until(lambda: meeting.count("failed") > 0 or are_ready(), _LONGEST_WAIT_HOURS * 3600):
        raise CacheError(f"another rank has not finished preparing after {_LONGEST_WAIT_HOURS} more hours")
    if meeting.count("failed"):
        raise CacheError(f"preparing failed on another rank, {meeting.read('error')}")
