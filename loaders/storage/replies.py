"""What a server answered, from an error of any of the drivers, each of which spells it differently."""

from __future__ import annotations

import contextlib
import email.utils
import re
import time
from typing import Any, Iterator, Mapping

_THROTTLED = (429, 503)


def status_of(error: BaseException) -> int | None:
    """As aiohttp, huggingface_hub or gcsfs gives it. s3fs chooses a kind of error instead."""
    for each in _chain(error):
        response = getattr(each, "response", None)
        for owner, name in ((each, "status"), (response, "status_code"), (each, "code")):
            if re.fullmatch(r"[45]\d\d", str(value := getattr(owner, name, None))):
                return int(str(value))
    return None


def asked_wait(error: BaseException) -> float:
    """The seconds for which a throttling server asks to be left alone, or 0."""
    if status_of(error) not in (None, *_THROTTLED):
        return 0
    headers = {name.lower(): str(value) for each in _chain(error) for name, value in _headers(each).items()}
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(after).timestamp() - time.time())
    # The Hub sends this with every reply: the requests that remain, and the time until there are more.
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0


def is_refusal(error: BaseException) -> bool:
    """Whether it is about the right to read. The Hub calls a repository that one may not see "not found"."""
    names = " ".join(type(each).__name__ for each in _chain(error))
    return (
        isinstance(error, PermissionError)
        or status_of(error) in (401, 403)
        or bool(re.search("NoCredentials|RepositoryNotFound|RevisionNotFound", names))
        or str(error).startswith("Forbidden: ")  # This is all that gcsfs says of a 403.
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    return filter(None, (error, error.__cause__))


def _headers(error: BaseException) -> Mapping[str, Any]:
    response: Any = getattr(error, "response", error)
    if isinstance(response, Mapping):  # botocore
        return dict(response.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
    return getattr(response, "headers", None) or {}
