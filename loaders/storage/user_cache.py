"""Where this package keeps what it can make again. Never beside the user's data."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from loaders import system
from loaders.parallel.threads import watched
from loaders.storage.privacy import OWNER

_NAME = "text-image-loaders"


def cache_folder() -> Path:
    """Returns this package's folder in the user's cache, which only its owner can enter.

    If that cannot be written or closed to others, it returns a private one among the temporary folders. If that fails
    too, it returns the usual one anyway.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME")
    usual = Path(cache_home, _NAME) if cache_home else system.user_cache(_NAME)
    return watched(str(usual), _usual_or_temporary, usual)


def _usual_or_temporary(usual: Path) -> Path:
    with contextlib.suppress(OSError):
        if usual.is_absolute() or "XDG_CACHE_HOME" in os.environ:  # With no home at all, "~" stays as it is.
            usual.mkdir(0o700, parents=True, exist_ok=True)
            OWNER.restrict(str(usual))
            if os.access(usual, os.W_OK):
                return usual
    with contextlib.suppress(OSError):
        return system.private_folder(_NAME) or usual
    return usual
