"""Optional dependencies, imported when they are first needed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any

from loaders.errors import LoaderError, SettingError

_DECODERS = {
    "needs the 'heic' extra": "pillow_heif",
    "needs the 'avif' extra": "pillow_avif",
    "pillow_jxl": "pillow_jxl",
}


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


def is_installed_since(complaint: str) -> bool:
    """Whether a stored message asks for a decoder that is here now."""
    for words, module in _DECODERS.items():
        if words in complaint:
            return sys.modules[module] is not None if module in sys.modules else _can_be_imported(module)
    return False


@functools.lru_cache(maxsize=None)
def _can_be_imported(module: str) -> bool:
    # Only the user's script imports the plug-in for JPEG XL.
    with contextlib.suppress(ImportError):
        return module != "pillow_jxl" and bool(importlib.import_module(module))
    return False
