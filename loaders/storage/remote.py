"""Object stores and web servers, through fsspec. No error that leaves here holds a secret."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import random
import re
import threading
import time
import urllib.parse
from typing import Any, Callable, Iterator, Mapping, TypeVar

from loaders.errors import SettingError, StorageError
from loaders.extras import needs_extra
from loaders.parallel.threads import read_timeout, with_progress
from loaders.storage.replies import asked_wait, is_refusal, status_of
from loaders.storage.urls import login_of, with_quoted_login, without_secrets

log = logging.getLogger("loaders")

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.3, 1, 2, 4, 8, 15, 30)  # long enough for a server to restart
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hub"}
_MOST_THROTTLED_SECONDS = 900  # for one request: three of the Hub's windows
# GCS's etag also changes with an object's metadata, so its hash comes first.
_VERSION_FIELDS = ("ETag", "md5Hash", "etag", "blob_id", "Last-Modified", "LastModified", "mtime")
_ENDPOINT_ATTRIBUTES = ("endpoint", "base")  # of the Hub's driver, and of gcsfs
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
        self.passed_over_etags: dict[str, str] = {}  # by URL, where the version is a hash instead
        self._url, self._store = url, _EXTRAS.get(self.protocol)
        self._folders: dict[str, dict[str, Any]] = {}  # on the Hub: name -> details
        self._quiet_until = 0.0
        self._connection: tuple[int, Any, threading.Lock] | None = None
        if self._store in ("s3", "gcs", "hub") and ":" in login_of(url):
            raise SettingError(
                f"cannot open {without_secrets(url)}: {self.protocol}:// takes no login in its URL; "
                "give the keys in Shards(storage=...) or in the driver's environment variables"
            )
        self._system()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None, "_folders": {}, "passed_over_etags": {}}

    @property
    def is_encrypted(self) -> bool:
        """Whether no request goes over plain HTTP. An endpoint can be set in many places, so the driver is asked."""
        system = self._system()
        if self._store == "s3":
            addresses = [self._retried(lambda: system.s3.meta.endpoint_url, self._url)]
        else:
            endpoints = [getattr(system, name, None) for name in _ENDPOINT_ATTRIBUTES]
            addresses = list(_texts([self._url, endpoints, self._configured_options()]))
        return not any(address.lower().startswith("http://") for address in addresses)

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
        details = self._retried(lambda: self._details(url), url)
        if not isinstance(details.get("size"), int):
            raise StorageError(f"cannot read {without_secrets(url)}: the server does not give its size")
        return self._described(url, details)

    def listing(self, url: str, is_pattern: bool) -> dict[str, tuple[int, str] | None]:
        """URL -> what `describe` gives, where the listing has that."""
        found = self._retried(lambda: self._fresh("glob" if is_pattern else "find", url, detail=True), url)
        files = {self._url_of(path, url): details for path, details in found.items() if details.get("type") == "file"}
        return {each: None if self.is_web else self._described(each, details) for each, details in files.items()}

    def _url_of(self, path: str, listed: str) -> str:
        """Drivers list bare paths, which lack any host or account."""
        if self._store is not None:
            return path if self.is_web else f"{self.protocol}://{path}"
        start = re.split(r"[*?\[]", listed)[0]
        folder = (start if start == listed else start.rpartition("/")[0]).rstrip("/")
        return f"{folder}/{path[len(self._system()._strip_protocol(folder)) :].lstrip('/')}".rstrip("/")

    def _described(self, url: str, details: Mapping[str, Any]) -> tuple[int, str]:
        field = next((name for name in _VERSION_FIELDS if details.get(name)), "")
        if field == "md5Hash" and details.get("etag"):
            self.passed_over_etags[url] = str(details["etag"]).strip('"')
        return details["size"], str(details.get(field, "")).strip('"')

    def _details(self, url: str) -> Any:
        """The Hub lists a whole folder to describe one file, and rations such requests. So each is listed once."""
        if self._store != "hub":
            return self._fresh("info", url)
        folder, _, name = url.rpartition("/")
        with self._connected()[2]:
            if folder not in self._folders:
                found = self._call("ls", folder, detail=True)
                self._folders[folder] = {details["name"].rpartition("/")[2]: details for details in found}
        if name not in self._folders[folder]:
            raise FileNotFoundError(url)
        return self._folders[folder][name]

    def _fresh(self, method: str, url: str, **more: Any) -> Any:
        if self._store != "hub":  # What the Hub's driver remembers is no older than this opening.
            self._system().invalidate_cache()
        return self._call(method, url, **more)

    def _call(self, method: str, url: str, **more: Any) -> Any:
        system = self._system()
        if method in ("find", "glob") and self._store in ("s3", "gcs"):
            pass  # A listing has any number of pages, so `_open` limits each instead.
        elif system.async_impl:
            more["timeout"] = read_timeout()
        elif method == "cat_file":
            more["cache_type"] = "none"  # such a driver opens a file, which would fetch megabytes more
        return getattr(system, method)(with_quoted_login(url) if self.is_web else url, **more)

    def _system(self) -> Any:
        return self._connected()[1]

    def _connected(self) -> tuple[int, Any, threading.Lock]:
        if self._connection is None or self._connection[0] != os.getpid():
            try:
                import fsspec.asyn

                if self._connection is not None:
                    _inherited.append(self._connection)
                    # Older releases keep the parent's event loop, whose thread is gone.
                    getattr(fsspec.asyn, "reset_lock", lambda: None)()
                system = self._open()
            except ImportError as error:
                extra, user = self._store, f"{self.protocol}://"
                raise SettingError(needs_extra(user, extra) if extra else f"{user} needs a driver: {error}") from None
            except (OSError, TypeError, ValueError) as error:
                raise SettingError(f"cannot open {self.protocol}://: {self._cleaned(error, self._url)}") from None
            logging.getLogger("fsspec.http").addFilter(_clean_record)
            self._connection = os.getpid(), system, threading.Lock()
        return self._connection

    def _open(self) -> Any:
        """A new driver, with a time limit for each request unless the user has set one."""
        import fsspec

        options = {**self._options, "skip_instance_cache": True}
        if self._store is None:  # Its URL may name a host or an account.
            return fsspec.core.url_to_fs(self._url, **options)[0]
        if self._store == "gcs" and "requests_timeout" not in self._configured_options():
            options["requests_timeout"] = read_timeout()
        system = fsspec.filesystem(self.protocol, **options)
        if self._store == "s3":  # An entry in `config_kwargs` would displace all the configured ones.
            system.read_timeout = min(read_timeout(), system.read_timeout)
        return system

    def _configured_options(self) -> dict[str, Any]:
        """The options as the driver gets them: on top of those from fsspec's files and variables."""
        import fsspec.config

        try:
            driver = fsspec.get_filesystem_class(self.protocol)
        except (ImportError, ValueError):  # Opening it reports that.
            return self._options
        return dict(fsspec.config.apply_config(driver, self._options))

    def _retried(self, action: Callable[[], T], url: str) -> T:
        read_timeout()  # a bad setting is not worth a retry
        delays, tries, throttled = iter(RETRY_DELAYS), 0, 0
        while True:
            try:
                return action()
            except Exception as error:
                status, cause, refused = status_of(error), self._cleaned(error, url), is_refusal(error)
                # fsspec's web client calls every failure "not found".
                absent = status == 404 or (
                    isinstance(error, FileNotFoundError) and not (self.is_web and error.__cause__)
                )
                hopeless = refused or isinstance(error, _Hopeless) or status in _NEVER_BETTER
                asked = math.ceil(min(asked_wait(error), 1e9))
            if absent and not refused:
                raise NoSuchObject(f"{without_secrets(url)} does not exist")
            tries, throttled = tries + 1, throttled + asked
            if asked and throttled > _MOST_THROTTLED_SECONDS:
                hopeless, cause = True, f"the server is throttling, and asks for another {asked:,} s. {cause}"
            if hopeless or (delay := asked or next(delays, None)) is None:
                after = f" after {tries} tries" * (tries > 1)
                raise StorageError(f"cannot read {without_secrets(url)}{after}: {cause}")
            if asked:
                self._wait_as_asked(asked, url)
            else:
                time.sleep(delay * _jitter.uniform(0.5, 1.5))

    def _wait_as_asked(self, seconds: int, url: str) -> None:
        if time.monotonic() > self._quiet_until:  # Many threads are told the same.
            self._quiet_until = time.monotonic() + max(seconds, 60)
            log.warning(
                "the server of %s is throttling requests; waiting %d s, as it asks", without_secrets(url), seconds
            )
        for _ in with_progress(range(seconds), every=1):
            time.sleep(1)
        time.sleep(_jitter.random())

    def _cleaned(self, error: BaseException, url: str) -> str:
        if self.is_web and isinstance(error, FileNotFoundError) and error.__cause__:
            error = error.__cause__
        text = _without_login_parts(without_secrets(f"{type(error).__name__}: {error}"), login_of(url))
        secrets = [*_texts(self._configured_options()), *re.findall(r"[?&][^=&]+=([^&]+)", url)]
        for secret in sorted(secrets, key=len, reverse=True):  # One may be a part of another.
            text = text.replace(secret, "...") if len(secret) >= _SHORTEST_SECRET else text
        text = " ".join(text.split()).rstrip(": ")
        if isinstance(error, (TimeoutError, asyncio.TimeoutError)) and not str(error):
            text += f": no answer in {read_timeout():g} s; if the store is only slow, raise LOADERS_READ_TIMEOUT"
        return text[:400]


def _texts(options: Any) -> Iterator[str]:
    if isinstance(options, str):
        yield options
    elif isinstance(options, Mapping):
        for value in options.values():
            yield from _texts(value)
    elif isinstance(options, (list, tuple)):
        for value in options:
            yield from _texts(value)


def _without_login_parts(text: str, login: str) -> str:
    """A driver that splits a URL at the wrong place quotes parts of the login, as a host, a port or a bucket."""
    spellings = f"{login} {urllib.parse.unquote(login)} {urllib.parse.quote(login)}"
    for part in sorted(set(re.findall(r"[^\W_]+", spellings)), key=len, reverse=True):
        pattern = part if len(part) >= _SHORTEST_SECRET else rf"(?<![^\W_]){part}(?![^\W_])"
        text = re.sub(pattern, "...", text, flags=re.IGNORECASE)
    return text


def _clean_record(record: logging.LogRecord) -> bool:
    """That logger prints whole URLs."""
    record.msg, record.args, record.exc_info = without_secrets(record.getMessage()), (), None
    return True
