"""Gets an error from a worker to the caller: with its sample's name, its cause and its traceback."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import traceback
from types import FrameType
from typing import Sequence

from loaders.errors import LoaderError, SampleError, StorageError
from loaders.sources.table import SampleTable

MOST_BYTES = 1 << 16  # of a packed error
_MOST_NAMES = 32
_MOST_CHARACTERS = MOST_BYTES // 16  # in the message, and in the traceback


def naming_sample(table: SampleTable, row: int, cause: Exception) -> Exception:
    """Returns the error to raise for a sample's failure. One that names its file already stays as it is."""
    if isinstance(cause, StorageError) or (isinstance(cause, SampleError) and cause.path):
        return cause
    error = SampleError(f"sample {table.first_path(row)}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def naming_batch(culprit: str, names: Sequence[str], cause: Exception) -> SampleError:
    """Returns the error for a user's function that failed on a batch of these samples."""
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    listed = ", ".join(names[:_MOST_NAMES])
    return SampleError(f"{culprit} failed on a batch with {listed}{more}: {type(cause).__name__}: {cause}")


def without_our_variables(error: BaseException) -> BaseException:
    """Drops the variables of this package's frames in an error's traceback, and returns the error.

    Those frames hold the error in turn, and that cycle would keep a dropped loader's processes. The lines stay, and so
    do the variables of a user's own code, for a debugger.
    """
    for exception in filter(None, (error, error.__cause__)):
        for frame in _frames_kept_by(exception):
            if frame.f_globals.get("__name__", "").startswith("loaders."):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
    return error


def _frames_kept_by(error: BaseException) -> list[FrameType]:
    """Returns the frames of an error's traceback, and their callers.

    Callers that are generators are left out, since clearing one that is only paused would end it.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return []
    callers = [frame for frame, _ in traceback.walk_stack(frames[0])]
    return frames + [caller for caller in callers if not caller.f_code.co_flags & inspect.CO_GENERATOR]


def pack_error(error: BaseException, where: str) -> bytes:
    """Returns an error as bytes for another process. Pickle alone would drop its cause and its traceback."""
    trace = "".join(traceback.format_exception(None, error, error.__traceback__))[-_MOST_CHARACTERS:]
    if isinstance(error, LoaderError):
        kind = type(error)
        message = str(error)
        cause = error.__cause__
    else:
        kind = SampleError
        message = f"in {where}: {type(error).__name__}: {error}"
        cause = error
    pickled_cause = b""
    with contextlib.suppress(Exception):  # A user's exception can hold anything.
        pickled_cause = pickle.dumps(cause)
    if len(pickled_cause) >= MOST_BYTES // 4:
        pickled_cause = b""
    return pickle.dumps((kind, message[:_MOST_CHARACTERS], pickled_cause, f"in {where}:\n{trace}"))


def unpack_error(data: bytes) -> LoaderError:
    """Returns the error that `pack_error` packed.

    Its `__cause__` is the original's where that could travel, and the last of its causes shows the traceback.
    """
    kind, message, pickled_cause, trace = pickle.loads(data)
    error: LoaderError = kind(message)
    error.__cause__ = RuntimeError(trace)
    with contextlib.suppress(Exception):  # There was no cause, or it cannot be rebuilt here.
        cause = pickle.loads(pickled_cause)
        cause.__cause__ = error.__cause__
        error.__cause__ = cause
    return error
