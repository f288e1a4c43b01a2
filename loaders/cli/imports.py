"""A user's function, named in a flag."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

from loaders.errors import SettingError


def import_function(flag: str, name: str) -> Any:
    """`name` is MODULE:FUNCTION. The module may be in the current folder."""
    module, colon, function = name.partition(":")
    if not colon:
        raise SettingError(f"{flag} must be MODULE:FUNCTION, not {name!r}")
    folder = os.getcwd()  # The module may change it.
    sys.path.append(folder)
    try:
        found = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SettingError(f"{flag} {name} cannot be imported: {error}") from error
    finally:
        with contextlib.suppress(ValueError):  # It may also have replaced sys.path.
            sys.path.remove(folder)
    if not callable(found):
        raise SettingError(f"{flag} {name} must be a function, not {type(found).__name__}")
    return found
