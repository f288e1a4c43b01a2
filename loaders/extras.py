"""Optional dependencies, imported when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any

from loaders.errors import LoaderError, SettingError


def import_extra(module: str, extra: str, user: str, kind: type[LoaderError] = SettingError) -> Any:
    """Imports a module of an extra, and returns its top package, as `import module` does.

    If that fails, it raises a `kind` of error whose message names `user`, which is what needs the module.
    """
    try:
        importlib.import_module(module)
        return importlib.import_module(module.partition(".")[0])
    except ModuleNotFoundError as error:
        raise kind(needs_extra(user, extra)) from error
    except ImportError as error:
        raise kind(f"{user} needs {module}, which is installed but cannot be imported: {error}") from error


def needs_extra(user: str, extra: str) -> str:
    """Returns the message for an extra that is not installed."""
    return f"{user} needs the {extra!r} extra: install this package with it, as in pip install '.[{extra}]'"
