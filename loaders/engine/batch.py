"""A batch on its way to the caller."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Tuple, Union

import numpy as np
import torch

from loaders.engine.stats import Stats
from loaders.tensors import as_array, item_bytes

EntryName = Union[str, Tuple[str, str]]  # a pair is an entry within an entry, such as one tokenizer's tokens

CONDITIONING = ("original_size", "crop_offset", "target_size")
RESERVED_NAMES = (
    "caption",
    "key",
    "valid",
    "tokens",
    "attention_mask",
    "caption_dropped",
    "source_index",
    *CONDITIONING,
)


class Entry(NamedTuple):
    """One row of one of a batch's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)


def text_entry(kind: str, tokenizer_name: str) -> EntryName:
    return (kind, tokenizer_name) if tokenizer_name else kind


@dataclass
class Batch:
    tensors: dict[EntryName, torch.Tensor]
    captions: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    damage: dict[int, dict[str, str]] = field(default_factory=dict)  # row -> the samples that it passed over, and why
    unencoded: dict[tuple[str, int], Any] = field(default_factory=dict)  # (cache, row) -> what its encoder needs
    _arrays: dict[EntryName, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def array(self, name: EntryName) -> np.ndarray:
        """A host tensor, as NumPy sees it."""
        if name not in self._arrays:
            self._arrays[name] = as_array(self.tensors[name])
        return self._arrays[name]

    @property
    def nbytes(self) -> int:
        return sum([tensor.numel() * tensor.element_size() for tensor in self.tensors.values()])

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        tensors = {name: change(tensor) for name, tensor in self.tensors.items()}
        return Batch(tensors, self.captions, self.keys, self.stats, self.damage)

    def without_tensors(self) -> Batch:
        return Batch({}, self.captions, self.keys, self.stats, self.damage, self.unencoded)

    def absorb(self, part: Batch, rows: range) -> None:
        """Takes over what another process noted of some rows."""
        self.captions[rows.start : rows.stop], self.keys[rows.start : rows.stop] = part.captions, part.keys
        self.damage.update({rows[row]: met for row, met in part.damage.items()})
        self.unencoded.update({(kind, rows[row]): each for (kind, row), each in part.unencoded.items()})

    def take_unencoded(self, kind: str) -> dict[int, Any]:
        return {row: self.unencoded.pop((kind, row)) for each, row in sorted(self.unencoded) if each == kind}

    def as_dict(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"caption": self.captions, "key": self.keys}
        for name, tensor in self.tensors.items():
            if isinstance(name, str):
                entries[name] = tensor
            else:
                entries.setdefault(name[0], {})[name[1]] = tensor
        return entries

    def as_pair(self) -> list[torch.Tensor]:
        return [self.tensors["tokens"], self.tensors["image"]]
