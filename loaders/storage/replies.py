"""What a server answered, from an error of any of the drivers, each of which spells it differently."""

from __future__ import annotations

import contextlib
import email.utils
import re
import time
from typing import Any, Iterator, Mapping

_THROTTLED = (429, 503)
_PERMANENT = (400, 404, 410, 416)  # besides refusals


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status of a failure, as aiohttp, huggingface_hub or gcsfs gives it, or None.

    s3fs chooses a class of error instead.
    """
    for cause in _with_cause(error):
        response = getattr(cause, "response", None)
        for holder, name in ((cause, "status"), (response, "status_code"), (cause, "code")):
            status = str(getattr(holder, name, None))
            if re.fullmatch(r"[45]\d\d", status):
                return int(status)
    return None


def asked_wait(error: BaseException) -> float:
    """Returns the seconds for which a throttling server asks to be left alone, or 0."""
    if status_of(error) not in (None, *_THROTTLED):
        return 0
    headers = {}
    for cause in _with_cause(error):
        headers.update({name.lower(): str(value) for name, value in _headers(cause).items()})
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(after)
        return max(0, date.timestamp() - time.time())
    # The Hub sends this with every reply: the requests that remain, and the time until there are more.
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(used_up[1]) if used_up else 0


def is_refusal(error: BaseException) -> bool:
    """Whether an error is about the right to read. The Hub calls a repository that one may not see "not found"."""
    class_names = " ".join(type(cause).__name__ for cause in _with_cause(error))
    return (
        isinstance(error, PermissionError)
        or status_of(error) in (401, 403)
        or bool(re.search("NoCredentials|RepositoryNotFound|RevisionNotFound", class_names))
        or str(error).startswith("Forbidden: ")  # This is all that gcsfs says of a 403.
    )


def is_permanent(error: BaseException) -> bool:
    """Whether the server would answer the same to another try."""
    return is_refusal(error) or status_of(error) in _PERMANENT


def _with_cause(error: BaseException) -> Iterator[BaseException]:
    return filter(None, (error, error.__cause__))


def _headers(error: BaseException) -> Mapping[str, Any]:
    """Returns the HTTP headers of the reply that an error tells of."""
    response: Any = getattr(error, "response", error)
    if isinstance(response, Mapping):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return getattr(response, "headers", None) or {}
