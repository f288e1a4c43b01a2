"""Tensors as plain bytes."""

from __future__ import annotations

import functools

import numpy as np
import torch


@functools.lru_cache(maxsize=None)
def item_bytes(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A view of a host tensor. NumPy has no bfloat16, so those items are seen as integers."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def byte_rows(tensor: torch.Tensor) -> np.ndarray:
    """A view of a contiguous tensor as (rows, bytes)."""
    return as_array(tensor).reshape(len(tensor), -1).view(np.uint8)
