"""Where this package keeps what it can make again. Never beside the user's data."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from loaders.parallel.threads import watched

_NAME = "text-image-loaders"


def cache_folder() -> Path:
    """In the user's cache, or in the temporary folder where that cannot be written. Failing both, the first."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), _NAME)
    return watched(str(usual), _writable, usual)


def _writable(usual: Path) -> Path:
    with contextlib.suppress(OSError):
        if usual.is_absolute() or "XDG_CACHE_HOME" in os.environ:  # with no home at all, "~" stays as it is
            usual.mkdir(parents=True, exist_ok=True)
            if os.access(usual, os.W_OK):
                return usual
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"{_NAME}-{os.geteuid()}")
        spare.mkdir(0o700, exist_ok=True)
        found = spare.lstat()
        # Another user could have made it, and would then choose what is trained on.
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022:
            return spare
    return usual
