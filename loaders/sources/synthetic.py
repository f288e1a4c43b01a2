"""Sources that need no files, for measuring throughput."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from loaders.checks import whole_number
from loaders.sources.strings import Blanks, Strings
from loaders.sources.table import Reader, SampleTable


@dataclass(frozen=True)
class RandomData:
    """What `GeneratedData` and `SyntheticData` share: a source of random samples."""

    length: int = 120_000
    vocab_size: int | None = None
    label: ClassVar[str]  # starts each key, and is the name of the layout
    repeats_one_batch: ClassVar[bool] = False

    def __post_init__(self) -> None:
        whole_number("length", self.length)
        if self.vocab_size is not None:
            whole_number("vocab_size", self.vocab_size)

    def __len__(self) -> int:
        return self.length

    def table(self) -> SampleTable:
        """Returns a table whose rows have keys, but no files."""
        reader = Reader("")
        reader.is_loose = False
        return SampleTable(reader, {"image": _NumberedKeys(self)}, self.label)


class _NumberedKeys(Blanks):
    """Keys that are made when they are asked for, since there may be billions."""

    def __init__(self, data: RandomData) -> None:
        super().__init__(data.length)
        self._label = data.label

    def __getitem__(self, row: int) -> str:
        return f"{self._label}/{row}"

    def take(self, rows: np.ndarray) -> list[str]:
        return list(map(self.__getitem__, rows.tolist()))

    def digest(self) -> bytes:
        return Strings().digest()  # Saved state holds the hash of no names.


class GeneratedData(RandomData):
    """A source of random samples that are made on the host and delivered anew at every step.

    It shows the cost of batching and transfer, without reading or decoding. Batches follow the loader's `image_size`,
    `dtype`, `value_range` and `text_len`. Their captions are empty, and their keys start with "generated/". `crop`,
    `transform` and `captions` are ignored, and `buckets`, `packs`, `split`, `cache` and `exclude` are refused.

    Args:
        length: The number of samples in an epoch.
        vocab_size: Token ids lie below it. The default is the tokenizer's. With neither, there are no tokens.

    Example:
        ```python
        from loaders import GeneratedData, Loader

        first, second = Loader(GeneratedData(length=16, vocab_size=1000), 8, image_size=64)
        assert not first["image"].equal(second["image"])
        ```
    """

    label = "generated"


class SyntheticData(RandomData):
    """A source of one random batch, which is put on the device once and handed out again at every step.

    Loading then costs nothing, so it shows how fast your model can go. It follows, ignores and refuses the same
    settings as `GeneratedData`. Every batch is full, and its keys start with "synthetic/".

    Args:
        length: The number of samples in an epoch.
        vocab_size: Token ids lie below it. The default is the tokenizer's. With neither, there are no tokens.

    Example:
        ```python
        import loaders

        for batch in loaders.Loader(loaders.SyntheticData(length=800, vocab_size=1000), 8):
            assert batch["tokens"].max() < 1000  # Time your training step here.
        ```
    """

    label = "synthetic"
    repeats_one_batch = True
