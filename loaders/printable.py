"""Keeps users' text, such as a file's name, from acting on a terminal."""

from __future__ import annotations

import contextlib
import logging
import re

# Control characters, marks that reorder text, and the bytes of a name that is not UTF-8.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns a text with each such character spelled as an escape, such as `\\x1b`."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def keep_log_printable(*names: str) -> None:
    """Makes these loggers pass their messages through `printable`.

    Each logger must be named, since a filter does not reach the loggers below its own.
    """
    for name in names:
        logging.getLogger(name).addFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    """Escapes a record's message, and lets the record pass."""
    with contextlib.suppress(TypeError, ValueError):  # The handler reports a message that cannot be formatted.
        if _ACTIVE.search(message := record.getMessage()):
            record.msg = printable(message)
            record.args = ()
    return True
