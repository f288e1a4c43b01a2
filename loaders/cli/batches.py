"""Looks into batches as users get them: a `Loader`'s dict, or `get_data`'s pair."""

from __future__ import annotations

from typing import Any, Iterator

import torch


def entries_of(batch: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each entry with its name. An entry within an entry gets a dotted name."""
    for name, entry in batch.items() if isinstance(batch, dict) else zip(("tokens", "image"), batch):
        if isinstance(entry, dict):
            yield from entries_of(entry, f"{prefix}{name}.")
        else:
            yield prefix + name, entry


def rows_in(batch: Any) -> int:
    return len(next(entries_of(batch))[1])


def shapes_of(batch: Any) -> tuple[torch.Size, ...]:
    """Returns the shapes of its stacked tensors, which tell one bucket from another."""
    return tuple(entry.shape for _, entry in entries_of(batch) if isinstance(entry, torch.Tensor))


def twin_of(part: Any) -> Any:
    """Returns a batch over the same memory, whose entries a step can pop or reshape without harm to the original."""
    if isinstance(part, dict):
        return {name: twin_of(entry) for name, entry in part.items()}
    if isinstance(part, list):
        return list(map(twin_of, part))
    return part.detach() if isinstance(part, torch.Tensor) else part


def describe(batch: Any) -> dict[str, Any]:
    """Returns the report's fields on a batch. An entry that is a list has no shape and no dtype."""
    entries: dict[str, Any] = {}
    for name, entry in entries_of(batch):
        entries[name] = {"shape": None, "dtype": None}
        if isinstance(entry, torch.Tensor):
            entries[name] = {"shape": list(entry.shape[1:]), "dtype": str(entry.dtype).replace("torch.", "")}
    image = entries.get("image", {})
    tokens = entries.get("tokens")
    return {
        "batch_size": rows_in(batch),
        "image_shape": image.get("shape"),
        "dtype": image.get("dtype"),
        "text_len": tokens and tokens["shape"][0],
        "entries": entries,
    }
