"""Process groups: a rank's place in one, and long work that all ranks share."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed

from loaders.errors import CacheError, SettingError
from loaders.running.meetings import Meeting, next_visit, place_in_program, wait_until
from loaders.running.ranks import Ranks, is_distributed

_LONGEST_WAIT_HOURS = 24  # A rank that was killed leaves no word, and not every launcher then ends the others.


def process_group(given: Any) -> Any:
    """Returns the process group that a `group` argument means: itself, or that of a device mesh of one dimension."""
    if not is_distributed():
        raise SettingError("group needs torch.distributed to be set up; call init_process_group() first")
    if getattr(given, "ndim", None) == 1 and hasattr(given, "get_group"):
        return given.get_group()
    if not isinstance(given, torch.distributed.ProcessGroup):
        raise SettingError(
            "group must be the data-parallel process group that this rank belongs to, or a device mesh of one "
            f"dimension, not {type(given).__name__}"
        )
    return given


def ranks_in(group: Any) -> Ranks:
    return Ranks(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))


def share_out(pieces: int, work: Callable[[Ranks], int], subject: object) -> int:
    """Does work in pieces, together with the other ranks that call this, and returns the sum of all results.

    Only ranks with the same `subject`, which is any JSON value, share their work.

    `work` gets a piece's number and the count of pieces. Ranks wait a moment for each other, and then each takes
    pieces until none is left. So a rank that is alone does them all, and one that is a little late joins in. One that
    comes after the end goes through all pieces by itself, as inside accelerate's `main_process_first()`.
    """
    name = next_visit(place_in_program(), subject, pieces)
    try:
        meeting = Meeting(name)
        is_over = meeting.count("done") >= pieces
    except RuntimeError:  # The rank that hosted the store has finished, and is gone.
        is_over = True
    if is_over:
        return sum(work(Ranks(piece, pieces)) for piece in range(pieces))

    meeting.join(torch.distributed.get_world_size())
    try:
        while not meeting.count("failed") and (piece := meeting.add("taken") - 1) < pieces:
            meeting.add("total", work(Ranks(piece, pieces)))
            meeting.add("done")
    except BaseException as error:
        meeting.propose("error", f"number {torch.distributed.get_rank()}: {error!a}")
        meeting.add("failed")
        raise
    _wait_for_others(meeting, lambda: meeting.count("done") >= pieces)
    total = meeting.count("total")
    meeting.add("left")
    if torch.distributed.get_rank() == 0:  # It may host the store, and exit next.
        _wait_for_others(meeting, lambda: meeting.count("left") >= meeting.count("joined"))
    return total


def _wait_for_others(meeting: Meeting, are_ready: Callable[[], bool]) -> None:
    if not wait_until(lambda: meeting.count("failed") > 0 or are_ready(), _LONGEST_WAIT_HOURS * 3600):
        raise CacheError(f"another rank has not finished preparing after {_LONGEST_WAIT_HOURS} more hours")
    if meeting.count("failed"):
        raise CacheError(f"preparing failed on another rank, {meeting.read('error')}")
