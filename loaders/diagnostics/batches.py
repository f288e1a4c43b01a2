"""Looks into batches as users get them: a `Loader`'s dict, or `get_data`'s pair."""

from __future__ import annotations

from typing import Any, Iterator

import torch


def entries_of(batch: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each entry with its name. An entry within an entry gets a dotted name."""
    if not isinstance(batch, dict):
        batch = dict(zip(("tokens", "image"), batch))
    for name, entry in batch.items():
        if isinstance(entry, dict):
            yield from entries_of(entry, f"{prefix}{name}.")
        else:
            yield prefix + name, entry


def shapes_of(batch: Any) -> tuple[torch.Size, ...]:
    """Returns the shapes of a batch's tensors, which tell one bucket from another."""
    return tuple(entry.shape for _, entry in entries_of(batch) if isinstance(entry, torch.Tensor))


def form_of(entry: Any) -> dict[str, Any]:
    """Returns the shape and the dtype of an entry's rows. A list has neither."""
    if isinstance(entry, torch.Tensor):
        return {"shape": list(entry.shape[1:]), "dtype": str(entry.dtype).replace("torch.", "")}
    return {"shape": None, "dtype": None}
