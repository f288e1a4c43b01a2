"""Object stores and web servers, through fsspec. No error that leaves here holds a secret.

fsspec's client for one protocol is called its driver.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import random
import re
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Tuple, TypeVar

from loaders.errors import SettingError, StorageError
from loaders.extras import needs_extra
from loaders.parallel.threads import with_progress
from loaders.parallel.timeout import read_timeout
from loaders.storage.redaction import redact_log_record, redacted, strings_in
from loaders.storage.replies import asked_wait, is_permanent, is_refusal, status_of
from loaders.storage.urls import login_of, with_quoted_login, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

log = logging.getLogger("loaders")

T = TypeVar("T")
SizeAndVersion = Tuple[int, str]  # The version is whatever the store offers to tell one content from the next.

RETRY_DELAYS = (0.1, 0.3, 1, 2, 4, 8, 15, 30)  # long enough for a server to restart
# The kind of store of each protocol that is known. It is also the name of the extra that installs the driver.
_KINDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hub"}
_MOST_THROTTLED_SECONDS = 900  # for one request: three of the Hub's windows
_SECONDS_BETWEEN_WARNINGS = 60
_LONGEST_MESSAGE = 400
# GCS's etag also changes with an object's metadata, so its hash comes first.
_VERSION_FIELDS = ("ETag", "md5Hash", "etag", "blob_id", "Last-Modified", "LastModified", "mtime")
_ENDPOINT_ATTRIBUTES = ("endpoint", "base")  # of the Hub's driver, and of gcsfs

_jitter = random.SystemRandom()  # The global generator is the user's.


class NoSuchObject(StorageError):
    """There is nothing at a location."""


class _Hopeless(Exception):
    """A failure that is not worth another try."""


class _Connection(NamedTuple):
    pid: int  # of the process that opened it
    driver: AbstractFileSystem
    listing_lock: threading.Lock


# A forked child that freed its parent's driver would close the parent's connections, so it keeps them here.
_inherited_connections: list[_Connection] = []


class Remote:
    """The store or server that holds `url`. It can be pickled, and is safe on many threads and after a fork."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        self._options = dict(options)
        self._protocol = url.partition("://")[0].lower()
        self._kind = _KINDS.get(self._protocol)
        self.is_web = self._kind == "http"
        self.passed_over_etags: dict[str, str] = {}  # by URL, where the version is a hash instead
        self._hub_folders: dict[str, dict[str, Any]] = {}  # each folder that was listed: file's name -> details
        self._next_warning_time = 0.0
        self._connection: _Connection | None = None
        if self._kind in ("s3", "gcs", "hub") and ":" in login_of(url):
            raise SettingError(
                f"cannot open {without_secrets(url)}: {self._protocol}:// takes no login in its URL; "
                "give the keys in Shards(storage=...) or in the driver's environment variables"
            )
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None, "_hub_folders": {}, "passed_over_etags": {}}

    @property
    def is_encrypted(self) -> bool:
        """Whether no request goes over plain HTTP. An endpoint can be set in many ways, so the driver is asked."""
        driver = self._connect().driver
        if self._kind == "s3":
            addresses = [self._with_retries(lambda: driver.s3.meta.endpoint_url, self._url)]
        else:
            endpoints = [getattr(driver, name, None) for name in _ENDPOINT_ATTRIBUTES]
            addresses = [self._url, endpoints, self._configured_options()]
        return not any(address.lower().startswith("http://") for address in strings_in(addresses))

    def read(self, url: str, start: int, stop: int) -> bytes:
        """Returns an object's bytes from `start` to `stop`."""
        count = stop - start

        def read_once() -> bytes:
            data = self._call("cat_file", url, start=start, end=stop)
            if len(data) > count:
                raise _Hopeless("the server ignores byte ranges")
            if len(data) < count:
                raise OSError(f"got {len(data):,} of {count:,} bytes")
            return data

        return self._with_retries(read_once, url) if count > 0 else b""

    def describe(self, url: str) -> SizeAndVersion:
        """Returns an object's size and version. Raises NoSuchObject if there is none."""
        details = self._with_retries(lambda: self._details(url), url)
        if not isinstance(details.get("size"), int):
            raise StorageError(f"cannot read {without_secrets(url)}: the server does not give its size")
        return self._size_and_version(url, details)

    def listing(self, url: str, is_pattern: bool) -> dict[str, SizeAndVersion | None]:
        """Returns the URLs of the objects that lie under a folder or match a pattern.

        Each has its size and version, or None on a web server, whose listings lack them.
        """
        method = "glob" if is_pattern else "find"
        details_by_path = self._with_retries(lambda: self._call_uncached(method, url, detail=True), url)
        objects: dict[str, SizeAndVersion | None] = {}
        for path, details in details_by_path.items():
            if details.get("type") != "file":
                continue
            if self.is_web:  # Its paths are URLs.
                objects[path] = None
            else:
                object_url = self._url_of(path, url)
                objects[object_url] = self._size_and_version(object_url, details)
        return objects

    def _url_of(self, path: str, listed_url: str) -> str:
        """Returns the URL of a path in a driver's listing, which lacks the protocol and any host or account."""
        if self._kind is not None:
            return f"{self._protocol}://{path}"
        folder, *after_wildcards = re.split(r"[*?\[]", listed_url)
        if after_wildcards:
            folder = folder.rpartition("/")[0]
        folder = folder.rstrip("/")
        folder_path = self._connect().driver._strip_protocol(folder)
        name = path[len(folder_path) :].lstrip("/")
        return f"{folder}/{name}".rstrip("/")

    def _size_and_version(self, url: str, details: Mapping[str, Any]) -> SizeAndVersion:
        field = next((name for name in _VERSION_FIELDS if details.get(name)), "")
        if field == "md5Hash" and details.get("etag"):
            self.passed_over_etags[url] = str(details["etag"]).strip('"')
        return details["size"], str(details.get(field, "")).strip('"')

    def _details(self, url: str) -> Mapping[str, Any]:
        """Returns what the driver knows of an object.

        The Hub lists a whole folder to describe one file, and rations such requests. So each folder is listed once.
        """
        if self._kind != "hub":
            return self._call_uncached("info", url)
        folder, _, name = url.rpartition("/")
        with self._connect().listing_lock:
            if folder not in self._hub_folders:
                files = self._call("ls", folder, detail=True)
                self._hub_folders[folder] = {details["name"].rpartition("/")[2]: details for details in files}
        if name not in self._hub_folders[folder]:
            raise FileNotFoundError(url)
        return self._hub_folders[folder][name]

    # Calling the driver

    def _call_uncached(self, method: str, url: str, **options: Any) -> Any:
        """Calls a method of the driver, once that has forgotten its earlier listings."""
        if self._kind != "hub":  # What the Hub's driver remembers is no older than this opening.
            self._connect().driver.invalidate_cache()
        return self._call(method, url, **options)

    def _call(self, method: str, url: str, **options: Any) -> Any:
        """Calls a method of the driver, with a time limit if it takes one."""
        driver = self._connect().driver
        # Such a listing has any number of pages, so `_new_driver` limits each page instead.
        has_pages = method in ("find", "glob") and self._kind in ("s3", "gcs")
        if driver.async_impl and not has_pages:
            options["timeout"] = read_timeout()
        elif method == "cat_file":
            options["cache_type"] = "none"  # Such a driver opens a file, which would fetch megabytes more.
        if self.is_web:
            url = with_quoted_login(url)
        return getattr(driver, method)(url, **options)

    def _connect(self) -> _Connection:
        """Returns this process's connection, which is opened at the first call."""
        if self._connection is not None and self._connection.pid == os.getpid():
            return self._connection
        scheme = f"{self._protocol}://"
        try:
            import fsspec.asyn

            if self._connection is not None:
                _inherited_connections.append(self._connection)
                if hasattr(fsspec.asyn, "reset_lock"):  # Older releases keep the parent's loop, whose thread is gone.
                    fsspec.asyn.reset_lock()
            driver = self._new_driver()
        except ImportError as error:
            if self._kind:
                raise SettingError(needs_extra(scheme, self._kind)) from None
            raise SettingError(f"{scheme} needs a driver: {error}") from None
        except (OSError, TypeError, ValueError) as error:
            raise SettingError(f"cannot open {scheme}: {self._message_of(error, self._url)}") from None
        logging.getLogger("fsspec.http").addFilter(redact_log_record)
        self._connection = _Connection(os.getpid(), driver, threading.Lock())
        return self._connection

    def _new_driver(self) -> AbstractFileSystem:
        """Returns a new driver, with a time limit for each request unless the user has set one."""
        import fsspec

        options = {**self._options, "skip_instance_cache": True}
        if self._kind is None:  # Its URL may name a host or an account.
            return fsspec.core.url_to_fs(self._url, **options)[0]
        if self._kind == "gcs" and "requests_timeout" not in self._configured_options():
            options["requests_timeout"] = read_timeout()
        driver = fsspec.filesystem(self._protocol, **options)
        if self._kind == "s3":  # A timeout in `config_kwargs` would displace all that is configured there.
            driver.read_timeout = min(read_timeout(), driver.read_timeout)
        return driver

    def _configured_options(self) -> dict[str, Any]:
        """Returns the options as the driver gets them: on top of those from fsspec's files and variables."""
        import fsspec.config

        try:
            driver_class = fsspec.get_filesystem_class(self._protocol)
        except (ImportError, ValueError):  # Opening it reports that.
            return self._options
        return fsspec.config.apply_config(driver_class, self._options)

    # Failures

    def _with_retries(self, request: Callable[[], T], url: str) -> T:
        """Returns `request()`, and tries again after each of `RETRY_DELAYS`. Waiting as a server asks uses up none.

        Errors are raised outside the `except` block, since the driver's error may hold a secret.
        """
        read_timeout()  # A bad setting is not worth a retry.
        delays = iter(RETRY_DELAYS)
        tries = 0
        throttled_seconds = 0
        while True:
            tries += 1
            try:
                return request()
            except Exception as error:
                cause = self._message_of(error, url)
                is_absent = self._means_absent(error)
                is_hopeless = is_permanent(error) or isinstance(error, _Hopeless)
                asked_seconds = math.ceil(min(asked_wait(error), 1e9))
            if is_absent:
                raise NoSuchObject(f"{without_secrets(url)} does not exist")
            throttled_seconds += asked_seconds
            if throttled_seconds > _MOST_THROTTLED_SECONDS:
                cause = f"the server is throttling, and asks for another {asked_seconds:,} s. {cause}"
                break
            if is_hopeless:
                break
            if asked_seconds:
                self._wait_as_asked(asked_seconds, url)
            elif (delay := next(delays, None)) is not None:
                time.sleep(delay * _jitter.uniform(0.5, 1.5))
            else:
                break
        after = f" after {tries} tries" if tries > 1 else ""
        raise StorageError(f"cannot read {without_secrets(url)}{after}: {cause}")

    def _wait_as_asked(self, seconds: int, url: str) -> None:
        if time.monotonic() > self._next_warning_time:  # Many threads are told the same.
            self._next_warning_time = time.monotonic() + max(seconds, _SECONDS_BETWEEN_WARNINGS)
            log.warning(
                "the server of %s is throttling requests; waiting %d s, as it asks", without_secrets(url), seconds
            )
        for _ in with_progress(range(seconds), every=1):
            time.sleep(1)
        time.sleep(_jitter.random())

    def _unwrapped(self, error: BaseException) -> BaseException:
        """Returns the real error behind one from fsspec's web driver, which calls every failure "not found"."""
        if self.is_web and isinstance(error, FileNotFoundError) and error.__cause__:
            return error.__cause__
        return error

    def _means_absent(self, error: BaseException) -> bool:
        """Whether a driver's error says that there is no such object."""
        is_not_found = isinstance(error, FileNotFoundError) and self._unwrapped(error) is error
        return (is_not_found or status_of(error) == 404) and not is_refusal(error)

    def _message_of(self, error: BaseException, url: str) -> str:
        """Returns a driver's error as one line without secrets."""
        error = self._unwrapped(error)
        message = redacted(f"{type(error).__name__}: {error}", url, self._configured_options())
        message = " ".join(message.split()).rstrip(": ")
        if isinstance(error, (TimeoutError, asyncio.TimeoutError)) and not str(error):
            message += f": no answer in {read_timeout():g} s; if the store is only slow, raise LOADERS_READ_TIMEOUT"
        return message[:_LONGEST_MESSAGE]
