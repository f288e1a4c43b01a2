"""Keeps a worker from starting a whole team of OpenMP threads."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, ContextManager

import torch
from threadpoolctl import ThreadpoolController

_IMPORTED_BY = os.getpid()


@functools.lru_cache(maxsize=None)
def openmp() -> ThreadpoolController:
    """Call it before starting threads: its first scan of the loaded libraries deadlocks with one that loads another."""
    return ThreadpoolController().select(user_api="openmp")


def use_one_core() -> None:
    """For the calling thread alone."""
    # torch.set_num_threads() is process-wide, but OpenMP's own limit is per thread. torch overwrites it at a thread's
    # first call, so make that call first.
    torch.get_num_threads()
    openmp().limit(limits=1)


def one_core_if_forked() -> ContextManager[Any]:
    """For work on the caller's thread. After a fork, it would wait for ever for a team that was not copied."""
    if os.getpid() == _IMPORTED_BY or torch.get_num_threads() == 1:
        return contextlib.nullcontext()
    limit: ContextManager[Any] = openmp().limit(limits=1)
    return limit
