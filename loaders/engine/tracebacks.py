"""Keeps an error from holding on to a loader.

Our frames in its traceback hold the error in turn. Until the garbage collector found that cycle, the batch, the
worker processes and their open files would stay.
"""

from __future__ import annotations

import contextlib
import inspect
import traceback


def without_our_variables(error: BaseException) -> BaseException:
    """The lines stay, and so do the variables of a user's own code, for a debugger."""
    for each in filter(None, (error, error.__cause__)):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        callers = [frame for frame, _ in traceback.walk_stack(frames[0])] if frames else []
        # Clearing a generator that is only paused would end it.
        for frame in frames + [caller for caller in callers if not caller.f_code.co_flags & inspect.CO_GENERATOR]:
            if frame.f_globals.get("__name__", "").startswith("loaders."):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
    return error
