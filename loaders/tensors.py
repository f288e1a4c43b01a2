"""Tensors as plain bytes."""

from __future__ import annotations

import functools

import torch


@functools.lru_cache(maxsize=None)
def item_bytes(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def byte_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor as (rows, bytes)."""
    return tensor.view(-1).view(torch.uint8).view(len(tensor), -1)
