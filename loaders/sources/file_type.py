"""`FileType`: a kind of file that the user's own function reads."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any, BinaryIO, Callable, Sequence

import torch

from loaders import system
from loaders.checks import instance, one_of
from loaders.errors import SettingError

_DTYPES = "float32", "float16", "bfloat16", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"
_EXTENSION = re.compile(r"\.?\w+")


@dataclass(frozen=True)
class FileType:
    """A kind of file that your own function turns into an array, such as sound or video, for `Source(files=...)`.

    Its entry works in every layout, and with buckets, mixes, a cache and resume. Without pictures, the first such
    entry's shape decides a sample's bucket. Beside pictures, arrays of one shape are stacked, and others are a list.
    A file may have up to 1 GiB, and a table that lists such files needs a header.

    Args:
        extensions: Those that its files have, such as "wav" or `["wav", "flac"]`.
        read: Your function, which gets an open binary file and returns a NumPy array or a tensor. If it raises
            `loaders.errors.DamagedContent`, the sample is replaced as a damaged picture's is. Any other error stops
            the run. It runs on several threads at once, with the same rules for random draws as a `transform`.
        version: Any text. Change it whenever `read` or `shape` gives other results, since caches, remembered shapes
            and saved state know them only by it.
        dtype: The type of the entry's tensors. Floats are converted to it, and other arrays must have it already.
        place: Where the files are: a subfolder, a column, the ending of a tar's members, or a pattern such as
            "{stem}.wav" for those that lie beside pictures. It may be left out if they are the samples' first files.
        shape: Your function, which gets an open binary file and returns the shape that `read` gives, as from a header.
            Without it, every file is read in full when a loader first meets it.

    Example:
        ```python
        import numpy as np
        from loaders import FileType, Loader, Source

        def read_curve(file):
            return np.loadtxt(file, ndmin=1)

        # curves/ has 000.dat and its caption 000.txt, and so on.
        source = Source("curves/", files={"curve": FileType("dat", read_curve, version="1")})
        for batch in Loader(source, 4, buckets=True, cache="cache/"):
            assert len(batch["curve"]) == len(batch["caption"])
        ```
    """

    extensions: str | Sequence[str]
    read: Callable[[BinaryIO], Any]
    version: str
    dtype: str | torch.dtype = "float32"
    place: str = ""
    shape: Callable[[BinaryIO], Sequence[int]] | None = None

    def __post_init__(self) -> None:
        extensions: Any = self.extensions if isinstance(self.extensions, (list, tuple)) else [self.extensions]
        if not extensions or not all(isinstance(text, str) and _EXTENSION.fullmatch(text) for text in extensions):
            raise SettingError(f'FileType.extensions must be such as "wav" or ["wav", "flac"], not {self.extensions!r}')
        object.__setattr__(self, "extensions", tuple(text.lstrip(".").lower() for text in extensions))
        if not callable(self.read):
            raise SettingError(f"FileType.read must be callable, not {self.read!r}")
        if self.shape is not None and not callable(self.shape):
            raise SettingError(f"FileType.shape must be callable, not {self.shape!r}")
        instance("FileType.version", self.version, str, 'text, such as "1"')
        dtype = one_of("FileType.dtype", str(self.dtype).replace("torch.", ""), _DTYPES)
        object.__setattr__(self, "dtype", getattr(torch, dtype))
        instance("FileType.place", self.place, (str, os.PathLike), "a subfolder, a column or a pattern")
        object.__setattr__(self, "place", system.slashed(os.fspath(self.place)))

    @property
    def identity(self) -> str:
        """What stands for its functions in whatever is stored."""
        return f"{'/'.join(self.extensions)} as {self.dtype}, version {self.version}"
