"""Keeps users' text, such as a file's name, from acting on a terminal."""

from __future__ import annotations

import contextlib
import logging
import re
from typing import Any

# Control characters, marks that reorder text, and the bytes of a name that is not UTF-8.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def keep_log_printable(top: str) -> None:
    """For the logger `top` and all below it. Other loggers' records are left as they are.

    A filter would miss the loggers below, and a handler would silence Python's own printing of warnings.
    """
    make = logging.getLogRecordFactory()

    def make_printable(*arguments: Any, **details: Any) -> logging.LogRecord:
        record = make(*arguments, **details)
        if str(record.name).partition(".")[0] == top:
            with contextlib.suppress(TypeError, ValueError):  # The handler reports a message that cannot be formatted.
                if _ACTIVE.search(message := record.getMessage()):
                    record.msg, record.args = printable(message), ()
        return record

    logging.setLogRecordFactory(make_printable)
