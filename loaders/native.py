"""Finds the C extensions, which an install without a compiler lacks. Libraries and Python then do their work."""

from __future__ import annotations

import contextlib
import importlib
import os
from typing import Any

from loaders.checks import one_of
from loaders.errors import SettingError

_VARIABLE = "LOADERS_KERNEL"
_EXTENSIONS = "loaders.images._kernel", "loaders.storage._files", "loaders._text"

routines = "off"  # What makes pictures in this process: "avx2", "portable" or "off".
advice: str | None = None  # How to get faster routines, if there are any for this machine.
pictures: Any = None  # See images/_kernel.pyi.
files: Any = None  # See storage/_files.pyi.
text: Any = None  # See _text.pyi.


def load() -> None:
    """Sets the names above from the environment. It runs at import, and again whenever a loader is built."""
    global routines, advice, pictures, files, text
    chosen = one_of(_VARIABLE, os.environ.get(_VARIABLE) or "auto", ("auto", "portable", "off"))
    try:
        modules = list(map(importlib.import_module, _EXTENSIONS))
    except ImportError as error:
        advice = (
            "the native kernel is about three times as fast: install a C compiler and Python's headers, then run "
            f"`pip install -e .` in this package's checkout ({error})"
        )
        return
    fastest = modules[0].ROUTINES
    routines = fastest if chosen == "auto" else chosen
    advice = None if routines == fastest else f"unset {_VARIABLE} to get the {fastest} kernel"
    if routines == "off":
        pictures = files = text = None
    else:
        pictures, files, text = modules


with contextlib.suppress(SettingError):  # Building a loader reports it.
    load()
