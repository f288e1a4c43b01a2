"""A lock that a forked child gets anew, since the thread that held it is not copied."""

from __future__ import annotations

import os
import threading


class ForkSafeLock:
    """For a module's lock: an instance is never freed."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.Lock()
