"""Finds the native picture kernel, which an install without a compiler lacks."""

from __future__ import annotations

import os
from typing import Any

from loaders.checks import one_of

_VARIABLE = "LOADERS_KERNEL"
OFF = "off"

try:
    import loaders.images._kernel as _kernel
except ImportError as error:
    _import_error: str | None = str(error)
else:
    _import_error = None


def routines() -> str:
    """What makes pictures in this process: "avx2", "portable" or "off"."""
    chosen = one_of(_VARIABLE, os.environ.get(_VARIABLE) or "auto", ("auto", "portable", OFF))
    return OFF if _import_error else _kernel.ROUTINES if chosen == "auto" else chosen


def advice() -> str | None:
    """How to get faster routines, if there are any for this machine."""
    if _import_error:
        return (
            "the native kernel is about three times as fast: install a C compiler and Python's headers, then run "
            f"`pip install -e .` in this package's checkout ({_import_error})"
        )
    return None if routines() == _kernel.ROUTINES else f"unset {_VARIABLE} to get the {_kernel.ROUTINES} kernel"


def run(jobs: tuple[Any, ...]) -> tuple[list[bool], tuple[float, float, float]]:
    """See _kernel.pyi."""
    return _kernel.render(jobs, routines() == "portable")
