"""Limits OpenMP for one thread, and leaves torch's settings alone."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import ContextManager

import torch
from threadpoolctl import ThreadpoolController

_IMPORTING_PID = os.getpid()


@functools.lru_cache(maxsize=None)
def controller() -> ThreadpoolController:
    """Returns the controller of the OpenMP libraries that are loaded.

    The first call scans all loaded libraries, which deadlocks with a thread that loads another. So it must come before
    any of our threads starts.
    """
    return ThreadpoolController().select(user_api="openmp")


def limit_this_thread() -> None:
    """Limits the calling thread to one core for the rest of its life.

    `torch.set_num_threads` is process-wide, but OpenMP's limit is per thread. torch overwrites that limit at a thread's
    first call, so such a call is made first.
    """
    torch.get_num_threads()
    controller().limit(limits=1)


def one_core_if_forked() -> ContextManager[object]:
    """Returns a context that limits the calling thread to one core, if this process was forked.

    Otherwise the thread would wait for ever for an OpenMP team that the fork did not copy.
    """
    if os.getpid() == _IMPORTING_PID or torch.get_num_threads() == 1:
        return contextlib.nullcontext()
    return controller().limit(limits=1)
