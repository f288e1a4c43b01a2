"""Recognises URLs, and finds the logins and query strings in them, which can be secrets."""

from __future__ import annotations

import os
import re
import urllib.parse

from loaders.storage.paths import full_path

_SCHEME = re.compile(r"(?i)[a-z][a-z0-9+]+://")
_URL_IN_TEXT = re.compile(r"(?i)[a-z0-9+]{0,16}://\S*")
_NEXT_URL = re.compile(r"(?i)(?<=[\s,;=:])(?=[a-z][a-z0-9+]{1,15}://)")
_URL_AFTER_SPACE = re.compile(r"(?i)(?<=\s)(?=[a-z][a-z0-9+]{1,15}://)")
_QUERY = re.compile(r"(?i)\b(https?://[^\s?]*)\?\S*")
_WITHOUT_PORTS = ("s3", "s3a", "gs", "gcs", "hf")
_NAME = r"(?:\[[0-9a-fA-F:.]+\]|[^/:@]*)"
_PORT = r":(?:[0-9]{1,5}|[0-9]*\{[0-9.,]+\}[0-9]*)"  # A pattern may have braces in it.
_HOST = re.compile(rf"{_NAME}(?P<port>{_PORT})?(?=/|$)")
_HOST_WITH_PORT = re.compile(rf"{_NAME}{_PORT}/")
_FULL_HOST = re.compile(rf"(?:localhost|(?:[a-z0-9-]+\.)+[a-z]{{2,}}|(?:[0-9]+\.){{3}}[0-9]+)(?:{_PORT})?/")
_FILE_NAME = re.compile(r"[^/]*\.[^/]*$")


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def absolute(location: str | os.PathLike[str]) -> str:
    """Returns a URL as it is, and a path as an absolute one."""
    location = os.fspath(location)
    return location if is_url(location) else full_path(location)


def without_secrets(text: str) -> str:
    """Returns any text with the logins and query strings of its URLs taken out.

    A URL ends at a space, unless the text starts with it.
    """
    if is_url(text):
        first, *others = _URL_AFTER_SPACE.split(text)
        text = _without_login(first) + "".join(others)
    parts = _NEXT_URL.split(text)  # A list of URLs may have no spaces.
    text = "".join(_URL_IN_TEXT.sub(lambda match: _without_login(match[0]), part) for part in parts)
    return _QUERY.sub(r"\1", text)


def login_of(url: str) -> str:
    """Returns what stands between the scheme and the `@` before the host, such as `user:secret`, or "".

    Both a secret and a path may hold `/` and `@`, so the host is found by its form. In doubt, more counts as login.
    """
    scheme, _, rest = url.partition("://")
    start = _host_start(scheme, rest)
    return rest[: start - 1] if start else ""


def with_quoted_login(url: str) -> str:
    """Returns a URL with its login percent-encoded, if it would otherwise have no valid host."""
    login = login_of(url)
    authority = re.split(r"[/?#]", url.partition("://")[2])[0]
    host = authority.rpartition("@")[2]  # as an ordinary parser sees it
    if not login or _HOST.fullmatch(host):
        return url
    return url.replace(login, urllib.parse.quote(login, safe=":%"), 1)


def _host_start(scheme: str, rest: str) -> int:
    """Returns the index at which the host starts in what follows `://`. That is 0, or just after an `@`."""
    after_at_signs = [match.end() for match in re.finditer("@", rest)]
    could_be_login = re.match(r"[^/]*[:@]", rest) and not rest.startswith("arn:")  # S3's access points have colons.
    if not after_at_signs or not could_be_login:
        return 0
    possible = [start for start in (0, *after_at_signs) if _is_host(scheme, rest, start)]
    if not possible:
        return after_at_signs[-1]
    first, *later = possible
    # An `@` in the query or in a file's name ends no login.
    before_query = rest[:first] + rest[first:].partition("?")[0]
    later = [start for start in later if start < len(before_query) and not _FILE_NAME.match(before_query, start)]
    candidates = [first, *later]
    # A port or a full name is hardly a part of a secret or a path. But `user:12/` looks like a host with a port too.
    for start in candidates:
        if start > 0 and _HOST_WITH_PORT.match(rest, start):
            return start
    for start in candidates:
        if _FULL_HOST.match(rest, start):
            return start
    return candidates[-1] if first > 0 else 0


def _is_host(scheme: str, rest: str, start: int) -> bool:
    """Whether what begins at `start` has the form of a host."""
    host = _HOST.match(rest, start)
    return host is not None and not (host["port"] and scheme.lower() in _WITHOUT_PORTS)


def _without_login(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest[_host_start(scheme, rest) :]}"
