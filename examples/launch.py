"""Starts an example. Bad input is one line of error, and Ctrl-C ends it with no traceback."""

import importlib
import os
import signal
import sys

_INTERRUPTED = 130


def launch(example: str) -> None:
    usual = signal.getsignal(signal.SIGINT)
    if usual != signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))  # an exception inside torch's import can abort
    options, program = (importlib.import_module(f"examples.{example}.{name}") for name in ("options", "main"))
    from loaders import LoaderError

    try:
        signal.signal(signal.SIGINT, usual)
        program.main(options.parse())
    except LoaderError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
