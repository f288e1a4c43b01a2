"""Carries an error to another process with its cause and its traceback, which pickle alone would drop."""

from __future__ import annotations

import contextlib
import pickle
import traceback

from loaders.errors import LoaderError, SampleError

MOST_BYTES = 1 << 16
_MOST_CHARACTERS = MOST_BYTES // 16  # in the message, and in the traceback


def pack_error(error: BaseException, where: str) -> bytes:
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
