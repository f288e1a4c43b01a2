"""The one ordered map, which thread pools, prefetch and Ray all use."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Callable, Generator, Iterable, TypeVar

Item = TypeVar("Item")
Started = TypeVar("Started")
Result = TypeVar("Result")


def in_order(
    items: Iterable[Item],
    start: Callable[[Item], Started],
    finish: Callable[[Started], Result],
    has_room: Callable[[deque[Started], Item], bool],
) -> Generator[Result, None, None]:
    """Yields `finish(start(item))` for each item, and starts later items early.

    `has_room(ahead, item)` says whether another may start, given those that wait behind the one being finished.
    """
    items = iter(items)
    upcoming = deque(itertools.islice(items, 1))  # holds the next item, if there is one
    ahead: deque[Started] = deque()

    def start_more(at_least: int = 0) -> None:
        while upcoming and (len(ahead) < at_least or has_room(ahead, upcoming[0])):
            ahead.append(start(upcoming.pop()))
            upcoming.extend(itertools.islice(items, 1))

    def finish_first() -> Result:
        """Being a function, it leaves no variable that keeps a result alive while the caller has it."""
        first = ahead.popleft()
        start_more()
        result = finish(first)
        start_more()
        return result

    while ahead or upcoming:
        start_more(at_least=1)
        yield finish_first()
