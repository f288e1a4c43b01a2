"""The command's process. Ctrl-C ends it promptly at any moment, with no traceback and nothing left running."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

import psutil

from loaders import system

_INTERRUPTED = 130  # as a shell reports SIGINT
_PIPE_CLOSED = 141  # and SIGPIPE
_GRACE_SECONDS = 2.0


def run() -> NoReturn:
    """Runs the command on this process's arguments, and exits with its status."""
    takes_interrupts = signal.getsignal(signal.SIGINT) != signal.SIG_IGN  # A background job does not.
    if takes_interrupts:  # While torch is imported, an exception can abort the process, so Ctrl-C exits at once.
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    from loaders.cli.main import main

    interruption = _Interruption()
    try:
        if takes_interrupts:
            signal.signal(signal.SIGINT, interruption)
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        if not system.is_closed_pipe(error):  # as into `head`
            raise
        _mute(sys.stdout.fileno())
        sys.exit(_PIPE_CLOSED)
    finally:
        if interruption.has_come:
            sys.exit(_INTERRUPTED)


class _Interruption:
    """The handler of Ctrl-C.

    It unwinds the stack, so that finished work is kept and drafts are removed. After a delay or a second Ctrl-C, it
    exits without that.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.has_come = False

    def __call__(self, *_: object) -> None:
        if os.getpid() != self._pid:  # This is a worker that has only just been forked.
            return
        if self.has_come:
            os._exit(_INTERRUPTED)
        self.has_come = True
        if os.isatty(2):
            os.write(2, b"\n")
        _mute(2)  # Python would report an interrupt that lands in a finalizer.
        _kill_children()
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [_INTERRUPTED])
        timer.daemon = True
        timer.start()
        raise KeyboardInterrupt


def _mute(descriptor: int) -> None:
    """Sends whatever is written to this file descriptor nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _kill_children() -> None:
    """Kills the processes that the command has started, and removes the shared memory that they leave behind."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            child.kill()
            for memory in Path("/dev/shm").glob(f"torch_{child.pid}_*"):  # It has a name only while it is allocated.
                memory.unlink()
