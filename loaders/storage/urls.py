"""URLs, which can carry secrets."""

from __future__ import annotations

import os
import re

from loaders.storage.paths import full_path

_SCHEME = re.compile(r"(?i)[a-z][a-z0-9+]+://")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(?i)\b(https?://[^\s?]*)\?\S*")


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def absolute(location: str | os.PathLike[str]) -> str:
    return os.fspath(location) if is_url(os.fspath(location)) else full_path(location)


def without_secrets(text: str) -> str:
    """Any text, with the logins and query strings of its URLs taken out."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
