"""Takes keys, logins and signatures out of what fsspec's drivers say."""

from __future__ import annotations

import logging
import re
import urllib.parse
from typing import Iterator, Mapping

from loaders.storage.urls import login_of, without_secrets

_SHORTEST_SECRET = 6  # Shorter texts also occur in a message by chance.
_QUERY_VALUE = re.compile(r"[?&][^=&]+=([^&]+)")


def redacted(message: str, url: str, options: Mapping[str, object]) -> str:
    """Returns a driver's message about `url`, without that URL's login and query, and without the driver's options."""
    message = _without_login_parts(without_secrets(message), login_of(url))
    secrets = [*strings_in(options), *_QUERY_VALUE.findall(url)]
    for secret in sorted(secrets, key=len, reverse=True):  # One may be a part of another.
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "...")
    return message


def redact_log_record(record: logging.LogRecord) -> bool:
    """Takes the secrets out of a record's URLs. It is a filter for a logger that prints them whole."""
    record.msg = without_secrets(record.getMessage())
    record.args = ()
    record.exc_info = None
    return True


def strings_in(value: object) -> Iterator[str]:
    """Yields the strings among the values of nested dicts, lists and tuples."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from strings_in(item)


def _without_login_parts(message: str, login: str) -> str:
    """Returns a message without any word of a login.

    A driver that splits a URL at the wrong character quotes parts of the login, as a host, a port or a bucket.
    """
    spellings = f"{login} {urllib.parse.unquote(login)} {urllib.parse.quote(login)}"
    words = set(re.findall(r"[^\W_]+", spellings))
    for word in sorted(words, key=len, reverse=True):
        as_whole_word = rf"(?<![^\W_]){word}(?![^\W_])"
        pattern = word if len(word) >= _SHORTEST_SECRET else as_whole_word
        message = re.sub(pattern, "...", message, flags=re.IGNORECASE)
    return message
