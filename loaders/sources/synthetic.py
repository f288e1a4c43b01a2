"""Sources that need no files, for measuring throughput."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from loaders.checks import whole_number
from loaders.sources.index import Index, PathColumn


@dataclass(frozen=True)
class RandomData:
    """`length` samples an epoch. Token ids lie below `vocab_size`, which defaults to the tokenizer's."""

    length: int = 120_000
    vocab_size: int | None = None
    label: ClassVar[str]
    repeats_one_batch: ClassVar[bool] = False

    def __post_init__(self) -> None:
        whole_number("length", self.length)
        if self.vocab_size is not None:
            whole_number("vocab_size", self.vocab_size)

    def __len__(self) -> int:
        return self.length

    def index(self) -> Index:
        return _FilelessIndex("", {"image": _Numbered(self)}, PathColumn.blank(self.length), layout=self.label)


class _FilelessIndex(Index):
    is_loose = False


class _Numbered(PathColumn):
    """Keys that are made when they are asked for, since there may be billions."""

    def __init__(self, data: RandomData) -> None:
        super().__init__(())
        self._label = data.label

    def __getitem__(self, row: int) -> str:
        return f"{self._label}/{row}"


class GeneratedData(RandomData):
    """Random samples, made on the host and delivered at every step."""

    label = "generated"


class SyntheticData(RandomData):
    """One random batch, made once and handed out at every step: no host work, no transfers."""

    label = "synthetic"
    repeats_one_batch = True
