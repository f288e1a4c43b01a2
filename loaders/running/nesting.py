"""Walks whatever a user's function returns: dicts, lists, tuples and dataclasses, to any depth.

A batch's own lists go through `fields.field.map_cells` instead, which is quicker and leaves a column's dicts alone.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Callable, Iterator, Mapping, MutableMapping

import torch


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Returns the same containers, of the same types, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for name, inner in value.items():
            changed[name] = map_tensors(change, inner)
        return changed
    if isinstance(value, Mapping):
        return {name: map_tensors(change, inner) for name, inner in value.items()}
    if isinstance(value, (list, tuple)):
        make = getattr(type(value), "_make", type(value))  # A named tuple has the former.
        return make([map_tensors(change, inner) for inner in value])
    if _is_dataclass(value):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_tensors(change, getattr(value, field.name)))
        return changed
    return value


def leaves(value: Any) -> Iterator[Any]:
    """Yields whatever the containers hold, in order."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, (list, tuple)):
        for inner in value:
            yield from leaves(inner)
    else:
        yield value


def _is_dataclass(value: Any) -> bool:
    """Whether a value is an instance of a dataclass, and not the class itself."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
