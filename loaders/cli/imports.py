"""A user's function, named in a flag."""

from __future__ import annotations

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
    sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SettingError(f"{flag} {name} cannot be imported: {error}") from error
    finally:
        sys.path.remove(os.getcwd())
