"""Sources that need no files, for measuring throughput."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from loaders.checks import whole_number


@dataclass(frozen=True)
class RandomData:
    """`length` samples an epoch. Token ids lie below `vocab_size`, which defaults to the tokenizer's."""

    length: int = 120_000
    vocab_size: int | None = None
    label: ClassVar[str]

    def __post_init__(self) -> None:
        whole_number("length", self.length)
        if self.vocab_size is not None:
            whole_number("vocab_size", self.vocab_size)

    def __len__(self) -> int:
        return self.length


class GeneratedData(RandomData):
    """Random samples, made on the host and delivered at every step."""

    label = "generated"


class SyntheticData(RandomData):
    """One random batch, made once and handed out at every step: no host work, no transfers."""

    label = "synthetic"
