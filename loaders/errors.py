"""The exceptions that this package raises on purpose."""

from typing import Any, Mapping

from loaders.printable import printable

__all__ = [
    "CacheError",
    "DatasetError",
    "DeviceError",
    "LoaderError",
    "SampleError",
    "SettingError",
    "StateError",
    "StorageError",
    "TokenizerError",
]


class LoaderError(Exception):
    """The base of every error that this package raises on purpose. Its message names the file or value and the cause.

    Example:
        ```python
        from loaders import Loader, LoaderError

        try:
            Loader("no-such-folder/", 8)
        except LoaderError as error:
            print(error)
        ```
    """

    path = ""  # the sample's file that it is about, once code that knows the file has added it

    def __str__(self) -> str:
        """Returns the message with control characters spelled out, since Python prints it to the terminal."""
        return "\n".join(map(printable, super().__str__().split("\n")))


class SettingError(LoaderError, ValueError):
    """An argument, flag or config value cannot be used, or cannot go with another.

    It is also a `ValueError`.

    Example:
        ```python
        from loaders import Crop
        from loaders.errors import SettingError

        try:
            Crop(flip=2)
        except SettingError as error:
            print(error)
        ```
    """


class BatchTooLarge(SettingError):
    """The dataset does not fill one step."""


class DatasetError(LoaderError, ValueError):
    """The dataset is missing, malformed or without a usable sample, or too many of its samples are damaged.

    It is also a `ValueError`.

    Example:
        ```python
        from loaders import Loader, Source, demo_folder
        from loaders.errors import DatasetError

        try:
            Loader(Source(demo_folder(), columns=["no_such_column"]), 8)
        except DatasetError as error:
            print(error)
        ```
    """


class MissingColumn(DatasetError):
    """A column that was asked for is not there."""


class Unclear(DatasetError):
    """The dataset can be read in several ways, or only by a guess. Each choice holds arguments for `Source`."""

    def __init__(self, message: str, *choices: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.choices = choices


class NoCaptions(Unclear):
    """The dataset has pictures, but nothing that is known to be their captions."""

    may_have_some = False  # Some column or file reads as if it held them.


class MissingDecoder(DatasetError):
    """A picture is in a format whose decoder is not installed. That is no fault of the file."""


class StorageError(LoaderError, OSError):
    """A file could not be read, even after retries, or a read has stalled.

    It is also an `OSError`. No other sample takes its row, since the fault may pass. The failed step does not count as
    delivered.

    Example:
        ```python
        from loaders import Loader
        from loaders.errors import StorageError

        loader = Loader("photos/", 8)
        try:
            for batch in loader:
                ...
        except StorageError:
            state = loader.state_dict()  # Save it, to go on from the failed step once the storage is back.
            raise
        ```
    """


class StalledRead(StorageError):
    """A read has not returned within the timeout. Trying it again would only take as long once more."""


class TokenizerError(LoaderError, ValueError):
    """A tokenizer's model file is missing or malformed, or an id to decode is not in its vocabulary.

    It is also a `ValueError`.

    Example:
        ```python
        from loaders.errors import TokenizerError
        from loaders.tokenizers import YttmTokenizer

        try:
            YttmTokenizer("no-such.model")
        except TokenizerError as error:
            print(error)
        ```
    """


class StateError(LoaderError, ValueError):
    """Saved state is damaged or does not fit this loader, or an iterator is used after a newer one has ended it.

    It is also a `ValueError`.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.errors import StateError

        state = Loader(demo_folder(), 8).state_dict()
        try:
            Loader(demo_folder(), 16).load_state_dict(state)
        except StateError as error:
            print(error)  # It says that the batch size has changed.
        ```
    """


class CacheError(LoaderError, RuntimeError):
    """An encoder's results do not fit its cache, or one is missing and cannot be made.

    It is also a `RuntimeError`.

    Example:
        ```python
        from loaders import Cache, Encoder, Loader, demo_folder
        from loaders.errors import CacheError

        only_read = Cache("empty-cache/", latents=Encoder(None, "my-vae"))
        try:
            next(iter(Loader(demo_folder(), 8, cache=only_read)))
        except CacheError as error:
            print(error)
        ```
    """


class DeviceError(LoaderError, RuntimeError):
    """The device is absent, has failed, or cannot take these batches.

    It is also a `RuntimeError`.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.errors import DeviceError

        try:
            Loader(demo_folder(), 8, device="cuda:99")
        except DeviceError as error:
            print(error)
        ```
    """


class SampleError(LoaderError, RuntimeError):
    """One sample stops the run: its caption is too long, or a transform, tokenizer or encoder raised on it.

    It is also a `RuntimeError`. It is raised at the sample's own step, after all earlier batches. The original
    exception is its `__cause__`.

    Example:
        ```python
        from loaders import Captions, Loader, demo_folder
        from loaders.errors import SampleError

        loader = Loader(demo_folder(), 8, tokenizer="simple", text_len=4, captions=Captions(truncate=False))
        try:
            next(iter(loader))
        except SampleError as error:
            print(error)
        ```
    """


class DamagedContent(LoaderError):
    """A file was read but its content is unusable, so its sample gets a substitute."""

    def __init__(self, cause: str, path: str = "") -> None:
        super().__init__(cause, path)
        self.cause = cause
        self.path = path

    def __str__(self) -> str:
        """Returns the message with nothing escaped, since reports name files exactly."""
        return f"{self.path}: {self.cause}" if self.path else self.cause
