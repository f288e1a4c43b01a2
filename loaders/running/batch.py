"""`Batch`: a finished batch on its way from the workers to the user."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch

from loaders.errors import DamagedContent
from loaders.fields.field import map_cells, nested
from loaders.fields.rows import Name
from loaders.fields.stats import Stats

_TEXTS = "caption", "key"  # These lists hold no tensors, so they are not searched for any.


@dataclasses.dataclass
class Batch:
    """A batch's entries, with what the loader must know of it.

    Attributes:
        tensors: The entries that are one tensor.
        lists: The entries that are a list, with an item for each row.
        stats: What was counted and timed in making it.
        damage: The problem of each damaged sample that it has met, by that sample's label.
        next_epoch_follows: Whether it ends an epoch, and its stream goes on with the next.
        next_is_ready: Whether the next batch of its epoch can be taken without waiting for workers.
    """

    tensors: dict[Name, torch.Tensor]
    lists: dict[Name, list[Any]] = dataclasses.field(default_factory=dict)
    stats: Stats = dataclasses.field(default_factory=Stats)
    damage: dict[str, DamagedContent] = dataclasses.field(default_factory=dict)
    next_epoch_follows: bool = False
    next_is_ready: bool = False

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        """Returns the batch with every tensor changed, also those in lists."""
        tensors = {name: change(tensor) for name, tensor in self.tensors.items()}
        lists = {
            name: cells if name in _TEXTS else map_cells(change, torch.Tensor, cells)
            for name, cells in self.lists.items()
        }
        return dataclasses.replace(self, tensors=tensors, lists=lists)

    def as_dict(self) -> dict[str, Any]:
        """Returns all entries, as users see them."""
        return nested({**self.lists, **self.tensors})

    def delivered(self) -> Any:
        """Returns what a `Loader` yields."""
        return self.as_dict()

    def as_pair(self) -> list[torch.Tensor]:
        """Returns what the result of `get_data` yields."""
        return [self.tensors["tokens"], self.tensors["image"]]
