"""Optional dependencies, imported when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any

from loaders.errors import LoaderError, SettingError


def import_extra(module: str, extra: str, user: str, kind: type[LoaderError] = SettingError) -> Any:
    """As `import module` does, it returns the top package. `user` is what needs it, for the message."""
    try:
        importlib.import_module(module)
        return importlib.import_module(module.partition(".")[0])
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError):
            raise kind(needs_extra(user, extra)) from error
        raise kind(f"{user} needs {module}, which is installed but cannot be imported: {error}") from error


def needs_extra(user: str, extra: str) -> str:
    return f"{user} needs the {extra!r} extra: install this package with it, as in pip install '.[{extra}]'"
