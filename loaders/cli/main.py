"""Picks the subcommand, and turns errors into one line. Those from a user's own code also get their traceback."""

from __future__ import annotations

import io
import logging
import sys
import traceback
from typing import Callable, Sequence

from loaders.cli import bench, cache, prepare, train_tokenizer
from loaders.cli.check import command as check
from loaders.cli.imports import UserCodeError, restore_search_path
from loaders.errors import LoaderError, SampleError
from loaders.printable import printable

_NOT_THE_USERS = ("loaders", "contextlib", "importlib")  # the packages whose frames a traceback starts without
_COMMANDS: dict[str, Callable[[Sequence[str]], int | None]] = {
    "bench": bench.main,
    "cache": cache.main,
    "check": check.main,
    "prepare": prepare.main,
    "train-tokenizer": train_tokenizer.main,
}


def main(arguments: Sequence[str]) -> int:
    """Runs the command with these arguments, and returns its exit status."""
    command = "bench"
    if arguments and arguments[0] in _COMMANDS:
        command, *arguments = arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path need not fit the terminal's encoding.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    try:
        return _COMMANDS[command](arguments) or 0
    except (LoaderError, MemoryError) as error:
        if isinstance(error, (UserCodeError, SampleError)):
            _print_traceback(error.__cause__)
        print(f"error: {printable(str(error)) or 'out of memory'}", file=sys.stderr)
        return 2
    finally:
        restore_search_path()


class _Formatter(logging.Formatter):
    """Shows a record as one printable line. Other packages' records pass through it too."""

    def format(self, record: logging.LogRecord) -> str:
        label = "warning" if record.levelno >= logging.WARNING else "note"
        return f"{label}: {printable(record.getMessage())}"


def _print_traceback(cause: BaseException | None) -> None:
    """Prints the traceback of what a user's code raised, from the first frame that is theirs."""
    if cause is None or isinstance(cause, LoaderError):
        return
    frames = cause.__traceback__
    if not (frames or cause.__cause__):  # A worker process puts its frames in a further cause.
        return
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(cause), cause, frames))
    for line in text.rstrip().split("\n"):
        print(printable(line), file=sys.stderr)
