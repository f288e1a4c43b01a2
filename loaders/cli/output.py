"""Keeps a command's report apart from other output."""

from __future__ import annotations

import contextlib
import sys
from typing import ContextManager


def only_the_report_on_stdout() -> ContextManager[object]:
    """Sends other output to stderr while the report is made. Ray and users' functions would spoil --json."""
    return contextlib.redirect_stdout(sys.stderr)
