"""How the command shows text and the log in a terminal."""

from __future__ import annotations

import logging

from loaders.printable import printable

__all__ = ["PrintableFormatter", "printable"]


class PrintableFormatter(logging.Formatter):
    """Other packages' records pass through it too."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {printable(record.getMessage())}"
