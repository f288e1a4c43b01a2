"""The peak memory of the command's processes."""

from __future__ import annotations

import contextlib
import threading

import psutil

_SECONDS_BETWEEN_LOOKS = 0.05


class PeakMemory:
    """Looks at this process's resident memory throughout a `with` block, since not every system keeps the peak."""

    def __enter__(self) -> PeakMemory:
        self._process = psutil.Process()
        self._peak = 0
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_LOOKS):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def megabytes(self) -> float:
        """Returns the peak, plus what its children (workers, poptorch's fetcher) hold privately now."""
        total = max(self._peak, self._process.memory_info().rss)
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                total += child.memory_full_info().uss
        return total / 1e6
