"""Gets an error from a worker to the caller: with its sample's name, its cause and its traceback."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import traceback
from typing import Sequence

from loaders.errors import LoaderError, SampleError, StorageError
from loaders.sources.table import SampleTable

MOST_BYTES = 1 << 16
_MOST_NAMES = 32
_MOST_CHARACTERS = MOST_BYTES // 16  # in the message, and in the traceback


def naming_sample(table: SampleTable, place: int, cause: Exception) -> Exception:
    if isinstance(cause, StorageError) or (isinstance(cause, SampleError) and cause.path):  # It names its file.
        return cause
    error = SampleError(f"sample {table.first_path(place)}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def naming_batch(culprit: str, names: Sequence[str], cause: Exception) -> SampleError:
    """Returns the error for a user's function that failed on a batch of these samples."""
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    listed = ", ".join(names[:_MOST_NAMES])
    return SampleError(f"{culprit} failed on a batch with {listed}{more}: {type(cause).__name__}: {cause}")


def without_our_variables(error: BaseException) -> BaseException:
    """Our frames in its traceback hold the error in turn, and that cycle would keep a dropped loader's processes.

    The lines stay, and so do the variables of a user's own code, for a debugger.
    """
    for each in filter(None, (error, error.__cause__)):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        callers = [frame for frame, _ in traceback.walk_stack(frames[0])] if frames else []
        # Clearing a generator that is only paused would end it.
        for frame in frames + [caller for caller in callers if not caller.f_code.co_flags & inspect.CO_GENERATOR]:
            if frame.f_globals.get("__name__", "").startswith("loaders."):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
    return error


def pack_error(error: BaseException, where: str) -> bytes:
    """For another process. Pickle alone would drop its cause and its traceback."""
    trace = "".join(traceback.format_exception(None, error, error.__traceback__))[-_MOST_CHARACTERS:]
    if isinstance(error, LoaderError):
        kind, message, cause = type(error), str(error), error.__cause__
    else:
        kind, message, cause = SampleError, f"in {where}: {type(error).__name__}: {error}", error
    packed_cause = b""
    with contextlib.suppress(Exception):  # a user's exception can hold anything
        packed_cause = pickle.dumps(cause)
    fits = len(packed_cause) < MOST_BYTES // 4
    return pickle.dumps((kind, message[:_MOST_CHARACTERS], packed_cause * fits, f"in {where}:\n{trace}"))


def unpack_error(data: bytes) -> LoaderError:
    """Its `__cause__` is the original's where that could travel, and the last of its causes shows the traceback."""
    kind, message, packed_cause, trace = pickle.loads(data)
    error: LoaderError = kind(message)
    error.__cause__ = RuntimeError(trace)
    with contextlib.suppress(Exception):
        cause = pickle.loads(packed_cause)
        cause.__cause__, error.__cause__ = error.__cause__, cause
    return error
