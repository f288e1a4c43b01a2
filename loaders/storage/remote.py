"""Object stores and web servers, through fsspec. No error that leaves here holds a secret."""

from __future__ import annotations

import logging
import os
import random
import re
import time
from typing import Any, Callable, Iterator, Mapping, TypeVar

from loaders.errors import SettingError, StorageError
from loaders.extras import needs_extra
from loaders.parallel.threads import read_timeout
from loaders.storage.urls import without_secrets

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.3, 1, 2, 4, 8, 15, 30)  # long enough for a server to restart
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hub"}
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "Last-Modified", "LastModified", "mtime")
_NEVER_BETTER = (400, 401, 403, 404, 410, 416)
_SHORTEST_SECRET = 6

_jitter = random.SystemRandom()  # the global generator is the user's
_inherited: list[Any] = []  # a forked child that freed its parent's client would close the parent's connections


class NoSuchObject(StorageError):
    pass


class _Hopeless(Exception):
    """Not worth another try."""


class Remote:
    """Picklable, and safe on many threads and after a fork."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.protocol, self._options = url.partition("://")[0].lower(), dict(options)
        self.is_web = self.protocol in ("http", "https")
        addresses = (url, *_texts(self._options), os.environ.get("AWS_ENDPOINT_URL", "") * (self.protocol[:2] == "s3"))
        self.is_encrypted = not any(address.lower().startswith("http://") for address in addresses)
        self._connection: tuple[int, Any] | None = None
        self._system()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def read(self, url: str, start: int, stop: int) -> bytes:
        def read() -> bytes:
            data: bytes = self._call("cat_file", url, start=start, end=stop)
            if len(data) > stop - start:
                raise _Hopeless("the server ignores byte ranges")
            if len(data) < stop - start:
                raise OSError(f"got {len(data):,} of {stop - start:,} bytes")
            return data

        return self._retried(read, url) if stop > start else b""

    def describe(self, url: str) -> tuple[int, str]:
        """Its size, and whatever the store offers to tell one version from the next."""
        details = self._retried(lambda: self._fresh("info", url), url)
        if not isinstance(details.get("size"), int):
            raise StorageError(f"cannot read {without_secrets(url)}: the server does not give its size")
        return _described(details)

    def listing(self, url: str, is_pattern: bool) -> dict[str, tuple[int, str] | None]:
        """URL -> what `describe` gives, where the listing has that."""
        found = self._retried(lambda: self._fresh("glob" if is_pattern else "find", url, detail=True), url)
        return {
            path if self.is_web else f"{self.protocol}://{path}": None if self.is_web else _described(details)
            for path, details in found.items()
            if details.get("type") == "file"
        }

    def _fresh(self, method: str, url: str, **more: Any) -> Any:
        self._system().invalidate_cache()
        return self._call(method, url, **more)

    def _call(self, method: str, url: str, **more: Any) -> Any:
        system = self._system()
        if system.async_impl:
            more["timeout"] = read_timeout()
        elif method == "cat_file":
            more["cache_type"] = "none"  # such a driver opens a file, which would fetch megabytes more
        return getattr(system, method)(url, **more)

    def _system(self) -> Any:
        if self._connection is None or self._connection[0] != os.getpid():
            try:
                import fsspec.asyn

                if self._connection is not None:
                    _inherited.append(self._connection)
                    # Older releases keep the parent's event loop, whose thread is gone.
                    getattr(fsspec.asyn, "reset_lock", lambda: None)()
                system = fsspec.filesystem(self.protocol, skip_instance_cache=True, **self._options)
            except ImportError as error:
                extra = _EXTRAS.get(self.protocol)
                user = f"{self.protocol}://"
                raise SettingError(needs_extra(user, extra) if extra else f"{user} needs a driver: {error}") from None
            except (TypeError, ValueError) as error:
                raise SettingError(f"cannot open {self.protocol}://: {self._cleaned(error, '')}") from None
            logging.getLogger("fsspec.http").addFilter(_clean_record)
            self._connection = os.getpid(), system
        return self._connection[1]

    def _retried(self, action: Callable[[], T], url: str) -> T:
        read_timeout()  # a bad setting is not worth a retry
        for tries, delay in enumerate((*RETRY_DELAYS, None), 1):  # noqa: B007
            try:
                return action()
            except Exception as error:
                status, cause = _status(error), self._cleaned(error, url)
                # fsspec's web client calls every failure "not found".
                absent = status == 404 or (
                    isinstance(error, FileNotFoundError) and not (self.is_web and error.__cause__)
                )
                hopeless = isinstance(error, (_Hopeless, PermissionError)) or "NoCredentials" in type(error).__name__
            if absent:
                raise NoSuchObject(f"{without_secrets(url)} does not exist")
            if delay is None or hopeless or status in _NEVER_BETTER:
                break
            time.sleep(delay * _jitter.uniform(0.5, 1.5))
        raise StorageError(f"cannot read {without_secrets(url)}{f' after {tries} tries' * (tries > 1)}: {cause}")

    def _cleaned(self, error: BaseException, url: str) -> str:
        if self.is_web and isinstance(error, FileNotFoundError) and error.__cause__:
            error = error.__cause__
        text = without_secrets(f"{type(error).__name__}: {error}".rstrip(": "))
        for secret in (*_texts(self._options), *re.findall(r"[?&][^=&]+=([^&]+)", url)):
            text = text.replace(secret, "...") if len(secret) >= _SHORTEST_SECRET else text
        return text[:400]


def _described(details: Mapping[str, Any]) -> tuple[int, str]:
    return details["size"], next((str(details[name]).strip('"') for name in _VERSION_FIELDS if details.get(name)), "")


def _status(error: BaseException) -> int | None:
    return getattr(error, "status", None) or getattr(error.__cause__, "status", None)


def _texts(options: Any) -> Iterator[str]:
    if isinstance(options, str):
        yield options
    elif isinstance(options, Mapping):
        for value in options.values():
            yield from _texts(value)


def _clean_record(record: logging.LogRecord) -> bool:
    """That logger prints whole URLs."""
    record.msg, record.args, record.exc_info = without_secrets(record.getMessage()), (), None
    return True
