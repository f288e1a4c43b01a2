"""Looks into batches as users get them: a `Loader`'s dict, `get_data`'s pair, or a `collate_fn`'s result."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import torch

from loaders.running.nesting import leaves


def entries_of(batch: Any, is_pair: bool) -> Iterator[tuple[str, Any]]:
    """Yields each entry with its name. What a `collate_fn` returns without names is numbered."""
    if is_pair:
        batch = dict(zip(("tokens", "image"), batch))
    elif not isinstance(batch, Mapping):
        batch = dict(enumerate(leaves(batch)))
    return _flattened(batch, "")


def _flattened(entries: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the entries. One within an entry gets a dotted name."""
    for name, entry in entries.items():
        if isinstance(entry, Mapping):
            yield from _flattened(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def shapes_of(batch: Any) -> tuple[torch.Size, ...]:
    """Returns the shapes of a batch's tensors, which tell one bucket from another."""
    return tuple(entry.shape for _, entry in entries_of(batch, is_pair=False) if isinstance(entry, torch.Tensor))


def form_of(entry: Any) -> dict[str, Any]:
    """Returns the shape and the dtype of an entry's rows. A list has neither."""
    if isinstance(entry, torch.Tensor):
        return {"shape": list(entry.shape[1:]), "dtype": str(entry.dtype).replace("torch.", "")}
    return {"shape": None, "dtype": None}
