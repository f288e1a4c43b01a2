"""Picks the subcommand, and turns errors into one line."""

from __future__ import annotations

import io
import logging
import sys
from typing import Callable, Sequence

from loaders.cli import bench, cache, prepare, train_tokenizer
from loaders.cli.check import command as check
from loaders.cli.terminal import PrintableFormatter, printable
from loaders.errors import LoaderError

_COMMANDS: dict[str, Callable[[Sequence[str]], int | None]] = {
    "bench": bench.main,
    "cache": cache.main,
    "check": check.main,
    "prepare": prepare.main,
    "train-tokenizer": train_tokenizer.main,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments.pop(0) if arguments and arguments[0] in _COMMANDS else "bench"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not fit the terminal's encoding
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    try:
        return _COMMANDS[command](arguments) or 0
    except (LoaderError, MemoryError) as error:
        print(f"error: {printable(str(error)) or 'out of memory'}", file=sys.stderr)
        return 2
