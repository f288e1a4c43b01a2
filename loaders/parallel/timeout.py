"""How long a read may stall, which the user sets in the environment."""

from __future__ import annotations

import contextlib
import os
import threading

from loaders.errors import SettingError

TIMEOUT_VARIABLE = "LOADERS_READ_TIMEOUT"
_DEFAULT_SECONDS = 120.0


def read_timeout() -> float:
    """Returns the seconds after which a read that makes no progress is given up."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    with contextlib.suppress(ValueError):
        seconds = float(text or _DEFAULT_SECONDS)
        if 0 < seconds <= threading.TIMEOUT_MAX:
            return seconds
    raise SettingError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}")
