"""The exceptions that this package raises on purpose."""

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
    """Base of them all. The message names the file or value and the cause."""

    def __str__(self) -> str:
        """Python prints it to the terminal, so control characters in a name are spelled out."""
        return "\n".join(map(printable, super().__str__().split("\n")))


class SettingError(LoaderError, ValueError):
    """An argument, flag or config value cannot be used."""


class BatchTooLarge(SettingError):
    """The dataset does not fill one step."""


class DatasetError(LoaderError, ValueError):
    """The dataset is missing or has no usable samples."""


class MissingColumn(DatasetError):
    """A column that was asked for is not there."""


class NoCaptions(DatasetError):
    """The dataset has pictures, but no captions at all."""


class StorageError(LoaderError, OSError):
    """A file could not be read, even after retries."""


class TokenizerError(LoaderError, ValueError):
    """A tokenizer's model file is missing or malformed."""


class StateError(LoaderError, ValueError):
    """Saved state does not fit this loader."""


class CacheError(LoaderError, RuntimeError):
    """An encoder's results do not fit its cache, or one is missing and cannot be made."""


class DeviceError(LoaderError, RuntimeError):
    """The device is absent or cannot take these batches."""


class SampleError(LoaderError, RuntimeError):
    """One sample stops the run: its caption is too long, or code working on it raised."""


class DamagedContent(LoaderError):
    """A file was read but its content is unusable, so its sample gets a substitute."""

    __str__ = Exception.__str__  # Its text is data, for reports that name files exactly.
